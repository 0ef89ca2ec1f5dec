# Keep each prompt's best response, and show what more candidates are worth.
job: best_of
