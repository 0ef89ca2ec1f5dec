"""The `pairs` job: sample candidates, score them, and pair the best with the worst."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Never, Self, get_args

from pydantic import model_validator

from ..core import ranks
from ..core.errors import InvalidKeyError, MissingKeyError, RunError
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.readers.samples import SCORED_FILE, samples_file
from ..data.records import Group, Sample, distinct_prompts
from ..data.turns import as_text
from ..llm.policies import Policy, PolicyConfig, check_distinct
from ..llm.spending import Forecast
from ..models.chat.template import ChatConfig, ChatTemplate
from ..rewards.longreward.reward import Weights
from ..rewards.registry import RewardConfig
from ..rewards.saved_scores import SavedScores, read_saved_scores
from ..stats.intervals import mean
from .pairing.by_score import Candidates, pair_by_score, score_candidates, worth_scoring
from .pairing.candidates import CandidatesConfig
from .pairing.files import check_longreward_format, write_pairs
from .pairing.rules import Outcome, Pair, PairingRules, Reason, against_winner, length
from .pairing.summary import PairsSummary, count_samples


class PairsConfig(PairingRules, CandidatesConfig):
    reward: RewardConfig | None = None
    weights: Weights | None = None
    """Without `reward`, the scores saved in `samples` make the pairs. This weighs their dimensions anew."""
    judge_all: bool = False
    """Also pay a judge for the prompts that cannot give a pair, so that looser rules can use their scores later."""
    hide_document: bool = False
    """Show the reward the query without its document: LongReward's baseline with a short-context reward model."""
    winner: PolicyConfig | None = None
    """In place of `reward`: a larger model, or a file of its answers, whose answer wins over one of the policy's."""
    longreward_format: bool = False
    """Also write pairs.longreward.jsonl, in the format of LongReward's authors."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.reward or self.winner or self.samples):
            raise MissingKeyError("is required, unless `winner` is set or `samples` has scores", key="reward")
        if self.weights and not self.uses_saved_scores:
            raise InvalidKeyError(
                "weighs saved scores, so unset reward and winner. A judge takes reward.weights", key="weights"
            )
        if self.hide_document and self.uses_saved_scores:
            raise InvalidKeyError("needs `reward`, since saved scores stay as they are", key="hide_document")
        if self.winner and (self.reward or self.hide_document or self.min_gap or self.max_length_ratio):
            raise InvalidKeyError(
                "nothing is scored, so unset reward, hide_document, min_gap and max_length_ratio", key="winner"
            )
        if not self.has_source:
            raise MissingKeyError("is required, unless `samples` or `sampling.url` is set", key="model")
        if self.reward and not self.samples and self.min_scored > self.sampling.n:
            raise InvalidKeyError(
                f"{self.min_scored} is more than sampling.n, which is {self.sampling.n}", key="min_scored"
            )
        return self

    @property
    def uses_saved_scores(self) -> bool:
        return not (self.reward or self.winner)

    @property
    def rules_before_scoring(self) -> PairingRules | None:
        """The rules by which a prompt must be able to give a pair to be scored, or None if every prompt is scored."""
        return self if self.reward and self.reward.is_paid and not self.judge_all else None

    def identity(self) -> dict[str, Any]:
        """Leave out the key `reward` itself, since its sub-keys already say that it is set."""
        return {key: value for key, value in super().identity().items() if key != "reward"}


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
        source = config.source()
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


def pairs(config: PairsConfig, run: RunFolder) -> PairsSummary | dict[str, Never]:
    """All ranks sample and score. The first pairs, and it alone returns a summary."""
    if config.uses_saved_scores:
        return _from_saved_scores(config, run)
    plan = _Plan(config)
    prompts = plan.prompts
    if config.reward:
        config.reward.check(plan.for_reward([[]] * len(prompts), range(len(prompts))))
    for policy in filter(None, (plan.policy, plan.winner)):
        policy.check(prompts, plan.limited)

    sampled = plan.policy.respond(prompts, run, "sampling")
    candidates = Lazy(_without_failures, sampled)
    counts: dict[str, Any] = {"rows": plan.rows, "prompts": len(prompts), **count_samples(sampled)}
    if config.samples:
        counts["samples_past_limit"] = plan.policy.past_limit
    if counts["responses"] and not any(map(config.may_pair, chain.from_iterable(candidates))):
        run.forget("sampling")
        raise RunError("Every candidate was cut off. Raise sampling.max_new_tokens, or set allow_cut_off=true.")

    if plan.winner:
        winners = plan.winner.respond(prompts, run, "the winner's answers")
        outcomes: list[Outcome] = [against_winner(*both, config) for both in zip(winners, candidates, strict=True)]
        counts["winner"] = count_samples(winners)
        return _write(prompts, outcomes, counts, config, run) if ranks.is_first() else {}
    assert config.reward is not None
    groups_at = partial(plan.for_reward, candidates)
    scores = score_candidates(candidates, groups_at, config.reward, config.rules_before_scoring, run)
    if not ranks.is_first():
        return {}
    outcomes, scoring = pair_by_score(prompts, candidates, scores, config, run)
    return _write(prompts, outcomes, {**counts, **scoring}, config, run)


def _from_saved_scores(config: PairsConfig, run: RunFolder) -> PairsSummary | dict[str, Never]:
    """Pair by the scores in `samples`. No model loads, and no server is asked."""
    rows, saved = _read_saved(config)
    if not ranks.is_first():
        return {}
    counts = {"rows": rows, "prompts": len(saved.prompts), **count_samples(saved.samples)}
    outcomes, scoring = pair_by_score(saved.prompts, saved.samples, saved.scores, config, run)
    return _write(saved.prompts, outcomes, {**counts, "samples_past_limit": saved.past_limit, **scoring}, config, run)


def _read_saved(config: PairsConfig) -> tuple[int, SavedScores]:
    """The number of rows in `data`, and the scores that `samples` holds for them."""
    assert config.samples is not None
    config.data.refuse_repeats("data")
    rows = config.data.read()
    if config.longreward_format:
        check_longreward_format(rows)
    return len(rows), read_saved_scores(rows, samples_file(config.samples), config.data.is_partial, config.weights)


def _write(
    prompts: Sequence[Group], outcomes: list[Outcome], counts: dict[str, Any], config: PairsConfig, run: RunFolder
) -> PairsSummary:
    """Write the pairs, and return the summary that begins with `counts`."""
    unpaired = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    made = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Pair)}
    if not made:
        raise _no_pairs(unpaired, counts, config, run)

    def as_group(index: int) -> Group:
        prompt, (chosen, rejected, scores) = prompts[index], made[index]
        pair = prompt.with_responses([chosen.text, rejected.text], strength=1)
        sampled_ids = [sample.ids for sample in (chosen, rejected) if sample.ids]
        return replace(pair, meta=prompt.meta | scores, sampled_ids=sampled_ids)

    field = _reasoning_field(config, made.values())
    write_pairs(run.path, Lazy(as_group, list(made)), config.longreward_format, field)
    summary: dict[str, Any] = counts | {"pairs": len(made)} | {reason: unpaired[reason] for reason in get_args(Reason)}
    if not config.winner:
        summary["score_gap"] = mean([scores["chosen_score"] - scores["rejected_score"] for *_, scores in made.values()])
    summary["length_gap"] = mean([length(pair.chosen) - length(pair.rejected) for pair in made.values()])
    return PairsSummary(**summary)


def forecast(config: PairsConfig) -> dict[str, Forecast]:
    if config.uses_saved_scores:
        _read_saved(config)  # Nothing is spent, but a wrong file is refused.
        return {}
    plan = _Plan(config)
    candidates, spent = plan.policy.rehearse(plan.prompts, plan.limited)
    if plan.winner:
        return spent | plan.winner.rehearse(plan.prompts, plan.limited)[1]
    assert config.reward is not None
    # Stand-ins do not show which prompts will give no pair.
    scored = worth_scoring(candidates, config.rules_before_scoring if config.samples else None)
    return spent | (config.reward.forecast(plan.for_reward(candidates, scored)) if scored else {})


def _reasoning_field(config: PairsConfig, pairs: Iterable[Pair]) -> str | None:
    """Where the template of `model` takes the pairs' reasoning, also if a file or a server gave the candidates."""
    responses = (sample.text for pair in pairs for sample in (pair.chosen, pair.rejected))
    if config.model and any(as_text(response) != as_text(response, reasoning=True) for response in responses):
        return ChatTemplate(config.model, config).reasoning_field
    return None


