"""The kinds of reward, one in each file."""
