# The whole loop on small models and model-written data, in minutes on two CPU cores.
#
# The reward model and DPO get enough data to learn. PPO, the benchmarks and the style analysis only show their stages
# at work, on too few rows to measure anything, so their figures are not printed.
defaults: [loop, _self_]

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: default
conclude_with: [rm, compare]
stages:
  rm:
    model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    data: ${demo_data:preferences_train.jsonl}
    eval_data: ${demo_data:preferences_validation.jsonl}
    lora: none
    freeze_embeddings: true
    batch_size: 8
    trainer: {learning_rate: 1e-4, warmup_steps: 2, activation_checkpointing: false, save_strategy: "no"}
  # A 135M model cannot judge. An entailment model stands in for LongReward's faithfulness, and a rule for completeness.
  pairs:
    data: ${demo_data:facts_train.jsonl}
    sampling: {n: 6, temperature: 0.7, max_new_tokens: 32}
    allow_cut_off: true
    reward:
      kind: mix
      parts:
        faithfulness: {kind: grounded, path: cross-encoder/nli-MiniLM2-L6-H768, retriever: {search: lexical, top_k: 2}}
        completeness: {kind: function, target: "${demo_data:completeness.py}:completeness"}
  dpo:
    batch_size: 4
    trainer: {learning_rate: 4e-4, num_train_epochs: 1, activation_checkpointing: false}
  ppo:
    data: {path: "${demo_data:preferences_train.jsonl}", limit: 16}
    batch_size: 2
    sampling: {n: 4, temperature: 0.7, max_new_tokens: 24}
    trainer: {learning_rate: 2e-4, max_steps: 2, activation_checkpointing: false}
  bench:
    data: ${demo_data:benchmark.jsonl}
  # The policy's tokenizer spends about a token on each byte of Hindi, so these take 4 items of 20, each in all six languages.
  bench_dpo:
    data: {path: "${demo_data:benchmark.jsonl}", sample: 4}
  bench_ppo:
    data: ${stages.bench_dpo.data}
  style:
    probes: 10
    eval_data: {path: "${demo_data:preferences_validation.jsonl}", limit: 8}
    sampling: {temperature: 0.7, max_new_tokens: 32}
  compare:
    job: compare
    data: ${demo_data:facts_held_out.jsonl}
    policies: {dpo: "stage:dpo"}
    sampling: {max_new_tokens: 32}
    checker: {model: cross-encoder/nli-MiniLM2-L6-H768}
    retriever: {search: lexical, top_k: 2}
    decided_by: supported
