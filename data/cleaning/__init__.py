"""Finding duplicates and leaks, and choosing the rows to train on."""
