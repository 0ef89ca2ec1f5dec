# @package _global_
# From a folder of documents to a comparison: questions, SFT, a check of the judge, pairs and DPO.
#
# Needs model, stages.questions.data, stages.questions.writer.url and .model, and stages.compare.data (held out).
# Both judges start as copies of the writer, with its api_key_env and token_budget. Their keys are under
# stages.pairs.reward.judge and stages.compare.judge.
job: loop
stages:
  questions:
    job: questions
    writer: null
  judge_check:
    job: judge_check
    data: {path: "stage:questions"}
    reward: ${stages.pairs.reward}
  sft:
    job: sft
    data: {path: "stage:questions"}
    batch_size: 8
    trainer: {num_train_epochs: 2}
  pairs:
    job: pairs
    model: stage:sft
    data: {path: "stage:questions"}
    reward: {kind: longreward, judge: "${stages.questions.writer}"}
    min_scored: 5
  dpo:
    job: dpo
    model: stage:sft
    data: {path: "stage:pairs"}
  compare:
    job: compare
    model: stage:sft
    policies: {dpo: "stage:dpo"}
    judge: ${stages.questions.writer}
