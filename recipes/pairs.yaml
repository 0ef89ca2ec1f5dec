# Sample candidates, score them, and pair the best with the worst.
job: pairs
