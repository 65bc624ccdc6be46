"""Analyses of training. They read the private data without noise, so none has a guarantee."""
