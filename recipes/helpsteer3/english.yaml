# @package _global_
# HelpSteer3's English reward model: Llama-3.3-70B-Instruct on the general, STEM and code domains.
#
# The optimiser's settings are those that third parties report. The validation split shares prompts with the training
# split, and those training rows are removed.
# A model of this size needs deepspeed=zero3 on several nodes. dry_run=true says whether it fits.
defaults: [/rm, _self_]

model: meta-llama/Llama-3.3-70B-Instruct
data: {path: nvidia/HelpSteer3, config: preference, split: train, domains: [general, stem, code]}
eval_data: {path: nvidia/HelpSteer3, config: preference, split: validation, domains: [general, stem, code]}
max_length: 4096
trainer: {learning_rate: 2e-6, warmup_steps: 10, weight_decay: 0.1, adam_beta2: 0.98}
