"""The `monitor` key, and its prompts and rewards, which are read and checked before the policy's weights load."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ...core.errors import UserError
from ...core.run_folder import RunFolder
from ...core.store import subset
from ...data.cleaning import hygiene
from ...data.records import Group, clusters, distinct_prompts
from ...data.sources import DataConfig
from ...models.chat.template import ChatTemplate
from ...models.sampling.generation import SamplingConfig
from ...rewards.interface import RewardKind, Scorer, reward_at
from ...rewards.registry import RewardConfig
from ..engine.tokenised import Tokenised, tokenise
from ..rollouts.config import RolloutEngine
from ..rollouts.needs import Use
from .drift import DriftLimits

log = logging.getLogger(__name__)

FEWEST_PROMPTS = 20  # With fewer, hardly any change is beyond chance.


class MonitorSampling(RolloutEngine):
    n: int = Field(default=1, ge=1)
    """Answers to each prompt."""
    temperature: float | None = Field(default=None, ge=0)
    """By default that of training, and 1 in `dpo`."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """By default that of training, and 1,024 in `dpo`."""


class MonitorConfig(DriftLimits):
    data: DataConfig | None = None
    """Held-out prompts, which turn the monitor on."""
    every: int = Field(default=50, ge=1)
    """Steps between measurements. There is also one before the first step and one after the last."""
    second_reward: RewardConfig | None = None
    """A reward that is not trained on, given as `reward` is."""
    training_reward: RewardConfig | None = None
    """For `dpo` and `kto`: the reward behind the labels; by default its implicit reward, β · log π/π_ref."""
    sampling: MonitorSampling = MonitorSampling()
    stop: bool = False
    """End training at the first warning."""
    best: Literal["reward", "second_reward", "same_language"] | None = None
    """Keep the checkpoint at which this is highest, and make it the run's model/."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        is_set = any(getattr(self, name) != field.default for name, field in MonitorConfig.model_fields.items())
        if is_set and not self.data:
            raise ValueError("needs `data`, the held-out prompts")
        if self.best == "second_reward" and not self.second_reward:
            raise ValueError("best=second_reward needs `second_reward`")
        return self

    def check_best_without_reward(self) -> None:
        """For a job that trains on no reward, such as `dpo`."""
        if self.best == "reward" and not self.training_reward:
            message = (
                "`reward` needs monitor.training_reward. Without it, it is β times the KL, so the furthest drift wins"
            )
            raise UserError(message, key="monitor.best")

    def rewards(self) -> dict[str, RewardKind]:
        """Those that are set, by their keys."""
        rewards = {"monitor.training_reward": self.training_reward, "monitor.second_reward": self.second_reward}
        return {key: reward for key, reward in rewards.items() if reward}


class KeyedScorer(NamedTuple):
    key: str
    scorer: Scorer


@dataclass(frozen=True)
class MonitorPrompts:
    config: MonitorConfig
    groups: Sequence[Group]
    prompts: Sequence[Tokenised]
    clusters: list[int]
    """Prompts on one document have the same number, and count as one."""
    trained_on: int
    """How many of the prompts in `data` are also trained on."""
    notes: list[str]
    sampling: SamplingConfig
    scorers: dict[str, KeyedScorer]
    """By the name of their measure: `reward` and `second_reward`."""
    beta: float
    """Where there is no scorer for `reward`, it is DPO's implicit one: this times log π/π_ref."""

    @classmethod
    def of(
        cls,
        config: MonitorConfig,
        chat: ChatTemplate,
        run: RunFolder,
        trained_on: Sequence[Group],
        sampling: SamplingConfig,
        reward: Scorer | float,
    ) -> "MonitorPrompts | None":
        """None if the monitor is off. `reward` is the training reward, or DPO's β for its implicit one."""
        if not config.data:
            return None
        config.data.refuse_repeats("monitor.data")
        distinct = distinct_prompts(config.data.read())
        leaked = hygiene.leaks(distinct, trained_on)
        kept = [index for index in range(len(distinct)) if index not in leaked]
        groups = subset(distinct, kept or range(len(distinct)))
        documents = clusters(groups, Group.document_key)
        notes = _notes(len(leaked), len(kept), len(set(documents)))
        for note in notes:
            log.warning(note)

        changes = config.sampling.model_dump(include=set(SamplingConfig.model_fields), exclude_none=True)
        sampling = sampling.model_copy(update=changes)
        if sampling.max_new_tokens >= chat.max_length:
            message = f"{sampling.max_new_tokens} leaves no room in `max_length`"
            raise UserError(message, key="monitor.sampling.max_new_tokens")
        prompts = tokenise("monitor.data", groups, chat.for_prompts(sampling.max_new_tokens))

        scorers = {"reward": KeyedScorer("reward", reward)} if isinstance(reward, Scorer) else {}
        if config.training_reward:
            scorers["reward"] = KeyedScorer("monitor.training_reward", Scorer(config.training_reward, run))
        if config.second_reward:
            scorers["second_reward"] = KeyedScorer("monitor.second_reward", Scorer(config.second_reward, run))
        for key, scorer in scorers.values():
            with reward_at(key):
                scorer.kind.check(groups)
                scorer.score([])  # Loads it.
        beta = 0 if isinstance(reward, Scorer) else reward
        return cls(config, groups, prompts, documents, len(leaked), notes, sampling, scorers, beta)

    def use(self) -> Use:
        return Use((prompt.tokens.prompt for prompt in self.prompts), len(self.prompts), self.sampling)


def _notes(leaked: int, kept: int, independent: int) -> list[str]:
    notes = []
    if leaked:
        fate = "and were left out of the monitor" if kept else "so its figures are not held out"
        notes.append(f"{leaked} prompts of monitor.data are trained on, {fate}.")
    if independent < FEWEST_PROMPTS:
        notes.append(f"The monitor has {independent} independent prompts, too few to tell most changes from chance.")
    return notes
