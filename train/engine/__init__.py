"""The one trainer, which runs every training job's objective."""
