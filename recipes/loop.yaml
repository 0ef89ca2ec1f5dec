# The whole loop: reward model, pairs, DPO and PPO, each fed back into the benchmark and the style analysis.
#
# Needs model, stages.rm.data (preferences), stages.pairs.data (long documents), stages.pairs.reward.judge.model and
# stages.bench.data.
job: loop
stages:
  rm:
    job: rm
    data: null
  pairs:
    job: pairs
    reward: {kind: longreward}
  dpo:
    job: dpo
    data: {path: "stage:pairs"}
  ppo:
    job: ppo
    data: ${stages.rm.data}
    reward: {kind: model, path: "stage:rm"}
  bench:
    job: bench
    benchmark: preferences
    data: null
    reward: {kind: model, path: "stage:rm"}
  bench_dpo:
    job: bench
    benchmark: ${stages.bench.benchmark}
    data: ${stages.bench.data}
    reward: {kind: implicit, path: "stage:dpo"}
  bench_ppo:
    job: bench
    benchmark: ${stages.bench.benchmark}
    data: ${stages.bench.data}
    reward: {kind: implicit, path: "stage:ppo"}
  style:
    job: style
    data: ${stages.rm.data}
    reward: {kind: model, path: "stage:rm"}
    policies: {dpo: "stage:dpo", ppo: "stage:ppo"}
