# @package _global_
# LongReward's second baseline: a larger model's answer wins over the policy's.
#
# Needs model and winner.
defaults: [/pairs, _self_]

data: {path: THUDM/LongReward-10k, split: sft}
