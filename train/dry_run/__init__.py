"""A training job's steps, memory and disk, calculated without loading weights."""
