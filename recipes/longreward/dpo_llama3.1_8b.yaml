# @package _global_
# LongReward's DPO, on the authors' pairs for Llama-3.1-8B or on your own.
#
# Needs model, which is the SFT model. The defaults of `dpo` are the paper's: β 0.15, λ 0.1, rate 1e-6, batch 16.
defaults: [/dpo, _self_]

data: {path: THUDM/LongReward-10k, split: dpo_llama3.1_8b}
max_length: 65536
trainer: {max_steps: 600}  # The paper trains for 400 to 800.
