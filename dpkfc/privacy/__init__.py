"""Sampling, noise and accounting, and the plan that keeps the three in agreement."""
