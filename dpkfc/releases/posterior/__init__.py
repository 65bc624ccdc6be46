"""Posteriors by variational inference on a private gradient."""
