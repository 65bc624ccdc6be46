"""The stages from a config to a release. Only this package and the tasks see the whole config."""
