"""Benchmarks, style analysis and reports."""
