"""The built-in public data sets, and their downloads."""
