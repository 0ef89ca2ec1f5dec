# @package _global_
# LongReward's pairs: the best against the worst of 10 samples at temperature 1.
#
# Needs model (or sampling.url and sampling.model), reward.judge.url and reward.judge.model.
defaults: [/pairs, _self_]

data: {path: THUDM/LongReward-10k, split: sft}
reward: {kind: longreward}
min_scored: 5
