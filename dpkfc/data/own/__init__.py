"""The user's own files: tables, image folders and arrays."""

from dpkfc.data.own import arrays, images, table

__all__ = ["arrays", "images", "table"]
