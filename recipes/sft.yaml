# Fine-tune a policy on responses, long and short.
job: sft
