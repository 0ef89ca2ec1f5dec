"""Intervals, tests and the style regression."""
