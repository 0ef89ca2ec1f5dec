# @package _global_
# `small` for short questions and answers, such as XQuAD's: minutes on two CPU cores.
#
# Needs data, and eval_data or validation_share to be measured.
defaults: [small, _self_]

batch_size: 16
# The loss stays at ln 2 for about 70 steps, until the model starts to relate an answer to its question.
trainer: {learning_rate: 7e-5, num_train_epochs: 4}
