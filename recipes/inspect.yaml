# Read, check and profile a data set.
job: inspect
