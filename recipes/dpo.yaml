# Align a policy by DPO, with LongReward's cross-entropy term.
job: dpo
