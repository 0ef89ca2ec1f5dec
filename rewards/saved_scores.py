"""scored.jsonl: writing responses with their scores, and reading them again, also under other weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from ..core.errors import UserError
from ..core.store import Lazy, stored, subset
from ..data.readers.samples import ScoredRow, read_scored
from ..data.records import Group, Sample
from .interface import Score
from .longreward.reward import NO_STATEMENT, Weights

UNJUDGED = Score(None, "not judged, since its prompt could give no pair", detail={"unjudged": True})


def is_unjudged(score: Score) -> bool:
    return score.value is None and bool(score.detail.get("unjudged"))


def scored_rows(prompt: Group, samples: Sequence[Sample], scores: Sequence[Score]) -> Iterator[dict[str, Any]]:
    """A prompt's lines of scored.jsonl."""
    prompt_hash = prompt.prompt_key()
    for sample, score in zip(samples, scores, strict=True):
        row = {"id": prompt.id, "response": sample.text, "score": score.value, "error": score.error}
        if sample.finished is not None:
            row |= {"finished": sample.finished, "prompt_truncated": sample.truncated}
        row |= {"scored_truncated": score.truncated, "prompt_hash": prompt_hash} | score.detail
        yield row | {"sampled_ids": sample.ids} if sample.ids else row


class SavedScores(NamedTuple):
    """Prompts, with the samples and the scores of each."""

    prompts: Sequence[Group]
    samples: Sequence[list[Sample]]
    scores: Sequence[list[Score]]
    past_limit: int
    """How many of the file's rows belong to prompts that a limit left unread."""


def read_saved_scores(rows: Sequence[Group], path: str, limited: bool, weights: Weights | None) -> SavedScores:
    """Match a file's scores to the rows of `data`. They stay on disk, since a judge's evidence makes them large."""
    places: list[list[int]] = [[] for _ in rows]
    samples: list[Sample] = []
    past_limit, contents = 0, _Contents()

    def matched() -> Iterator[tuple[None, Score]]:
        nonlocal past_limit
        for index, row in read_scored(rows, path, limited):
            contents.add(row)
            if index is None:
                past_limit += 1
                continue
            places[index].append(len(samples))
            samples.append(row.sample)
            yield None, _score_of(row)

    saved = stored(matched())
    contents.check(path, weights)
    if not samples:
        raise UserError(f"{path} has no response to any of the prompts that were read from `data`", key="samples")

    def scores_at(index: int) -> list[Score]:
        scores = [saved[place][1] for place in places[index]]
        return [reweighed(score, weights) for score in scores] if weights else scores

    kept = _without_bare_repeats(rows, places)
    candidates = [[samples[place] for place in places[index]] for index in kept]
    return SavedScores(subset(rows, kept), candidates, Lazy(scores_at, kept), past_limit)


def reweighed(score: Score, weights: Weights) -> Score:
    """The score that LongReward gives under these weights, from the dimensions that were saved with `score`.

    As there, only a dimension that has weight can fail a response, and one without statements has no faithfulness.
    """
    if is_unjudged(score):
        return score
    saved, values = score.detail.get("dimensions", {}), {}
    for name in (name for name, weight in weights if weight):
        if saved.get(name) is not None:
            values[name] = saved[name]
        elif not (name == "faithfulness" and score.detail.get("no_statements")):
            # Only the first dimension that failed has left its cause.
            has_cause = (score.error or "").startswith(f"{name}: ")
            return replace(score, value=None, error=score.error if has_cause else f"{name}: has no saved rating")
    if not values:
        return replace(score, value=None, error=NO_STATEMENT)
    return replace(score, value=fmean(values.values(), [getattr(weights, name) for name in values]), error=None)


def _score_of(row: ScoredRow) -> Score:
    score = Score(None, row.error or "has no saved score") if row.score is None else Score.of(row.score)
    return replace(score, truncated=row.scored_truncated, detail=row.detail)


def _without_bare_repeats(rows: Sequence[Group], places: list[list[int]]) -> list[int]:
    """The rows' indices, less those without samples that repeat a prompt. A policy answers each prompt once."""
    first: dict[str, int] = {}
    return [
        index for index, row in enumerate(rows) if first.setdefault(row.prompt_key(), index) == index or places[index]
    ]


class _Contents:
    """What a file's rows hold between them."""

    def __init__(self) -> None:
        self._has_scores = self._is_debiased = False
        self._dimensions: set[str] = set()

    def add(self, row: ScoredRow) -> None:
        self._has_scores |= row.score is not None
        self._is_debiased |= "base_score" in row.detail
        self._dimensions.update(name for name, value in row.detail.get("dimensions", {}).items() if value is not None)
        if row.detail.get("no_statements"):
            self._dimensions.add("faithfulness")

    def check(self, path: str, weights: Weights | None) -> None:
        """Refuse a file that lacks what pairing needs."""
        if not self._has_scores and not (weights and self._dimensions):
            raise UserError(f"{path} holds no `score`. Set `reward` to have its responses scored", key="samples")
        if not weights:
            return
        if not self._dimensions:
            advice = "Only reward=longreward saves them. Unset `weights` to pair by its scores"
            raise UserError(f"{path} holds no `dimensions` to weigh. {advice}", key="weights")
        if self._is_debiased:
            message = f"the scores in {path} were debiased under the old weights. Set `reward` to score them again"
            raise UserError(message, key="weights")
        if missing := [name for name, weight in weights if weight and name not in self._dimensions]:
            zeros = " ".join(f"weights.{name}=0" for name in missing)
            advice = f"Set {zeros}, or set `reward` to have it judged"
            raise UserError(f"{path} holds no rating of {' or '.join(missing)}. {advice}", key="weights")
