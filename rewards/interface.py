"""What every reward is: it takes groups of text, and gives each response a number or an explicit failure."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from ..core.config import Config
from ..core.context import current_context
from ..core.errors import JobError, RunError, UserError
from ..core.files import digest
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk, Chunks, as_chunks, in_item_order
from ..core.store import Lazy, in_chunks, subset
from ..data.records import Group
from ..llm.failures import by_cause, is_servers_fault, may_pass
from ..llm.spending import Forecast, tokens_of
from ..llm.verdicts import with_advice
from ..models.loading.sharding import weights_on_demand
from ..stats.intervals import Estimate, rate

log = logging.getLogger(__name__)

GROUPS_PER_CHUNK = 64
LARGEST_SCORE = 1e100  # An interval squares sums of scores, which must stay finite.
# `serve` calls a reward from two threads. They may tokenise side by side, but passes switch adapters and need memory.
MODEL_PASS_LOCK = threading.Lock()


class NothingScored(RunError):
    """The reward failed on every response."""


class NothingAnswered(NothingScored):
    """The same, where a server is at fault for some of them."""


@dataclass(frozen=True)
class Score:
    """What a reward gives one response."""

    value: float | None
    """None is a failure, and `error` says why."""
    error: str | None = None
    truncated: bool = False
    """Whether the reward saw less than the whole text."""
    detail: dict[str, Any] = field(default_factory=dict)
    """What the score rests on, such as a judge's analysis. It is saved as JSON."""

    @classmethod
    def of(cls, value: float, truncated: bool = False) -> "Score":
        """The score of a computed value, or a failure if that is not finite, or too large to compute with."""
        if abs(value) <= LARGEST_SCORE:
            return cls(value, truncated=truncated)
        return cls(None, f"the reward is {f'beyond ±{LARGEST_SCORE:g}' if isfinite(value) else value}", truncated)

    def parts(self) -> dict[str, float | None]:
        """The score from each part of a `mix`, before it is normalised and weighted. Other rewards have none."""
        return {name: part["score"] for name, part in self.detail.get("parts", {}).items()}


def scores_row(group: Group, scores: Sequence[Score]) -> dict[str, Any]:
    """A line of scores.jsonl, and a reply of `serve`."""
    return {
        "id": group.id,
        "scores": [score.value for score in scores],
        "errors": [score.error for score in scores],
        "truncated": any(score.truncated for score in scores),
        "details": [score.detail for score in scores],
    }


def join_by_prompt(singles: Sequence[Group]) -> tuple[list[Group], Callable[[Sequence[list[Score]]], list[Score]]]:
    """Join groups of one response each where the prompt and `meta` are the same.

    Returns the joined groups, and a function that puts their scores back in the order of `singles`.
    """
    members: dict[str, list[int]] = {}
    for index, single in enumerate(singles):
        members.setdefault(digest([single.prompt_key(), single.meta]), []).append(index)
    joined = [
        replace(singles[indices[0]], responses=[singles[index].responses[0] for index in indices])
        for indices in members.values()
    ]

    def in_input_order(results: Sequence[list[Score]]) -> list[Score]:
        by_index: dict[int, Score] = {}
        for indices, scores in zip(members.values(), results, strict=True):
            by_index.update(zip(indices, scores, strict=True))
        return [by_index[index] for index in range(len(singles))]

    return joined, in_input_order


def order_disagreement(results: Iterable[list[Score]], clusters: Sequence[int]) -> dict[str, Estimate]:
    """How often the winner changed with the order, as a summary's entry. Empty unless the reward asked in both."""
    row_shares, row_clusters = [], []
    for scores, cluster in zip(results, clusters, strict=True):
        if shares := [score.detail["order_disagreement"] for score in scores if "order_disagreement" in score.detail]:
            row_shares.append(fmean(shares))
            row_clusters.append(cluster)
    return {"order_disagreement": rate(row_shares, row_clusters)} if row_shares else {}


class Reward(Protocol):
    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        """A score for each response of each group, in input order."""
        ...


class Evaluation(Protocol):
    """A benchmark, as a trainer sees it."""

    @property
    def groups(self) -> Sequence[Group]: ...

    def summary(self, scores: Sequence[list[Score]]) -> dict[str, Any]: ...


Evaluations = Mapping[str, Evaluation]


def moved_key(key: str, place: str) -> str:
    """The real name of a key such as `reward.path`, for a reward that is at `place`, such as `reward.base`."""
    return place + key.removeprefix("reward")


