"""The `pairs` job: sample candidates, score them, and pair the best with the worst."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from ..core import ranks
from ..core.config import Fingerprint, PaidJobConfig
from ..core.errors import RunError
from ..core.files import file_fingerprint, write_jsonl
from ..core.job import Findings, Job, Summary
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.records import Group, Sample, as_text, distinct_prompts
from ..data.sources import DataConfig
from ..data.text.segmentation import words
from ..llm.endpoint import EndpointConfig
from ..llm.policies import Policy, PolicyConfig, check_distinct
from ..models.chat.template import ChatConfig
from ..models.loading.locations import OptionalModelName
from ..models.sampling.generation import SamplingConfig
from ..rewards.interface import RewardKind, Scorer
from ..rewards.registry import RewardConfig
from ..stats.intervals import mean
from .pairing import REASONS, PairingRules, check_longreward_format, choose, write_pairs

log = logging.getLogger(__name__)

Candidates = Sequence[list[Sample]]
# For each prompt: its responses and their scores, chosen first, or the reason why it has no pair.
Outcome = tuple[list[Sample], dict[str, float | None]] | str


class CandidateSampling(EndpointConfig, SamplingConfig):
    n: int = Field(default=10, ge=2)
    """Candidates for each prompt."""
    model: str | None = None
    """The name by which the server at `url` knows the policy."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("`url` and `model` go together")
        return self


class PairsConfig(PairingRules, ChatConfig, PaidJobConfig):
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
            raise ValueError("reward: is required, unless `winner` is set")
        if self.winner and (self.reward or self.hide_document or self.min_gap or self.max_length_ratio):
            raise ValueError("winner: nothing is scored, so unset reward, hide_document, min_gap and max_length_ratio")
        if not (self.model or self.samples or self.sampling.url):
            raise ValueError("model: is required, unless `samples` or `sampling.url` is set")
        if self.sampling.url and not self.samples and self.max_length and not self.model:
            raise ValueError("model: is required, for its tokenizer, to hold a served policy's prompts to `max_length`")
        if self.reward and not self.samples and self.min_scored > self.sampling.n:
            raise ValueError(f"min_scored: {self.min_scored} is more than sampling.n, which is {self.sampling.n}")
        return self

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if key != "reward"}  # Its keys say it is set.


class _Plan:
    """The prompts, and who responds to them."""

    def __init__(self, config: PairsConfig) -> None:
        config.data.refuse_repeats("data")
        rows = config.data.read()
        self.rows, self.limited = len(rows), any(source.limit for source in config.data.sources)
        self.prompts = rows if config.samples else distinct_prompts(rows)
        self._hide_document = config.hide_document
        if config.longreward_format:
            check_longreward_format(self.prompts)
        served = config.sampling.model_dump(include={*EndpointConfig.model_fields, "model"})
        source = served | {"tokenizer": config.model} if config.sampling.url else {"model": config.model}
        source = PolicyConfig.model_validate({"samples": config.samples} if config.samples else source)
        if config.winner:
            check_distinct({"sampling": source, "winner": config.winner})
        sampling = config.sampling.model_copy(update={"n": 1}) if config.winner else config.sampling
        self.policy = Policy("sampling", source, sampling, config, config.max_length, config.seed)
        self.winner = config.winner and Policy(
            "winner", config.winner, sampling, ChatConfig(), config.max_length, config.seed
        )

    def for_reward(self, candidates: Candidates, indices: Sequence[int]) -> Sequence[Group]:
        def group(index: int) -> Group:
            texts = [sample.text for sample in candidates[index]]
            whole = replace(self.prompts[index], responses=texts, strength=None)
            return whole.without_document() if self._hide_document else whole

        return Lazy(group, indices)


def pairs(config: PairsConfig, run: RunFolder) -> dict[str, Any]:
    plan = _Plan(config)
    prompts = plan.prompts
    if config.reward:
        config.reward.check(plan.for_reward([[]] * len(prompts), range(len(prompts))))
    for policy in filter(None, (plan.policy, plan.winner)):
        policy.check(prompts, plan.limited)
    sampled = plan.policy.respond(prompts, run, "sampling")
    candidates = Lazy[list[Sample]](lambda own: [sample for sample in own if not sample.error], sampled)
    summary = {"rows": plan.rows, "prompts": len(prompts)} | _count(sampled)
    if config.samples:
        summary["samples_past_limit"] = plan.policy.past_limit
    if summary["responses"] and not any(config.may_pair(sample) for own in candidates for sample in own):
        run.forget("sampling")
        raise RunError("Every candidate was cut off. Raise sampling.max_new_tokens, or set allow_cut_off=true.")

    if plan.winner:
        winners = plan.winner.respond(prompts, run, "the winner's answers")
        outcomes = [_against_winner(*both, config) for both in zip(winners, candidates, strict=True)]
        summary["winner"] = _count(winners)
    else:
        assert config.reward is not None
        outcomes, scoring = _by_score(plan, candidates, config.reward, config, run)
        summary |= scoring
    if not ranks.is_first():
        return {}
    skipped = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    made = [(index, *outcome) for index, outcome in enumerate(outcomes) if not isinstance(outcome, str)]
    if not made:
        message = f"No prompt gave a pair: {dict(skipped)}."
        if skipped["too_few_finished"]:
            message += " Raise sampling.max_new_tokens, or set allow_cut_off=true."
        if config.reward:
            message += f" To try other rules, set samples={run.path / 'scored.jsonl'} and a new `out`."
        raise RunError(message)

    def pair(found: tuple[int, list[Sample], dict[str, float | None]]) -> Group:
        prompt = prompts[found[0]]
        return replace(prompt, responses=[sample.text for sample in found[1]], strength=1, meta=prompt.meta | found[2])

    write_pairs(run.path, Lazy(pair, made), config.longreward_format)
    summary |= {"pairs": len(made)} | {reason: skipped[reason] for reason in REASONS}
    if config.reward:
        summary["score_gap"] = mean([(s["chosen_score"] or 0) - (s["rejected_score"] or 0) for *_, s in made])
    lengths = [[len(words(as_text(sample.text))) for sample in both] for _, both, _ in made]
    return summary | {"length_gap": mean([chosen - rejected for chosen, rejected in lengths])}


