# Fine-tune a policy on responses, long and short, through TRL.
job: sft
