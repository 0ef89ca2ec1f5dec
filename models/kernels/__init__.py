"""Fused kernels and cheaper layers, and the checks that they pass before they are used."""
