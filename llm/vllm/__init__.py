"""vLLM in a process and an environment of its own: starting it, and asking it for tokens."""
