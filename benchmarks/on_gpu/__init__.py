"""The parts of `benchmarks.gpu`, which needs a GPU, and of `benchmarks.counts`, which counts what one would do."""
