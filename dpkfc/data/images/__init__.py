"""A user's images and arrays."""
