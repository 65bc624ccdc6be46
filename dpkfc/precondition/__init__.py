"""Probes -> second moments -> factors -> a transform applied before clipping."""
