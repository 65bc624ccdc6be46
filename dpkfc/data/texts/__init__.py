"""Texts as a model reads them: token ids, or a bag of words."""
