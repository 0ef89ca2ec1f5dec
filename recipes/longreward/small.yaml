# @package _global_
# LongReward's comparison on a laptop: SmolLM2-135M after DPO on grounded pairs, beside the short-context baseline.
#
# A 135M model cannot judge. So an entailment model stands in for faithfulness and a rule for completeness, and the
# baseline's reward model is a reranker that sees the query and the response alone.
job: loop
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: default
stages:
  pairs:
    job: pairs
    data: {path: rajpurkar/squad, split: train, columns: {query: question}, join_to_words: 660, sample: 320}
    sampling: {n: 8, temperature: 0.7, max_new_tokens: 64}
    allow_cut_off: true
    min_gap: 0.85  # Here and in the baseline, this keeps about the clearer half of the pairs.
    reward:
      kind: mix
      parts:
        faithfulness: {kind: grounded, path: cross-encoder/nli-MiniLM2-L6-H768, retriever: {search: lexical, top_k: 2}}
        completeness: {kind: function, target: "${demo_data:completeness.py}:completeness"}
  dpo:
    job: dpo
    data: {path: "stage:pairs"}
    batch_size: 4
    micro_batch_tokens: 2048
    trainer: {learning_rate: 7e-4, num_train_epochs: 1, activation_checkpointing: false}
  short_pairs:
    job: pairs
    data: ${stages.pairs.data}
    samples: stage:pairs
    allow_cut_off: true
    min_gap: 6.3
    hide_document: true
    reward: {kind: model, path: cross-encoder/ms-marco-MiniLM-L6-v2, input: pair}
  short_dpo:
    job: dpo
    data: {path: "stage:short_pairs"}
    batch_size: ${stages.dpo.batch_size}
    micro_batch_tokens: ${stages.dpo.micro_batch_tokens}
    trainer: ${stages.dpo.trainer}
  compare:
    job: compare
    data: {path: rajpurkar/squad, split: validation, columns: {query: question}, join_to_words: 660, sample: 200}
    policies: {longreward: "stage:dpo", short_context: "stage:short_dpo"}
    sampling: {max_new_tokens: 64}
    checker: {}  # The default one, which training does not use.
    retriever: {search: lexical, top_k: 3}
    decided_by: supported
