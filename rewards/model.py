"""`reward=model`: a trained scalar reward model."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from ..data.config import OPERATIONAL
from ..data.records import Group
from ..models.batching import DEFAULT_TOKENS, infer
from ..models.chat import Chat
from ..models.loading import load_scorer
from ..models.locations import ModelName
from ..models.passes import sequence_scores
from .interface import RewardKind, Score


class ModelRewardConfig(RewardKind):
    kind: Literal["model"] = "model"
    path: ModelName
    """An `rm` run's folder, or the folder or hub id of a one-label sequence classifier."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the one that it was trained with."""
    micro_batch_tokens: Annotated[int, OPERATIONAL] = Field(default=DEFAULT_TOKENS, ge=1)
    """Tokens in one forward pass."""

    def load(self) -> "ModelReward":
        return ModelReward(self)


class ModelReward:
    def __init__(self, config: ModelRewardConfig) -> None:
        self._chat = Chat(config.path, max_length=config.max_length, scorer=True)
        self._model = load_scorer(self._chat)
        self._budget = config.micro_batch_tokens

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        tokens = [self._chat.for_scorer(group) for group in groups]
        results = infer(self._model, tokens, sequence_scores, self._budget)
        return [
            [Score.of(float(value), group.truncated) for value in values]
            for group, values in zip(tokens, results, strict=True)
        ]
