# @package _global_
# LongReward's DPO, on the authors' pairs for GLM-4-9B.
#
# Needs model, which is the SFT model, best in a form that transformers loads without remote code.
defaults: [dpo_llama3.1_8b, _self_]

data: {split: dpo_glm4_9b}
