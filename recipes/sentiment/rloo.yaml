# @package _global_
# RLOO at work on two CPU cores, with the settings of sentiment/ppo.
defaults: [/sentiment/ppo, _self_]

job: rloo
