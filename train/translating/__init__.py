"""Translating a data set, and checking that nothing was lost."""
