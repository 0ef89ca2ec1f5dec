# Apply a reward to each row of a file.
job: score
