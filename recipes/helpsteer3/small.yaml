# @package _global_
# A multilingual reward model that two CPU cores can train, on a few thousand pairs.
#
# Needs data, and eval_data or validation_share to be measured.
defaults: [/rm, _self_]

model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
freeze_embeddings: true
batch_size: 8
max_length: 512
trainer: {learning_rate: 5e-5, warmup_steps: 20, activation_checkpointing: false}
