"""Reward models, pairs, DPO and PPO."""
