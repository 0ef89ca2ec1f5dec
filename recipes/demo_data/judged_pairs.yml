# The demo's `pairs` stage where a judge is asked for. The default judge is too weak to improve a policy.
job: pairs
data: {path: "${demo_data:questions.jsonl}", limit: 3}
sampling: {n: 3, temperature: 0.7, max_new_tokens: 48}
allow_cut_off: true
reward:
  kind: longreward
  judge: {model: "${model}", max_new_tokens: 56}
  retriever: {top_k: 2}
