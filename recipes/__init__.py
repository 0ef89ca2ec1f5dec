"""Hydra recipes, and the inputs of the demo."""
