"""What the jobs that train on preferences share."""
