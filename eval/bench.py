"""The `bench` job: how often a reward prefers the right response, by language and category."""

from typing import Any, ClassVar

from ..core import ranks
from ..core.config import PaidJobConfig, QuantizationConfig
from ..core.files import read_jsonl, write_jsonl
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy, subset
from ..data.benchmarks import BenchmarkConfig
from ..rewards.interface import Score, Scorer
from ..rewards.registry import RewardConfig
from .benchmarks.items import Benchmark
from .benchmarks.records import MISTAKES_FILE
from .summaries import BenchSummary

WORST_SHOWN = 10


class BenchConfig(QuantizationConfig, BenchmarkConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    reward: RewardConfig


def bench(config: BenchConfig, run: RunFolder) -> BenchSummary | dict[str, Any]:
    benchmark, scorer = Benchmark(config, config.reward), Scorer(config.reward, run)
    groups, split = benchmark.groups, benchmark.data_groups
    config.reward.check(groups)
    # Saved apart, so that the progress on `data` does not depend on what is read beside it.
    data_scores = scorer.score_all(subset(groups, range(split)))
    companions = subset(groups, range(split, len(groups)))
    companion_scores = scorer.score_all(companions, "scoring English and the translation task") if companions else []
    if not ranks.is_first():
        return {}
    scores = Lazy[list[Score]](
        lambda n: data_scores[n] if n < split else companion_scores[n - split], range(len(groups))
    )
    items = benchmark.items(scores)
    write_jsonl(run.path / "items.jsonl", items)
    write_jsonl(run.path / MISTAKES_FILE, benchmark.mistakes(scores))
    write_jsonl(run.path / "worst.jsonl", read_jsonl(run.path / MISTAKES_FILE, WORST_SHOWN))
    return benchmark.summarise(scores, items)


def forecast(config: BenchConfig) -> dict[str, Any]:
    return config.reward.forecast(Benchmark(config, config.reward).groups)


def findings(summary: BenchSummary) -> Findings:
    yield "accuracy", summary["overall"]
    for level, accuracy in summary.get("difficulty", {}).items():
        yield f"on {level} pairs", accuracy
    if "translation" in summary:
        yield "on the translation task", summary["translation"]["overall"]


INTRODUCTION = (
    "How often the right response scores strictly higher. Colours and lines are centred on one half, which is "
    "chance for a pair. The variance across languages is in squared points of percent."
)
JOB = Job("bench", BenchConfig, bench, findings, forecast=forecast, introduction=INTRODUCTION)
