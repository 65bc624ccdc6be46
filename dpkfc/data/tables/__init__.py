"""A user's tables: reading cells, the roles of columns, and their discovery."""
