"""Rollouts from vLLM for a policy in training: its engines, the weights that they get, and the checks on them."""
