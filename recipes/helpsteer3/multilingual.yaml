# @package _global_
# HelpSteer3's multilingual reward model: Llama-3.3-70B-Instruct on the multilingual domain alone.
#
# A model of this size needs deepspeed=zero3 on several nodes. dry_run=true says whether it fits.
defaults: [english, _self_]

data: {domains: [multilingual]}
eval_data: {domains: [multilingual]}
