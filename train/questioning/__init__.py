"""The parts of the `questions` job."""