def _without_failures(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.error]


def _no_pairs(unpaired: Counter[str], counts: dict[str, Any], config: PairsConfig, run: RunFolder) -> RunError:
    message = f"No prompt gave a pair: {dict(unpaired)}."
    if unpaired["too_few_finished"]:
        message += " Raise sampling.max_new_tokens, or set allow_cut_off=true, with a new `out`."
    if unpaired["ties"]:
        message += " In a tie, the reward gave all of a prompt's candidates one score."
    if "note" in counts:
        message += f" But {counts['note']}."
    if not config.winner:
        message += f" To try other rules, set samples={run.path / SCORED_FILE} and a new `out`."
    return RunError(message)


def findings(summary: PairsSummary) -> Findings:
    if "score_gap" in summary:
        yield "score gap, best to worst", summary["score_gap"]
    yield "words, chosen less rejected", summary["length_gap"]


def caveats(summary: PairsSummary) -> Iterator[tuple[int, str]]:
    yield summary["ties"] + summary.get("identical", 0), "prompts unpaired for equal scores or responses"
    yield summary.get("unjudged", 0), "responses not judged, since their prompt could give no pair"


INTRODUCTION = "Candidates for each prompt are scored, and the best is paired with the worst."
JOB = Job("pairs", PairsConfig, pairs, findings, forecast=forecast, introduction=INTRODUCTION, caveats=caveats)
