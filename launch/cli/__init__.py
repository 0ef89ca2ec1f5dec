"""What the command prints: help, results and the reference of keys."""
