# Train a scalar reward model on preferences.
job: rm
