"""The `bench` job: how often a reward prefers the right response, by language and category."""

from typing import Any, ClassVar

from ..core import ranks
from ..core.config import PaidJobConfig
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy, subset
from ..data.benchmarks import BenchmarkConfig
from ..rewards.interface import Score, Scorer
from ..rewards.registry import RewardConfig
from .benchmarks.items import Benchmark


class BenchConfig(BenchmarkConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    reward: RewardConfig


def bench(config: BenchConfig, run: RunFolder) -> dict[str, Any]:
    benchmark, scorer = Benchmark(config, config.reward), Scorer(config.reward, run)
    groups, own = benchmark.groups, benchmark.own_groups
    config.reward.check(groups)
    # Saved apart, so that the progress on `data` does not depend on what is read beside it.
    first = scorer.score_all(subset(groups, range(own)))
    rest = subset(groups, range(own, len(groups)))
    others = scorer.score_all(rest, "scoring English and the translation task") if rest else []
    if not ranks.is_first():
        return {}
    scores = Lazy[list[Score]](lambda index: first[index] if index < own else others[index - own], range(len(groups)))
    items = benchmark.items(scores)
    write_jsonl(run.path / "items.jsonl", items)
    write_jsonl(run.path / "worst.jsonl", benchmark.worst(scores))
    return benchmark.summary(scores, items)


def forecast(config: BenchConfig) -> dict[str, Any]:
    return config.reward.forecast(Benchmark(config, config.reward).groups)


JOB = Job("bench", BenchConfig, bench, forecast=forecast)
