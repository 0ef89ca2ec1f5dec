"""Groups of a prompt with its responses, and the files and data sets that they come from."""
