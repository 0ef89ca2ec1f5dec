# Align a policy by RLOO against any reward.
job: rloo
