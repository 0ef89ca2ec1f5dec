# Measure a reward's accuracy by language and category.
job: bench
