# Write a trained model as one plain Hugging Face folder, with any adapter merged in.
job: export
