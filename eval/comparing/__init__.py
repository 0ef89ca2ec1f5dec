"""The parts of the `compare` job."""
