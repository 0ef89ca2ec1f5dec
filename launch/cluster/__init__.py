"""Starting a job's ranks, here or under Slurm, and keeping them together."""
