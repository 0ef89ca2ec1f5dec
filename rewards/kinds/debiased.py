"""`reward=debiased`: another reward without its taste in style, or with a taste of the user's choosing."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from ...core.errors import UserError
from ...core.progress import progress
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk, as_chunks
from ...core.store import in_chunks
from ...data.records import Group
from ...data.sources import DataConfig
from ...data.text.language_names import language_key
from ...data.text.style_features import FEATURES, Feature, style_levels
from ...llm.spending import Forecast
from ...stats.pooling import IMAGINED_PAIRS, Pooling, in_blocks
from ...stats.regression import style_slopes
from ..interface import GROUPS_PER_CHUNK, RewardKind, Score, moved_key, reward_at

log = logging.getLogger(__name__)

FEWEST_PAIRS = 30

Base = TypeVar("Base", bound=RewardKind)
"""The kinds that the base may be. registry.py fills them in."""


class DebiasedRewardConfig(RewardKind, Generic[Base]):
    kind: Literal["debiased"] = "debiased"
    base: Base
    """The reward to correct, as base=KIND with that kind's keys under base."""
    data: DataConfig | None = None
    """Prompts with several responses each, on which its taste is measured when it loads. No labels are needed."""
    features: list[Feature] = Field(default=list(FEATURES), min_length=1)
    """What is removed, of length, headings, bold, lists, tables, code_blocks and emoji."""
    by_language: bool = False
    """Give each language of `data` its own correction, partly pooled. Rows in any other get the shared one."""
    prefer: dict[Feature, float] = {}
    """Points to add for each doubling of a feature, as prefer.length=-0.5."""

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not self.data and not self.prefer:
            raise ValueError("needs `data` to measure the bias on, or a taste of your own such as prefer.length=-0.5")
        return self

    @property
    def compares(self) -> bool:
        return self.base.compares

    @property
    def sees_order(self) -> bool:
        return self.base.sees_order

    @property
    def is_paid(self) -> bool:
        return self.base.is_paid

    def check(self, groups: Sequence[Group]) -> None:
        with reward_at("reward.base"):
            self.base.check(groups)

    def load(self) -> "DebiasedReward":
        return DebiasedReward(self)

    def order(self, groups: Sequence[Group]) -> Sequence[int]:
        return self.base.order(groups)

    def stream(self, reward: "DebiasedReward", groups: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Score]]]:
        with reward_at("reward.base"):
            for chunk in as_chunks(self.base.stream(reward.base, groups, run)):
                scored = enumerate(chunk.results, chunk.start)
                yield Chunk(chunk.start, [reward.corrected(groups[index], scores) for index, scores in scored])

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        uses = {"": groups} | ({" (to measure its bias)": self.data.read()} if self.data else {})
        forecasts = {}
        for purpose, rows in uses.items():
            for key, spent in self.base.forecast(rows).items():
                forecasts[moved_key(key, "reward.base") + purpose] = spent
        return forecasts


class DebiasedReward:
    def __init__(self, config: DebiasedRewardConfig[Base]) -> None:
        rows = config.data.read() if config.data else ()
        if single := next((group for group in rows if len(group.responses) < 2), None):
            raise UserError(f"row {single.id} needs at least two responses to compare", key="reward.data")
        with reward_at("reward.base"):
            self.base: Any = config.base.load()
        self._preferred = np.array([config.prefer.get(feature, 0.0) for feature in FEATURES])
        self._pooling = Pooling([[language_key(group.language) for group in rows]] if config.by_language else [])
        self._slopes = self._taste(rows, config.features) if rows else np.zeros((1, len(FEATURES)))

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        with reward_at("reward.base"):
            return list(map(self.corrected, groups, self.base.score(groups)))

    def corrected(self, group: Group, scores: Sequence[Score]) -> list[Score]:
        """Add the points for each response's style to the base's scores. A failure stays as it is."""
        points = self._preferred - self._membership(group) @ self._slopes
        changes = (style_levels(group.responses) * points).sum(axis=1).tolist()
        corrected = []
        for score, change in zip(scores, changes, strict=True):
            if score.value is not None:
                score = replace(score, value=score.value + change, detail=score.detail | {"base_score": score.value})
            corrected.append(score)
        return corrected

    def _membership(self, group: Group) -> np.ndarray:
        return self._pooling.membership([language_key(group.language)])

    def _taste(self, rows: Sequence[Group], features: Sequence[Feature]) -> np.ndarray:
        """[blocks, FEATURES]: the base's points for each doubling of a feature, between responses to one prompt."""
        differences, memberships, margins, failed = [], [], [], 0
        scored = chain.from_iterable(map(self.base.score, in_chunks(rows, GROUPS_PER_CHUNK)))
        with reward_at("reward.base"), progress("measuring the reward's bias", len(rows)) as advance:
            for group, scores in zip(rows, scored, strict=True):
                levels = style_levels(group.responses, features)
                known = [(level, s.value) for level, s in zip(levels, scores, strict=True) if s.value is not None]
                failed += len(scores) - len(known)
                for (a, a_value), (b, b_value) in combinations(known, 2):
                    differences.append(a - b)
                    memberships.append(self._membership(group))
                    margins.append(a_value - b_value)
                advance(1)
        if len(margins) < FEWEST_PAIRS:
            raise UserError(
                f"gives {len(margins)} scored pairs, and a correction needs {FEWEST_PAIRS}", key="reward.data"
            )
        columns = in_blocks(np.array(differences), np.array(memberships))
        imagined = self._pooling.per_column(1, IMAGINED_PAIRS, len(FEATURES))
        slopes = style_slopes(columns, np.array(margins), imagined).reshape(-1, len(FEATURES))
        message = "Removing these points for each doubling, from %d pairs with %d responses unscored: %s"
        log.info(message, len(margins), failed, _in_words(slopes[0]))
        for language, block in self._pooling.blocks_of(0).items():
            log.info("In %s they are: %s", language, _in_words(slopes[0] + slopes[block]))
        return slopes


def _in_words(slopes: np.ndarray) -> str:
    return ", ".join(f"{name} {slope:+.4g}" for name, slope in zip(FEATURES, slopes, strict=True) if slope) or "none"
