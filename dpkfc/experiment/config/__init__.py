"""From the command line and the YAML files to one validated `Config`."""
