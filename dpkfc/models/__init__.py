"""Models: registered builders that take `Data` and return a module in training mode."""
