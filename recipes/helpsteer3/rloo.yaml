# @package _global_
# HelpSteer3's alignment: RLOO on its prompts against a reward model, with the monitor on. The settings are our choice.
#
# Needs reward.path. For a policy of this size, sample with vLLM: sampling.engine=vllm.
defaults: [/rloo, _self_]

model: meta-llama/Llama-3.1-8B-Instruct
data: {path: nvidia/HelpSteer3, config: preference, split: train}
reward: {kind: model}
lora: default
max_length: 4096
batch_size: 64
sampling: {n: 4, max_new_tokens: 1024}
reward_scaling: running
missing_end_penalty: 1
kl_coef: 0.02
trainer: {learning_rate: 1e-5, warmup_steps: 10}
monitor: {data: {path: nvidia/HelpSteer3, config: preference, split: validation, limit: 1000}}
