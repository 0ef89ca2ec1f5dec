"""The `pairs` job: sample candidates, score them, and pair the best with the worst."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, ClassVar, NamedTuple, Never, NotRequired, Self, TypedDict, get_args

from pydantic import Field, model_validator

from ..core import ranks
from ..core.config import Fingerprint, PaidJobConfig, QuantizationConfig
from ..core.errors import InvalidKeyError, MissingKeyError, RunError
from ..core.files import file_fingerprint, write_jsonl
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.records import Group, Sample, distinct_prompts
from ..data.sources import DataConfig
from ..data.text.segmentation import words
from ..data.turns import as_text
from ..llm.endpoint import EndpointConfig
from ..llm.policies import Policy, PolicyConfig, check_distinct
from ..llm.spending import Forecast
from ..llm.vllm.config import EngineChoice
from ..models.chat.template import ChatConfig, ChatTemplate
from ..models.loading.locations import OptionalModelName
from ..models.sampling.generation import SamplingConfig
from ..rewards.interface import RewardKind, Score, Scorer
from ..rewards.registry import RewardConfig
from ..stats.intervals import Estimate, mean
from .pairing import PairingRules, Reason, check_longreward_format, choose, write_pairs

log = logging.getLogger(__name__)

Candidates = Sequence[list[Sample]]
"""Each prompt's samples."""


class CandidateSampling(EngineChoice, EndpointConfig, SamplingConfig):
    n: int = Field(default=10, ge=2)
    """Candidates for each prompt."""
    model: str | None = None
    """The name by which the server at `url` knows the policy."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("`url` and `model` go together")
        self.check_engine(self.url)
        return self


class PairsConfig(QuantizationConfig, PairingRules, ChatConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    data: DataConfig
    """The prompts."""
    reward: RewardConfig | None = None
    model: OptionalModelName = None
    """The policy that writes the candidates, unless `samples` or sampling.url gives them."""
    samples: Annotated[str | None, Fingerprint(file_fingerprint)] = None
    """A file of candidates: LongReward's sampled_responses.jsonl, or rows of `id` and `response`."""
    sampling: CandidateSampling = CandidateSampling()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the model's window."""
    hide_document: bool = False
    """Show the reward the query without its document: LongReward's baseline with a short-context reward model."""
    winner: PolicyConfig | None = None
    """In place of `reward`: a larger model, or a file of its answers, whose answer wins over one of the policy's."""
    longreward_format: bool = False
    """Also write pairs.longreward.jsonl, in the format of LongReward's authors."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.reward or self.winner):
            raise MissingKeyError("is required, unless `winner` is set", key="reward")
        if self.winner and (self.reward or self.hide_document or self.min_gap or self.max_length_ratio):
            raise InvalidKeyError(
                "nothing is scored, so unset reward, hide_document, min_gap and max_length_ratio", key="winner"
            )
        if not (self.model or self.samples or self.sampling.url):
            raise MissingKeyError("is required, unless `samples` or `sampling.url` is set", key="model")
        if self.sampling.url and not self.samples and self.max_length and not self.model:
            raise MissingKeyError(
                "is required, for its tokenizer, to hold a served policy's prompts to `max_length`", key="model"
            )
        if self.reward and not self.samples and self.min_scored > self.sampling.n:
            raise InvalidKeyError(
                f"{self.min_scored} is more than sampling.n, which is {self.sampling.n}", key="min_scored"
            )
        return self

    def identity(self) -> dict[str, Any]:
        """Leave out the key `reward` itself, since its sub-keys already say that it is set."""
        return {key: value for key, value in super().identity().items() if key != "reward"}


class SampleCounts(TypedDict):
    responses: int
    sampling_failures: int
    cut_off: int
    truncated: int
    """Prompts that were shortened."""


class ScoringSummary(TypedDict, total=False):
    """What a run with a reward adds to its summary."""

    failures: int
    scored_truncated: int
    no_statements: int
    score: Estimate
    dimensions: dict[str, Estimate]


class PairsSummary(SampleCounts, ScoringSummary):
    rows: int
    prompts: int
    samples_past_limit: NotRequired[int]
    winner: NotRequired[SampleCounts]
    pairs: int
    # The prompts that gave no pair, by their `Reason`.
    too_few_finished: int
    too_few_scores: int
    identical: int
    ties: int
    no_length_match: int
    small_gap: int
    score_gap: NotRequired[Estimate]
    length_gap: Estimate
    """In words."""


class _Pair(NamedTuple):
    chosen: Sample
    rejected: Sample
    scores: dict[str, float]
    """`chosen_score` and `rejected_score`, for the row's `meta`. A winner's answer is not scored."""


Outcome = _Pair | Reason
"""A prompt's pair, or why it has none."""


