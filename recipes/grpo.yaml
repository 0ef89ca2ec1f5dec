# Align a policy by GRPO, DAPO, Dr. GRPO or GSPO against any reward, such as a rule.
job: grpo
