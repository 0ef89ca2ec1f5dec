"""Measurements while a model trains: the monitor and benchmarks."""
