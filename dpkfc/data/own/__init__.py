"""The user's own files: tables, image folders and arrays."""
