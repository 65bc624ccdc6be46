"""Loops in C, for the parts of a private step that torch runs slowly on a CPU."""
