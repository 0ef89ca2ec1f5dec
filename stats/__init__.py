"""Intervals and the style regression."""
