"""Weights from gradient descent, and the training on public data that may come first."""
