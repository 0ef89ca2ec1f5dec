# @package _global_
# HelpSteer3's multilingual reward model: Llama-3.3-70B-Instruct on the multilingual domain alone.
#
# Each GPU holds the whole model, which for 70B parameters none can: give it a smaller `model`.
defaults: [english, _self_]

data: {domains: [multilingual]}
eval_data: {domains: [multilingual]}
