"""From users' files and hub data sets to groups."""
