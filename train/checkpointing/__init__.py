"""Checkpoints on disk: which are whole, which are damaged, and how other ranks load them."""
