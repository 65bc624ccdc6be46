"""Synthetic tables: their generators, and what others can do with them."""
