# @package _global_
# Rounds of RLOO on HelpSteer3, in which a judge's labels on the newest policy's answers keep the reward model current.
#
# Needs stages.pairs.reward.judge.url and .model. The settings are our choice.
job: loop
model: meta-llama/Llama-3.1-8B-Instruct
lora: default
max_length: 4096
rounds: 3
gates: {no_language_worse: true, max_length_growth: 0.2}
stages:
  pairs:
    job: pairs
    data: {path: nvidia/HelpSteer3, config: preference, split: train, weight: 0.1}
    sampling: {n: 4}
    reward: {kind: judge}
  rm:
    job: rm
    data:
      sources: [{path: nvidia/HelpSteer3, config: preference, split: train}, "rounds:pairs"]
    eval_data: {path: nvidia/HelpSteer3, config: preference, split: validation}
    style_term: true
    trainer: {learning_rate: 1e-4, warmup_steps: 10}
  rloo:
    job: rloo
    data: {path: nvidia/HelpSteer3, config: preference, split: train}
    reward: {kind: model, path: "stage:rm"}
    batch_size: 64
    reward_scaling: running
    missing_end_penalty: 1
    kl_coef: 0.02
    trainer: {learning_rate: 1e-5, warmup_steps: 10, max_steps: 200}
    monitor: {data: "${stages.compare.data}", second_reward: "${stages.pairs.reward}", stop: true}
  compare:
    job: compare
    data: {path: nvidia/HelpSteer3, config: preference, split: validation}
    policies: {new: "stage:rloo"}
    reward: ${stages.pairs.reward}
