# @package _global_
# GRPO at work on two CPU cores: SmolLM2 learns from two rules to answer a sum with an equation and nothing else.
defaults: [/grpo, _self_]

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ${demo_data:sums_train.jsonl}
reward:
  kind: mix
  parts:
    form: {kind: format, pattern: '\d+ \+ \d+ = \d+\.?'}
    right: exact
  weights: {form: 0.5, right: 0.5}
lora: default
batch_size: 4
sampling: {n: 8, max_new_tokens: 14}
trainer: {learning_rate: 5e-4, max_steps: 10, lr_scheduler_type: constant, activation_checkpointing: false}
monitor: {data: "${demo_data:sums_held_out.jsonl}", every: 5}
