# @package _global_
# HelpSteer3's finding on two CPU cores: labels that lean toward length make a policy wordy, unless style is removed.
job: loop
model: distilbert/distilgpt2
chat_template: ${demo_data:interview.jinja}
stop_tokens: [",", ".", "!", "?", "Ċ", "ĊĊ"]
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
      weights: {length: 4}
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
    freeze_embeddings: true
    batch_size: ${stages.rm.batch_size}
    trainer: ${stages.rm.trainer}
    style_term: true
