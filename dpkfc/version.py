"""The version of this code. That of an editable install's metadata can be stale."""

__version__ = "0.2.0"
