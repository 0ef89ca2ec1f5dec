"""The two sides of each case of `benchmarks.cpu`."""
