"""Attacks on our own training, which give lower bounds on epsilon."""
