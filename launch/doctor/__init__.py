"""The `doctor` job: what this machine has, and which fast paths are right on it."""
