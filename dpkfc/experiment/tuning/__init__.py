"""Searching for settings. Trials are ordinary runs that never read the test set."""
