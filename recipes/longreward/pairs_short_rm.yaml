# @package _global_
# LongReward's first baseline: a short-context reward model, which sees the query and the response alone.
#
# Needs model and reward.path.
defaults: [pairs, _self_]

reward: {kind: model}
hide_document: true
