# Compare policies with a baseline on long tasks.
job: compare
