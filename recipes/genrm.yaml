# Train a generative reward model, which reasons and then ranks two responses, with GRPO.
job: genrm
