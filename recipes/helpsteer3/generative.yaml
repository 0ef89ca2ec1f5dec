# @package _global_
# HelpSteer3's English generative reward model. For the multilingual one, set data.domains and eval_data.domains.
#
# The paper's backbone, Llama-3.3-Nemotron-Super-49B, needs remote code, and has not been tried here, so this is the
# model that it was derived from. The warm start and the settings of GRPO are our choice.
# A model of this size needs deepspeed=zero3 on several nodes. dry_run=true says whether it fits.
defaults: [/genrm, _self_]

model: meta-llama/Llama-3.3-70B-Instruct
data: {path: nvidia/HelpSteer3, config: preference, split: train, domains: [general, stem, code]}
eval_data: {path: nvidia/HelpSteer3, config: preference, split: validation, domains: [general, stem, code]}
max_length: 10240
batch_size: 64
sampling: {n: 8, max_new_tokens: 2048, cache_tokens: 65536}
warm_start: {enabled: true, learning_rate: 2e-6, batch_size: 64}
trainer: {learning_rate: 1e-6, warmup_steps: 10}