class _Plan:
    """The prompts, and who responds to them."""

    def __init__(self, config: PairsConfig) -> None:
        config.data.refuse_repeats("data")
        rows = config.data.read()
        self.rows, self.limited = len(rows), config.data.is_partial
        self.prompts = rows if config.samples else distinct_prompts(rows)
        self._hide_document = config.hide_document
        if config.longreward_format:
            check_longreward_format(self.prompts)
        source = _candidate_source(config)
        if config.winner:
            check_distinct({"sampling": source, "winner": config.winner})
        sampling = config.sampling.model_copy(update={"n": 1}) if config.winner else config.sampling
        self.policy = Policy("sampling", source, sampling, config, config.max_length, config.seed)
        self.winner = config.winner and Policy(
            "winner", config.winner, sampling, ChatConfig(), config.max_length, config.seed
        )

    def for_reward(self, candidates: Candidates, indices: Sequence[int]) -> Sequence[Group]:
        """The prompts at these indices, each with its candidates, as the reward is to see them."""

        def group(index: int) -> Group:
            texts = [sample.text for sample in candidates[index]]
            whole = self.prompts[index].with_responses(texts)
            return whole.without_document() if self._hide_document else whole

        return Lazy(group, indices)


def _candidate_source(config: PairsConfig) -> PolicyConfig:
    if config.samples:
        return PolicyConfig(samples=config.samples)
    if not config.sampling.url:
        return PolicyConfig(model=config.model)
    server = config.sampling.model_dump(include={*EndpointConfig.model_fields, "model"})
    return PolicyConfig(**server, tokenizer=config.model)


def pairs(config: PairsConfig, run: RunFolder) -> PairsSummary | dict[str, Never]:
    """All ranks sample and score. The first pairs, and it alone returns a summary."""
    plan = _Plan(config)
    prompts = plan.prompts
    if config.reward:
        config.reward.check(plan.for_reward([[]] * len(prompts), range(len(prompts))))
    for policy in filter(None, (plan.policy, plan.winner)):
        policy.check(prompts, plan.limited)

    sampled = plan.policy.respond(prompts, run, "sampling")
    candidates = Lazy(_without_failures, sampled)
    counts = _count(sampled)
    if counts["responses"] and not any(map(config.may_pair, chain.from_iterable(candidates))):
        run.forget("sampling")
        raise RunError("Every candidate was cut off. Raise sampling.max_new_tokens, or set allow_cut_off=true.")

    if plan.winner:
        winners = plan.winner.respond(prompts, run, "the winner's answers")
        outcomes = [_against_winner(*both, config) for both in zip(winners, candidates, strict=True)]
        judging = {"winner": _count(winners)}
    else:
        assert config.reward is not None
        outcomes, judging = _by_score(plan, candidates, config.reward, config, run)
    if not ranks.is_first():
        return {}

    unpaired = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    made = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, _Pair)}
    if not made:
        raise _no_pairs(unpaired, config, run)

    def as_group(index: int) -> Group:
        prompt, (chosen, rejected, scores) = prompts[index], made[index]
        pair = prompt.with_responses([chosen.text, rejected.text], strength=1)
        sampled_ids = [sample.ids for sample in (chosen, rejected) if sample.ids]
        return replace(pair, meta=prompt.meta | scores, sampled_ids=sampled_ids)

    field = _reasoning_field(config, made.values())
    write_pairs(run.path, Lazy(as_group, list(made)), config.longreward_format, field)
    summary: dict[str, Any] = {"rows": plan.rows, "prompts": len(prompts), **counts}
    if config.samples:
        summary["samples_past_limit"] = plan.policy.past_limit
    summary |= {**judging, "pairs": len(made)} | {reason: unpaired[reason] for reason in get_args(Reason)}
    if config.reward:
        summary["score_gap"] = mean([scores["chosen_score"] - scores["rejected_score"] for *_, scores in made.values()])
    summary["length_gap"] = mean([_length(pair.chosen) - _length(pair.rejected) for pair in made.values()])
    return PairsSummary(**summary)


def forecast(config: PairsConfig) -> dict[str, Forecast]:
    plan = _Plan(config)
    candidates, spent = plan.policy.rehearse(plan.prompts, plan.limited)
    if plan.winner:
        return spent | plan.winner.rehearse(plan.prompts, plan.limited)[1]
    assert config.reward is not None
    return spent | config.reward.forecast(plan.for_reward(candidates, _answered(candidates)))


def _reasoning_field(config: PairsConfig, pairs: Iterable[_Pair]) -> str | None:
    """Where the template of `model` takes the pairs' reasoning, also if a file or a server gave the candidates."""
    responses = (sample.text for pair in pairs for sample in (pair.chosen, pair.rejected))
    if config.model and any(as_text(response) != as_text(response, reasoning=True) for response in responses):
        return ChatTemplate(config.model, config).reasoning_field
    return None


def _without_failures(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.error]


def _answered(candidates: Candidates) -> list[int]:
    """The indices of the prompts that have a candidate."""
    return [index for index, samples in enumerate(candidates) if samples]


def _length(sample: Sample) -> int:
    return len(words(as_text(sample.text)))


def _no_pairs(unpaired: Counter[str], config: PairsConfig, run: RunFolder) -> RunError:
    message = f"No prompt gave a pair: {dict(unpaired)}."
    if unpaired["too_few_finished"]:
        message += " Raise sampling.max_new_tokens, or set allow_cut_off=true."
    if config.reward:
        message += f" To try other rules, set samples={run.path / 'scored.jsonl'} and a new `out`."
    return RunError(message)


