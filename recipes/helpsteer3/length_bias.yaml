# @package _global_
# HelpSteer3's finding on two CPU cores: labels that lean toward length make a policy wordy, unless style is removed.
#
# distilgpt2 answers in one clause. Of two answers, the labels prefer the more positive, with a bonus for each doubling of
# its words. One reward model learns them as they are and one with a style term, and each then drives RLOO.
job: loop
model: distilbert/distilgpt2
chat_template: ${demo_data:interview.jinja}
stop_tokens: [",", ".", "!", "?", "Ċ", "ĊĊ"]  # The last two are line breaks.
stages:
  labels:
    job: pairs
    data: ${demo_data:opinions_train.jsonl}
    sampling: {n: 2, temperature: 0.8, max_new_tokens: 32}
    allow_cut_off: true
    reward:
      kind: mix
      parts:
        quality: {kind: model, path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, input: response, label: positive}
        length: {kind: function, target: "${demo_data:length.py}:doublings"}
      weights: {length: 8}
  rm:
    job: rm
    model: sentence-transformers/all-MiniLM-L6-v2
    data: {path: "stage:labels"}
    freeze_embeddings: true
    batch_size: 16
    trainer: {learning_rate: 1e-4, warmup_steps: 5, num_train_epochs: 2, activation_checkpointing: false, save_strategy: "no"}
  rm_without_style:
    job: rm
    model: ${stages.rm.model}
    data: ${stages.rm.data}
    freeze_embeddings: ${stages.rm.freeze_embeddings}
    batch_size: ${stages.rm.batch_size}
    trainer: ${stages.rm.trainer}
    style_term: true
  rloo:
    job: rloo
    reward: {kind: model, path: "stage:rm"}
    data: ${stages.labels.data}
    sampling: {n: 4, temperature: 0.8, max_new_tokens: 32}
    lora: default
    reward_scaling: running
    batch_size: 8
    trainer: {learning_rate: 1e-3, max_steps: 20, activation_checkpointing: false}
    monitor: {data: "${demo_data:opinions_held_out.jsonl}", every: 10, second_reward: "${stages.labels.reward.parts.quality}"}
  rloo_without_style:
    job: rloo
    reward: {kind: model, path: "stage:rm_without_style"}
    data: ${stages.rloo.data}
    sampling: ${stages.rloo.sampling}
    lora: ${stages.rloo.lora}
    reward_scaling: ${stages.rloo.reward_scaling}
    batch_size: ${stages.rloo.batch_size}
    trainer: ${stages.rloo.trainer}
    monitor: ${stages.rloo.monitor}
