"""Federated learning: local steps, and training across sites that each add their own noise."""
