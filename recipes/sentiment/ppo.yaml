# @package _global_
# PPO at work on two CPU cores: distilgpt2 learns to answer in a sentence that a sentiment classifier finds positive.
defaults: [/ppo, _self_]

model: distilbert/distilgpt2
chat_template: ${demo_data:interview.jinja}
stop_tokens: [".", "!", "?", "Ċ", "ĊĊ"]  # The last two are line breaks.
data: ${demo_data:opinions_train.jsonl}
reward: {kind: model, path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, input: response, label: positive}
reward_scaling: running
kl_coef: 0.2
lora: default
batch_size: 8
sampling: {n: 4, temperature: 0.8, max_new_tokens: 32}
trainer: {learning_rate: 1e-3, max_steps: 20, activation_checkpointing: false}
monitor: {data: "${demo_data:opinions_held_out.jsonl}", every: 10}
