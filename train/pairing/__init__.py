"""The parts of the `pairs` job."""
