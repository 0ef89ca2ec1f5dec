# @package _global_
# A reward model for one GPU: adapters on Llama-3.1-8B-Instruct, on all of HelpSteer3. The settings are our choice.
defaults: [/rm, _self_]

model: meta-llama/Llama-3.1-8B-Instruct
data: {path: nvidia/HelpSteer3, config: preference, split: train}
eval_data: {path: nvidia/HelpSteer3, config: preference, split: validation}
lora: default
max_length: 4096
centring: 0.01
trainer: {learning_rate: 1e-4, warmup_steps: 10}
