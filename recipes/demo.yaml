# The whole loop on small models and model-written data, in minutes on two CPU cores.
#
# The sizes show every stage at work. They are far too small to improve a policy.
defaults: [loop, _self_]

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: default
stages:
  rm:
    model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    data: ${demo_data:preferences_train.jsonl}
    eval_data: ${demo_data:preferences_validation.jsonl}
    lora: none
    freeze_embeddings: true
    batch_size: 8
    trainer: {learning_rate: 1e-4, warmup_steps: 2, activation_checkpointing: false, save_strategy: "no"}
  pairs:
    data: {path: "${demo_data:questions.jsonl}", limit: 3}
    sampling: {n: 3, temperature: 0.7, max_new_tokens: 48}
    allow_cut_off: true
    reward:
      judge: {model: "${model}", max_new_tokens: 56}
      retriever: {top_k: 2}
  dpo:
    batch_size: 1
    trainer: {learning_rate: 1e-4, num_train_epochs: 2, activation_checkpointing: false}
  ppo:
    data: {path: "${demo_data:preferences_train.jsonl}", limit: 16}
    batch_size: 2
    sampling: {n: 4, temperature: 0.7, max_new_tokens: 24}
    trainer: {learning_rate: 2e-4, max_steps: 4, activation_checkpointing: false}
  bench:
    data: ${demo_data:benchmark.jsonl}
  # The policy's tokenizer spends about a token on each byte of Hindi, so these take 8 items of 20, each in all six languages.
  bench_dpo:
    data: {path: "${demo_data:benchmark.jsonl}", sample: 8}
  bench_ppo:
    data: ${stages.bench_dpo.data}
  style:
    probes: 10
    eval_data: {path: "${demo_data:preferences_validation.jsonl}", limit: 8}
    sampling: {temperature: 0.7, max_new_tokens: 48}
