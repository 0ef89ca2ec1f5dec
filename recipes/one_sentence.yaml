# GRPO at work on two CPU cores: SmolLM2 learns from a rule to answer in one short sentence.
defaults: [grpo, _self_]

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ${demo_data:opinions_train.jsonl}
reward: {kind: format, pattern: '[^.!?\n]+[.!?]'}
missing_end_penalty: 0.5  # A response that was cut off just after its first full stop would pass too.
lora: default
batch_size: 4
sampling: {n: 8, max_new_tokens: 24}
trainer: {learning_rate: 1e-3, max_steps: 12, lr_scheduler_type: constant, activation_checkpointing: false}
monitor: {data: "${demo_data:opinions_held_out.jsonl}", every: 6}
