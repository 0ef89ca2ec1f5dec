# @package _global_
# `small` for short questions and answers, such as XQuAD's: minutes on two CPU cores.
#
# Needs data, and eval_data or validation_share to be measured.
defaults: [small, _self_]

batch_size: 16
trainer: {learning_rate: 1e-4, warmup_steps: 10, num_train_epochs: 2}
