"""The private step, and the one loop that runs it."""
