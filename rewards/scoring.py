"""The `score` job: apply a reward to every row of a file, or to a file of samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, NamedTuple, NotRequired, TypedDict

from pydantic import model_validator

from ..core import ranks
from ..core.config import Fingerprint, PaidJobConfig, QuantizationConfig
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.readers.samples import SCORED_FILE, read_samples, samples_file, samples_fingerprint, with_data_of_run
from ..data.records import Group, Sample, clusters
from ..data.sources import DataConfig
from ..llm.spending import Forecast
from ..stats.intervals import Estimate, mean
from .interface import Score, Scorer, order_disagreement, scores_row
from .registry import RewardConfig
from .saved_scores import scored_rows


class ScoreConfig(QuantizationConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    data: DataConfig
    """Prompts with one or more responses. With `samples` from a run's folder, by default that run's prompts."""
    reward: RewardConfig
    samples: Annotated[str | None, Fingerprint(samples_fingerprint)] = None
    """Responses to score in place of those in `data`: an earlier run, or a file with `id` and `response`."""

    @model_validator(mode="before")
    @classmethod
    def _default_data(cls, keys: Any) -> Any:
        return with_data_of_run(keys)


class ScoreSummary(TypedDict):
    rows: int
    responses: int
    failures: int
    """Responses without a score."""
    truncated: int
    """Rows of which the reward saw less than the whole text."""
    score: Estimate
    """The mean over the responses that have a score."""
    parts: NotRequired[dict[str, Estimate]]
    """For a mix: each part's mean over the responses that it has scored."""
    order_disagreement: NotRequired[Estimate]
    """For a reward that compares in both orders."""
    # With `samples`.
    unanswered: NotRequired[int]
    """Rows that have no sample."""
    cut_off: NotRequired[int]
    samples_past_limit: NotRequired[int]


class _Sampled(NamedTuple):
    """The rows of `data`, and what `samples` holds for each."""

    prompts: Sequence[Group]
    samples: list[list[Sample]]
    past_limit: int

    @classmethod
    def read(cls, data: DataConfig, path: str) -> "_Sampled":
        data.refuse_repeats("data")
        prompts = data.read()
        sampled = cls(prompts, *read_samples(prompts, samples_file(path), data.is_partial))
        if not any(sampled.samples):
            raise UserError(f"{path} has no response to any of the prompts that were read from `data`", key="samples")
        return sampled

    def answered(self) -> list[int]:
        return [index for index, samples in enumerate(self.samples) if samples]

    def groups(self) -> Sequence[Group]:
        """The prompts that have samples, with those as their responses."""

        def group(index: int) -> Group:
            return self.prompts[index].with_responses([sample.text for sample in self.samples[index]])

        return Lazy(group, self.answered())


class _Values:
    """The scores that did not fail, each with its row's cluster."""

    def __init__(self) -> None:
        self._values: list[float] = []
        self._clusters: list[int] = []

    def add(self, value: float | None, cluster: int) -> None:
        if value is not None:
            self._values.append(value)
            self._clusters.append(cluster)

    def mean(self) -> Estimate:
        return mean(self._values, self._clusters)


def score(config: ScoreConfig, run: RunFolder) -> Mapping[str, Any]:
    """Write scores.jsonl. The first rank returns a `ScoreSummary`."""
    sampled = _Sampled.read(config.data, config.samples) if config.samples else None
    groups = sampled.groups() if sampled else config.data.read()
    if bare := next((group for group in groups if not group.responses), None):
        raise UserError(f"row {bare.id} has no response to score. A file of responses goes in `samples`", key="data")
    config.reward.check(groups)
    results = Scorer(config.reward, run).score_all(groups)
    if not ranks.is_first():
        return {}
    summary = _summary(results, clusters(groups))
    if sampled:
        return {**summary, **_write_sampled(sampled, results, run)}
    write_jsonl(run.path / "scores.jsonl", map(scores_row, groups, results))
    return summary


def _write_sampled(sampled: _Sampled, results: Sequence[list[Score]], run: RunFolder) -> dict[str, int]:
    """Write scores.jsonl with a line for every row, and scored.jsonl for `pairs`. Returns the summary's counts."""
    prompts, samples, past_limit = sampled
    places = {index: place for place, index in enumerate(sampled.answered())}
    scores = Lazy(lambda index: results[places[index]] if index in places else [], range(len(prompts)))
    write_jsonl(run.path / "scores.jsonl", map(scores_row, prompts, scores))
    write_jsonl(run.path / SCORED_FILE, chain.from_iterable(map(scored_rows, prompts, samples, scores)))
    return {
        "rows": len(prompts),
        "unanswered": len(prompts) - len(places),
        "cut_off": sum(sample.finished is False for sample in chain.from_iterable(samples)),
        "samples_past_limit": past_limit,
    }


def _summary(results: Sequence[list[Score]], row_clusters: Sequence[int]) -> ScoreSummary:
    responses, failures, truncated = 0, 0, 0
    totals = _Values()
    parts: defaultdict[str, _Values] = defaultdict(_Values)
    for scores, cluster in zip(results, row_clusters, strict=True):
        responses += len(scores)
        failures += sum(score.value is None for score in scores)
        truncated += any(score.truncated for score in scores)
        for score in scores:
            totals.add(score.value, cluster)
            for name, value in score.parts().items():
                parts[name].add(value, cluster)
    summary = ScoreSummary(
        rows=len(results), responses=responses, failures=failures, truncated=truncated, score=totals.mean()
    )
    if parts:
        summary["parts"] = {name: values.mean() for name, values in parts.items()}
    if disagreement := order_disagreement(results, row_clusters):
        summary["order_disagreement"] = disagreement["order_disagreement"]
    return summary


def forecast(config: ScoreConfig) -> dict[str, Forecast]:
    groups = _Sampled.read(config.data, config.samples).groups() if config.samples else config.data.read()
    return config.reward.forecast(groups)


def findings(summary: ScoreSummary) -> Findings:
    yield "mean score", summary["score"]
    for name, estimate in summary.get("parts", {}).items():
        yield f"mean score of {name}", estimate


JOB = Job("score", ScoreConfig, score, findings, forecast=forecast, introduction="A reward applied to each response.")
