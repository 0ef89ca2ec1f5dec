"""`reward=mix`: a weighted sum of other rewards."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from statistics import fmean, pstdev
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import Field, model_validator

from ...core.errors import MissingKeyError, UserError
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk, as_chunks
from ...core.store import in_chunks
from ...data.records import Group
from ...data.sources import DataConfig
from ...llm.spending import Forecast
from ...stats.rounding import is_constant
from ..interface import GROUPS_PER_CHUNK, Reward, RewardKind, Score, moved_key, reward_at

Part = TypeVar("Part", bound=RewardKind)
"""The kinds that a part may be. registry.py fills them in."""


class MixRewardConfig(RewardKind, Generic[Part]):
    kind: Literal["mix"] = "mix"
    parts: dict[str, Part] = Field(min_length=1)
    """The rewards, as parts.NAME=KIND with that kind's keys under parts.NAME."""
    weights: dict[str, float] = {}
    """As weights.NAME=0.5. A part that has none weighs 1, and a negative one is a penalty."""
    normalise: Literal["none", "group", "data"] = "none"
    """Bring each part to mean 0 and deviation 1: among a prompt's responses (`group`), or over those of `data`."""
    data: DataConfig | None = None
    """For normalise=data: rows with typical responses, which are scored when the reward loads."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if unknown := sorted(self.weights.keys() - self.parts.keys()):
            raise ValueError(f"weights.{unknown[0]} names none of the parts {', '.join(self.parts)}")
        if not any(self.weights.get(name, 1) for name in self.parts):
            raise ValueError("every weight is 0")
        if (self.normalise == "data") != bool(self.data):
            raise MissingKeyError("`data` is required with normalise=data, and has no effect without")
        return self

    @property
    def used(self) -> dict[str, Part]:
        """The parts whose weight is not 0."""
        return {name: part for name, part in self.parts.items() if self.weights.get(name, 1)}

    @property
    def compares(self) -> bool:
        return self.normalise == "group" or any(part.compares for part in self.used.values())

    @property
    def sees_order(self) -> bool:
        return any(part.sees_order for part in self.used.values())

    @property
    def is_paid(self) -> bool:
        return any(part.is_paid for part in self.used.values())

    @property
    def is_served(self) -> bool:
        return all(part.is_served for part in self.used.values())

    def check(self, groups: Sequence[Group]) -> None:
        for name, part in self.used.items():
            with reward_at(f"reward.parts.{name}"):
                part.check(groups)

    def load(self) -> "MixReward":
        return MixReward(self)

    def order(self, groups: Sequence[Group]) -> Sequence[int]:
        orders = (part.order(groups) for part in self.used.values())
        return next((order for order in orders if not isinstance(order, range)), range(len(groups)))

    def stream(self, reward: "MixReward", groups: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Score]]]:
        def part_scores(name: str) -> Generator[tuple[int, list[Score]]]:
            with reward_at(f"reward.parts.{name}"):
                for chunk in as_chunks(self.parts[name].stream(reward.parts[name], groups, run)):
                    yield from enumerate(chunk.results, chunk.start)

        unfinished: dict[int, dict[str, list[Score]]] = {}  # Each part scores the groups in an order of its own.
        with ExitStack() as stack:  # When one part stops the run, the others must stop asking.
            streams = [stack.enter_context(closing(part_scores(name))) for name in reward.parts]
            for next_of_each in zip(*streams, strict=True):
                for name, (index, scores) in zip(reward.parts, next_of_each, strict=True):
                    unfinished.setdefault(index, {})[name] = scores
                    if len(unfinished[index]) == len(reward.parts):
                        by_part = unfinished.pop(index)
                        yield Chunk(index, [reward.combined([by_part[part] for part in reward.parts])])

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        uses = {"": groups} | ({" (to normalise)": self.data.read()} if self.data else {})
        forecasts = {}
        for purpose, rows in uses.items():
            for name, part in self.used.items():
                for key, spent in part.forecast(rows).items():
                    forecasts[moved_key(key, f"reward.parts.{name}") + purpose] = spent
        return forecasts


class Scale(NamedTuple):
    """What a part's scores are standardised by."""

    mean: float
    deviation: float


class MixReward:
    def __init__(self, config: MixRewardConfig[Part]) -> None:
        self._config = config
        self.parts: dict[str, Any] = {}
        self._scales: dict[str, Scale] = {}
        typical = config.data.read() if config.data else ()
        if bare := next((group for group in typical if not group.responses), None):
            raise UserError(f"row {bare.id} has no response to score", key="reward.data")
        for name, part in config.used.items():
            with reward_at(f"reward.parts.{name}"):
                self.parts[name] = part.load()
                values = _values(self.parts[name], typical)
            if config.data and is_constant(values):
                raise UserError(f"`{name}` does not give these responses two different scores", key="reward.data")
            self._scales[name] = Scale(fmean(values), pstdev(values)) if values else Scale(0, 1)

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        by_part = []
        for name, part in self.parts.items():
            with reward_at(f"reward.parts.{name}"):
                by_part.append(part.score(groups))
        return list(map(self.combined, zip(*by_part, strict=True)))

    def combined(self, by_part: Sequence[list[Score]]) -> list[Score]:
        """Combine the parts' scores of one group into one score for each response."""
        responses = [dict(zip(self.parts, scores, strict=True)) for scores in zip(*by_part, strict=True)]
        if self._config.normalise == "group" and len(responses) == 1:
            return [Score(None, "normalise=group needs several responses to a prompt")]
        scales = _group_scales(responses) if self._config.normalise == "group" else self._scales
        return [self._weighted_sum(scores, scales) for scores in responses]

    def _weighted_sum(self, scores: dict[str, Score], scales: dict[str, Scale]) -> Score:
        """Sum one response's parts. If any has failed, so has the sum: the rest would be on another scale."""
        detail = {"parts": {name: {"score": score.value} | score.detail for name, score in scores.items()}}
        values: dict[str, float] = {}
        for name, score in scores.items():
            if score.value is None:
                return Score(None, f"{name}: {score.error}", detail=detail)
            values[name] = score.value
        weights = self._config.weights
        total = sum(weights.get(name, 1) * (values[name] - mean) / sd for name, (mean, sd) in scales.items())
        return Score(round(total, 12), None, any(score.truncated for score in scores.values()), detail)


def _values(reward: Reward, groups: Sequence[Group]) -> list[float]:
    """Score all responses, and leave the failures out."""
    values = []
    for chunk in in_chunks(groups, GROUPS_PER_CHUNK):
        for scores in reward.score(chunk):
            values += [score.value for score in scores if score.value is not None]
    return values


def _group_scales(responses: Sequence[dict[str, Score]]) -> dict[str, Scale]:
    """Each part's scale among those responses of one group that no part has failed on."""
    by_part: dict[str, list[float]] = {}
    for scores in responses:
        values = {name: score.value for name, score in scores.items() if score.value is not None}
        if len(values) == len(scores):
            for name, value in values.items():
                by_part.setdefault(name, []).append(value)
    return {
        name: Scale(fmean(values), 1 if is_constant(values) else pstdev(values)) for name, values in by_part.items()
    }
