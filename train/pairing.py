"""Which two of a prompt's candidates make its pair, and the files that pairs are written to."""

from collections.abc import Sequence
from itertools import permutations
from math import isclose
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from ..core.config import Config
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..data.records import Group, Sample
from ..data.text.segmentation import words
from ..data.turns import Message, Turn, as_messages, as_text, without_reasoning

# Why a prompt gave no pair, in the order in which they are tested.
Reason = Literal["too_few_finished", "too_few_scores", "identical", "ties", "no_length_match", "small_gap"]


class PairingRules(Config):
    min_scored: int = Field(default=2, ge=2)
    """A prompt needs this many candidates that have a score and may be paired. LongReward asks for 5."""
    min_gap: float = Field(default=0, ge=0)
    """The chosen response must score at least this much above the rejected one. Ties never make a pair."""
    allow_cut_off: bool = False
    """Also pair candidates that were cut off at sampling.max_new_tokens."""
    max_length_ratio: float | None = Field(default=None, ge=1)
    """Take the largest gap among pairs whose longer response has at most this many times the shorter one's words."""

    def may_pair(self, sample: Sample) -> bool:
        return sample.error is None and (self.allow_cut_off or sample.finished is not False)


class Choice(NamedTuple):
    """The places of a pair's two responses among the candidates."""

    chosen: int
    rejected: int


def choose(samples: Sequence[Sample], scores: Sequence[float | None], rules: PairingRules) -> Choice | Reason:
    """The pair with the largest gap that the rules allow, or the reason why there is none."""
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    usable = {index: score for index, score in scored.items() if rules.may_pair(samples[index])}
    if len(usable) < rules.min_scored:
        return "too_few_scores" if len(scored) < rules.min_scored else "too_few_finished"
    texts = {index: as_text(samples[index].text, reasoning=True).strip() for index in usable}
    if not (pairs := [Choice(a, b) for a, b in permutations(usable, 2) if texts[a] != texts[b]]):
        return "identical"
    # Equal means of other terms can differ in their last bit.
    gaps = {(a, b): usable[a] - usable[b] for a, b in pairs if not isclose(usable[a], usable[b], rel_tol=1e-12)}
    if not (pairs := [pair for pair in pairs if gaps.get(pair, 0) > 0]):
        return "ties"
    if ratio := rules.max_length_ratio:
        length = {index: len(words(as_text(samples[index].text))) for index in usable}
        pairs = [Choice(a, b) for a, b in pairs if max(length[a], length[b]) <= ratio * min(length[a], length[b])]
        if not pairs:
            return "no_length_match"
    best = max(pairs, key=gaps.__getitem__)
    return best if gaps[best] >= rules.min_gap or isclose(gaps[best], rules.min_gap) else "small_gap"


def write_pairs(folder: Path, pairs: Sequence[Group], longreward_format: bool, reasoning_field: str | None) -> None:
    """`reasoning_field` is where the policy's chat template takes reasoning, if not in the content."""
    write_jsonl(folder / "pairs.jsonl", (pair.to_row() for pair in pairs))
    write_jsonl(folder / "pairs.trl.jsonl", (_for_trl(pair, reasoning_field) for pair in pairs))
    if longreward_format:
        write_jsonl(folder / "pairs.longreward.jsonl", map(_for_longreward, pairs))


def check_longreward_format(prompts: Sequence[Group]) -> None:
    for group in prompts:
        if len(group.prompt) > 1 or group.tools or not group.document_and_query():
            raise UserError(
                f"holds a `context` and a `query` alone, and row {group.id} is not that", key="longreward_format"
            )


def _for_trl(pair: Group, reasoning_field: str | None) -> dict[str, Any]:
    """A row with both responses as messages. TRL cannot join a prompt in messages to a response in text."""
    chosen, rejected = (_with_field(as_messages(response), reasoning_field) for response in pair.responses)
    return {"prompt": pair.prompt, "chosen": chosen, "rejected": rejected} | (
        {"tools": pair.tools} if pair.tools else {}
    )


def _with_field(messages: list[Message], field: str | None) -> list[Message]:
    """The messages with their reasoning in this field. gpt-oss's template would take a think block for the answer."""
    moved = []
    for message in messages:
        if field and message["role"] == "assistant" and (reasoning := Turn.of(message).reasoning):
            message = as_messages(without_reasoning([message]))[0] | {field: reasoning}
        moved.append(message)
    return moved


def _for_longreward(pair: Group) -> dict[str, Any]:
    context, query = pair.document_and_query() or ("", "")
    chosen, rejected = (as_text(response, reasoning=True) for response in pair.responses)
    return {"idx": pair.id, "context": context, "query": query, "win_response": chosen, "lose_response": rejected}