def forecast(config: PairsConfig) -> dict[str, Any]:
    plan = _Plan(config)
    candidates, spent = plan.policy.rehearse(plan.prompts, plan.limited)
    if plan.winner:
        return spent | plan.winner.rehearse(plan.prompts, plan.limited)[1]
    assert config.reward is not None
    answered = [index for index, own in enumerate(candidates) if own]
    return spent | config.reward.forecast(plan.for_reward(candidates, answered))


def _against_winner(winners: list[Sample], candidates: list[Sample], rules: PairingRules) -> Outcome:
    both = [sample for own in (winners, candidates) for sample in list(filter(rules.may_pair, own))[:1]]
    if len(both) < 2:
        return "too_few_finished"
    return "identical" if len({as_text(sample.text).strip() for sample in both}) < 2 else (both, {})


def _by_score(
    plan: _Plan, candidates: Candidates, reward: RewardKind, rules: PairingRules, run: RunFolder
) -> tuple[list[Outcome], dict[str, Any]]:
    """Also writes scored.jsonl, in one pass over scores that may not fit in memory."""
    answered = [index for index, own in enumerate(candidates) if own]
    results = Scorer(reward, run).score_all(plan.for_reward(candidates, answered))
    if not ranks.is_first():
        return [], {}
    outcomes: list[Outcome] = ["too_few_scores"] * len(candidates)
    figures: dict[str, list[tuple[float, int]]] = defaultdict(list)  # Each with its prompt.
    counts = Counter(failures=0, scored_truncated=0)

    def rows() -> Iterator[dict[str, Any]]:
        for index, scores in zip(answered, results, strict=True):
            samples, values, row_id = candidates[index], [score.value for score in scores], plan.prompts[index].id
            choice = choose(samples, values, rules)
            outcomes[index] = choice if isinstance(choice, str) else (
                [samples[place] for place in choice],
                {"chosen_score": values[choice.chosen], "rejected_score": values[choice.rejected]},
            )  # fmt: skip
            for sample, score in zip(samples, scores, strict=True):
                dimensions = score.detail.get("dimensions", {})
                counts.update(failures=score.value is None, scored_truncated=score.truncated)
                if score.value is not None:
                    counts.update(["no_statements"] if score.detail.get("no_statements") else [])
                    for name, value in ({"score": score.value} | dimensions).items():
                        figures[name] += [] if value is None else [(value, index)]
                row = {"id": row_id, "response": sample.text, "score": score.value, "error": score.error}
                if sample.finished is not None:
                    row |= {"finished": sample.finished, "prompt_truncated": sample.truncated}
                yield row | {"scored_truncated": score.truncated} | score.detail

    write_jsonl(run.path / "scored.jsonl", rows())
    means = {name: mean([value for value, _ in own], [index for _, index in own]) for name, own in figures.items()}
    return outcomes, dict(counts) | {"score": means.pop("score", mean([]))} | ({"dimensions": means} if means else {})


def _count(sampled: Candidates) -> dict[str, Any]:
    counts = Counter(responses=0, sampling_failures=0, cut_off=0, truncated=0)
    for own in sampled:
        written = [sample for sample in own if not sample.error]
        counts.update(
            responses=len(written),
            sampling_failures=len(own) - len(written),
            cut_off=sum(sample.finished is False for sample in written),
            truncated=any(sample.truncated for sample in own),
        )
    if counts["cut_off"]:
        log.warning(
            "%d of %d responses were cut off at sampling.max_new_tokens.", counts["cut_off"], counts["responses"]
        )
    return dict(counts)


def findings(summary: Summary) -> Findings:
    if "score_gap" in summary:
        yield "score gap, best to worst", summary["score_gap"]
    yield "words, chosen less rejected", summary["length_gap"]


def caveats(summary: Summary) -> Iterator[tuple[int, str]]:
    yield summary["ties"] + summary.get("identical", 0), "prompts unpaired for equal scores or responses"


INTRODUCTION = "Candidates for each prompt are scored, and the best is paired with the worst."
JOB = Job("pairs", PairsConfig, pairs, findings, forecast=forecast, introduction=INTRODUCTION, caveats=caveats)
