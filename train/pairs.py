"""The `pairs` job: sample candidates, score them, and pair the best with the worst."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ..data.config import Fingerprint, JobConfig
from ..data.errors import RunError
from ..data.files import file_fingerprint, write_jsonl
from ..data.records import Group, distinct_prompts
from ..data.run_folder import RunFolder
from ..data.sources import DataConfig, with_samples
from ..data.store import Lazy, subset
from ..models.chat import Chat, ChatConfig
from ..models.generation import LocalPolicy, ServedPolicy, ServedSamplingConfig
from ..models.locations import OptionalModelName
from ..rewards.interface import Score, Scorer
from ..rewards.kinds import RewardConfig
from ..stats.intervals import mean

log = logging.getLogger(__name__)

PROMPTS_PER_CHUNK = 16


class CandidateSampling(ServedSamplingConfig):
    n: int = Field(default=10, ge=2)
    """Candidates for each prompt."""


class PairsConfig(ChatConfig, JobConfig):
    data: DataConfig
    """The prompts."""
    reward: RewardConfig
    model: OptionalModelName = None
    """The policy that writes the candidates, unless `samples` or sampling.url gives them."""
    samples: Annotated[str | None, Fingerprint(file_fingerprint)] = None
    """A file of candidates: LongReward's sampled_responses.jsonl, or rows of `id` and `response`."""
    sampling: CandidateSampling = CandidateSampling()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the model's window."""

    @model_validator(mode="after")
    def _has_candidates(self) -> Self:
        if not (self.model or self.samples or self.sampling.url):
            raise ValueError("model: is required, unless `samples` or `sampling.url` is set")
        if self.sampling.url and not self.samples and (self.chat_template or self.stop_tokens or self.max_length):
            raise ValueError("sampling.url: chat_template, stop_tokens and max_length must be set at the server")
        return self


def pairs(config: PairsConfig, run: RunFolder) -> dict[str, Any]:
    rows = config.data.read()
    config.reward.check(rows)
    scorer, summary = Scorer(config.reward, run), {"rows": len(rows)}
    if config.samples:
        limited = any(source.limit for source in config.data.sources)
        groups, summary["samples_past_limit"] = with_samples(rows, config.samples, limited)
        notes = [[{} for _ in group.responses] for group in groups]
    else:
        groups, notes = _sample(config, distinct_prompts(rows), run)
    answered = [index for index, group in enumerate(groups) if group.responses]
    scores = dict(zip(answered, scorer.score_all(subset(groups, answered)), strict=True))
    scored = [
        (index, {"id": group.id, "response": response, "score": score.value, "error": score.error}
         | note | {"scored_truncated": score.truncated} | score.detail)
        for index, group in zip(answered, subset(groups, answered), strict=True)
        for response, score, note in zip(group.responses, scores[index], notes[index], strict=True)
    ]  # fmt: skip
    write_jsonl(run.path / "scored.jsonl", (row for _, row in scored))

    outcomes = Lazy[Any](lambda index: best_and_worst(groups[index], scores.get(index, [])), range(len(groups)))
    made = subset(outcomes, (index for index, outcome in enumerate(outcomes) if isinstance(outcome, Group)))
    skipped = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    if not made:
        raise RunError(f"No prompt gave a pair: {dict(skipped)}. The scores are in {run.path / 'scored.jsonl'}.")
    write_jsonl(run.path / "pairs.jsonl", (pair.to_row() for pair in made))
    summary |= {"prompts": len(groups), "pairs": len(made)}
    summary |= {reason: skipped[reason] for reason in ("too_few_scores", "ties")}
    gaps = [pair.meta["chosen_score"] - pair.meta["rejected_score"] for pair in made]
    return summary | {"score_gap": mean(gaps)} | _describe(scored)


def best_and_worst(group: Group, scores: Sequence[Score]) -> Group | str:
    """The pair, or the reason why there is none."""
    scored = [(s.value, response) for s, response in zip(scores, group.responses, strict=True) if s.value is not None]
    if len(scored) < 2:
        return "too_few_scores"
    (high, chosen), (low, rejected) = max(scored, key=lambda item: item[0]), min(scored, key=lambda item: item[0])
    if high == low or chosen == rejected:
        return "ties"
    meta = group.meta | {"chosen_score": high, "rejected_score": low}
    return replace(group, responses=(chosen, rejected), strength=1, meta=meta)


def _sample(config: PairsConfig, prompts: Sequence[Group], run: RunFolder) -> tuple[Sequence[Group], list[list[dict]]]:
    """The prompts with their candidates, and what scored.jsonl says of how each was sampled."""
    if config.sampling.url:
        policy = ServedPolicy(config.sampling, config.chat_template_kwargs, config.seed)
    else:
        policy = LocalPolicy(Chat(str(config.model), config, config.max_length), config.sampling, config.seed)
    samples = run.resumable(
        "sampling", prompts, lambda part: [list(map(asdict, own)) for own in policy.sample(part)], PROMPTS_PER_CHUNK
    )
    groups = Lazy(
        lambda index: replace(prompts[index], responses=[sample["text"] for sample in samples[index]], strength=None),
        range(len(prompts)),
    )
    return groups, [[{"finished": s["finished"], "prompt_truncated": s["truncated"]} for s in own] for own in samples]


def _describe(scored: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
    def average(values: list[tuple[int, float | None]]) -> Any:
        known = [(prompt, value) for prompt, value in values if value is not None]
        return mean([value for _, value in known], [prompt for prompt, _ in known])

    summary = {
        "responses": len(scored),
        "failures": sum(row["score"] is None for _, row in scored),
        "cut_off": sum(row.get("finished") is False for _, row in scored),
        "truncated": len({prompt for prompt, row in scored if row.get("prompt_truncated")}),
        "scored_truncated": sum(row["scored_truncated"] for _, row in scored),
        "score": average([(prompt, row["score"]) for prompt, row in scored]),
    }
    if summary["cut_off"]:
        log.warning("%d of %d candidates were cut off at sampling.max_new_tokens.", summary["cut_off"], len(scored))
    if names := scored[0][1].get("dimensions"):
        summary["dimensions"] = {name: average([(p, row["dimensions"][name]) for p, row in scored]) for name in names}
    return summary
