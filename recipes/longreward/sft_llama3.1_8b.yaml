# @package _global_
# LongReward's SFT: plain Llama-3.1-8B on long questions mixed with short chats.
defaults: [/sft, _self_]

model: meta-llama/Llama-3.1-8B
chat_template: plain  # The base model has no template of its own.
data:
  sources:
    - {path: THUDM/LongReward-10k, split: sft}
    # Our choice of general chat data, and of its amount.
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, limit: 76000}
max_length: 65536
batch_size: 8
trainer: {learning_rate: 1e-5, num_train_epochs: 2}
