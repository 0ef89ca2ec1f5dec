"""What the jobs that train on their own samples share."""