@contextmanager
def reward_at(place: str) -> Generator[None]:
    """Name the errors in this block by the key that the reward is at, such as `reward.parts.rm`.

    A reward names its keys as if it were at `reward`. A user's mistake that names none of them is put on the reward.
    The same holds for the checks that the block leaves for later.
    """
    waiting = current_context().before_sampling
    earlier = len(waiting or ())
    try:
        yield
        if waiting:
            waiting[earlier:] = map(reward_at(place), waiting[earlier:])
    except JobError as error:
        if error.key and error.key.partition(".")[0] == "reward":
            moved = copy(error)  # All requests that were waiting for a server may raise the same object.
            moved.key = moved_key(error.key, place)
            raise moved from error
        if isinstance(error, UserError):
            raise UserError(str(error), key=place) from error
        raise


class RewardKind(Config):
    """The base of each kind's config. A kind needs a literal `kind` and `load`; the other methods have defaults."""

    @property
    def compares(self) -> bool:
        """Whether a response's score depends on the others of its group."""
        return False

    @property
    def sees_order(self) -> bool:
        """Whether a score may depend on the response's place in its group."""
        return False

    @property
    def is_served(self) -> bool:
        """Whether a server does its work, so that it can be asked from a thread while this process does other work."""
        return False

    @property
    def is_paid(self) -> bool:
        """Whether an LLM judge or a server gives its scores, so that one which nobody needs is worth avoiding."""
        return self.is_served

    def check(self, groups: Sequence[Group]) -> None:
        """Refuse what can be seen to be wrong, in the settings or the prompts, before any weights load."""

    def load(self) -> Reward:
        raise NotImplementedError

    def order(self, groups: Sequence[Group]) -> Sequence[int]:
        """The order in which the groups are best scored."""
        return range(len(groups))

    def stream(self, reward: Any, groups: Sequence[Group], run: RunFolder) -> Chunks[list[Score]]:
        """Yield the scores of the reward that `load` returned, in chunks. Progress is saved after each chunk."""
        return map(reward.score, in_chunks(groups, GROUPS_PER_CHUNK))

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        """What scoring would spend, by the key of each LLM that it calls."""
        return {}


class Scorer:
    """A reward at work in a run: loaded when first needed, with progress shown and saved, and failures reported."""

    def __init__(self, kind: RewardKind, run: RunFolder) -> None:
        self.kind, self._run = kind, run
        self._turn = threading.Lock()  # Or what a judge spends would be recorded by both of two threads.

    @cached_property
    def reward(self) -> Reward:
        with reward_at("reward"), weights_on_demand():  # One that is fitted as it loads already runs its model.
            return self.kind.load()

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        """Score a training step's groups, without saving the scores. What a judge spends is recorded."""
        return list(self.each(groups))

    def each(self, groups: Sequence[Group]) -> Generator[list[Score]]:
        """As `score`, one group's scores at a time."""
        reward = self.reward  # Loaded even for no groups, which is how a trainer loads it early.
        with self._turn:
            yield from in_item_order(self.kind.stream(reward, groups, self._run) if groups else ())

    def score_all(self, groups: Sequence[Group], label: str = "scoring") -> Sequence[list[Score]]:
        """Score all groups, with progress saved, and stop the run if every response fails.

        The result is in input order. It is read from disk, since a judge's evidence makes scores large.
        """
        order = self.kind.order(groups)
        if list(order) != sorted(order):
            label += " by document"
        saved = self._run.resumable(label, subset(groups, order), self._work, tokens_of, _may_pass)
        results = Lazy(lambda scores: [Score(**score) for score in scores], subset(saved, np.argsort(order)))
        self._report_problems(saved, label)
        return results

    def _report_problems(self, saved: Iterable[list[dict[str, Any]]], label: str) -> None:
        responses, truncated = 0, 0
        errors: list[str | None] = []
        for scores in saved:
            responses += len(scores)
            truncated += sum(score["truncated"] for score in scores)
            errors += [score["error"] for score in scores if score["value"] is None]
        if errors:
            message = f"The reward failed on {len(errors)} of {responses} responses: {by_cause(errors)}"
            if len(errors) == responses:
                self._run.forget(label)
                raise (NothingAnswered if any(map(is_servers_fault, errors)) else NothingScored)(with_advice(message))
            log.warning(message)
            if passing := sum(map(may_pass, errors)):
                log.warning("%d of those are a server's faults. Outside a loop, a rerun retries them.", passing)
        if truncated:
            log.warning(
                "%d of %d responses were scored on shortened text or cut-off judge notes.", truncated, responses
            )

    def _work(self, groups: Sequence[Group]) -> Iterator[Chunk[Any]]:
        for chunk in as_chunks(self.kind.stream(self.reward, groups, self._run)):
            yield Chunk(chunk.start, [list(map(vars, scores)) for scores in chunk.results])


def _may_pass(scores: list[dict[str, Any]]) -> bool:
    return any(may_pass(score["error"]) for score in scores)
