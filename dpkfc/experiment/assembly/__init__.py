"""Turn a config into live objects. Only this package and the tasks see the whole config."""
