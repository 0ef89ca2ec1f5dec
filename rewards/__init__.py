"""The reward interface and its kinds."""