def _against_winner(winners: list[Sample], candidates: list[Sample], rules: PairingRules) -> Outcome:
    """Pair the winner's first usable answer with the policy's first."""
    chosen = next(filter(rules.may_pair, winners), None)
    rejected = next(filter(rules.may_pair, candidates), None)
    if chosen is None or rejected is None:
        return "too_few_finished"
    if as_text(chosen.text, reasoning=True).strip() == as_text(rejected.text, reasoning=True).strip():
        return "identical"
    return _Pair(chosen, rejected, {})


def _by_score(
    plan: _Plan, candidates: Candidates, reward: RewardKind, rules: PairingRules, run: RunFolder
) -> tuple[list[Outcome], ScoringSummary]:
    """Score the candidates, pair each prompt's, and write scored.jsonl.

    The scores may not fit in memory, so all of this takes one pass over them.
    """
    answered = _answered(candidates)
    results = Scorer(reward, run).score_all(plan.for_reward(candidates, answered))
    if not ranks.is_first():
        return [], {}
    outcomes: list[Outcome] = ["too_few_scores"] * len(candidates)
    tally = _ScoreTally()

    def rows() -> Iterator[dict[str, Any]]:
        for index, scores in zip(answered, results, strict=True):
            samples, row_id = candidates[index], plan.prompts[index].id
            outcomes[index] = _best_pair(samples, scores, rules)
            for sample, score in zip(samples, scores, strict=True):
                tally.add(score, index)
                yield _scored_row(row_id, sample, score)

    write_jsonl(run.path / "scored.jsonl", rows())
    return outcomes, tally.summary()


def _best_pair(samples: list[Sample], scores: Sequence[Score], rules: PairingRules) -> Outcome:
    values: list[Any] = [score.value for score in scores]  # `choose` takes none that is None.
    if isinstance(choice := choose(samples, values, rules), str):
        return choice
    chosen, rejected = choice
    return _Pair(
        samples[chosen], samples[rejected], {"chosen_score": values[chosen], "rejected_score": values[rejected]}
    )


def _scored_row(row_id: int | str, sample: Sample, score: Score) -> dict[str, Any]:
    row = {"id": row_id, "response": sample.text, "score": score.value, "error": score.error}
    if sample.finished is not None:
        row |= {"finished": sample.finished, "prompt_truncated": sample.truncated}
    row |= {"scored_truncated": score.truncated} | score.detail
    return row | {"sampled_ids": sample.ids} if sample.ids else row


class _ScoreTally:
    """Collects the counts and means of a `ScoringSummary`, one score at a time."""

    def __init__(self) -> None:
        self._failures = self._truncated = self._no_statements = 0
        # By "score" or a dimension's name: the values, and the prompt of each, which is its cluster.
        self._figures: dict[str, tuple[list[float], list[int]]] = {"score": ([], [])}

    def add(self, score: Score, prompt_index: int) -> None:
        self._truncated += score.truncated
        if score.value is None:
            self._failures += 1
            return
        self._no_statements += bool(score.detail.get("no_statements"))
        for name, value in ({"score": score.value} | score.detail.get("dimensions", {})).items():
            values, clusters = self._figures.setdefault(name, ([], []))
            if value is not None:
                values.append(value)
                clusters.append(prompt_index)

    def summary(self) -> ScoringSummary:
        means = {name: mean(values, clusters) for name, (values, clusters) in self._figures.items()}
        summary = ScoringSummary(failures=self._failures, scored_truncated=self._truncated)
        if self._no_statements:
            summary["no_statements"] = self._no_statements
        summary["score"] = means.pop("score")
        if means:
            summary["dimensions"] = means
        return summary


def _count(sampled: Candidates) -> SampleCounts:
    """Count the samples, with a warning if any was cut off."""
    counts = SampleCounts(responses=0, sampling_failures=0, cut_off=0, truncated=0)
    for samples in sampled:
        written = _without_failures(samples)
        counts["responses"] += len(written)
        counts["sampling_failures"] += len(samples) - len(written)
        counts["cut_off"] += sum(sample.finished is False for sample in written)
        counts["truncated"] += any(sample.truncated for sample in samples)
    if counts["cut_off"]:
        log.warning(
            "%d of %d responses were cut off at sampling.max_new_tokens.", counts["cut_off"], counts["responses"]
        )
    return counts


def findings(summary: PairsSummary) -> Findings:
    if "score_gap" in summary:
        yield "score gap, best to worst", summary["score_gap"]
    yield "words, chosen less rejected", summary["length_gap"]


def caveats(summary: PairsSummary) -> Iterator[tuple[int, str]]:
    yield summary["ties"] + summary.get("identical", 0), "prompts unpaired for equal scores or responses"


INTRODUCTION = "Candidates for each prompt are scored, and the best is paired with the worst."
JOB = Job("pairs", PairsConfig, pairs, findings, forecast=forecast, introduction=INTRODUCTION, caveats=caveats)
