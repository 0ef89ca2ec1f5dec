"""Reward benchmarks: their rules, their items, and the figures that follow from them."""
