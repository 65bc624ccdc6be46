"""Looks at training that read the private data without noise. None of them has a guarantee."""
