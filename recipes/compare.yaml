# Compare policies with a baseline, with win rates controlled for length and style.
job: compare
