"""The `grpo` job: GRPO and its variants, whose baseline is the mean reward of a prompt's responses."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from ..core.errors import InvalidKeyError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.passes import TokenGroup, token_logprobs
from ..models.sampling.rollouts import logprobs_at
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .engine.config import FIELDS
from .engine.trainer import Engine, Terms, sum_by_example
from .rl import rollout_log
from .rl.config import OnPolicyConfig
from .rl.on_policy import OnPolicy, Rewarded, Task, dry_run, mini_batches, share_without_signal
from .rollouts.config import TRL_FIELDS, TrainingSampling
from .rollouts.importance import weighted
from .summary import TrainingSummary


class Variant(NamedTuple):
    """What sets a paper's loss apart."""

    clip_range: tuple[float, float]
    """ε below 1 and above it."""
    divisor: Literal["response", "batch", "limit"]
    """A token's loss is divided by the length of its response, by the mean length, or by the longest allowed."""
    scales_advantages: bool = True
    sequence_ratio: bool = False


VARIANTS = {
    "grpo": Variant((0.2, 0.2), "response"),
    "dapo": Variant((0.2, 0.28), "batch"),
    "dr_grpo": Variant((0.2, 0.2), "limit", scales_advantages=False),
    "gspo": Variant((3e-4, 4e-4), "response", sequence_ratio=True),
}


class GrpoSampling(TrainingSampling):
    method: ClassVar[str] = "GRPO"

    n: int = Field(default=8, ge=2)
    """Responses for each prompt, which are compared with one another."""


class GrpoConfig(OnPolicyConfig):
    trainer_fields: ClassVar[dict[str, Any]] = FIELDS | TRL_FIELDS

    sampling: GrpoSampling = GrpoSampling()  # pyright: ignore[reportIncompatibleVariableOverride]
    kl_coef: float = Field(default=0, ge=0)
    """β, the weight of each token's KL in the loss; with `kl_target`, its first value. At 0 there is no reference."""
    loss: Literal["grpo", "dapo", "dr_grpo", "gspo"] = "grpo"
    """`dapo` weighs all tokens alike, `dr_grpo` also leaves advantages unscaled, and `gspo` clips whole responses."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each step's rollouts."""
    mini_batches: int = Field(default=1, ge=1)
    """Updates in each pass. The prompts are dealt to them anew each time, each with all its rollouts."""
    clip_range: float | None = Field(default=None, gt=0)
    """ε, by which the ratio may fall below 1; by default 0.2, and 0.0003 for `gspo`."""
    clip_range_high: float | None = Field(default=None, gt=0)
    """ε above 1; by default `clip_range` if that is set, or else 0.2, 0.28 for `dapo` and 0.0004 for `gspo`."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mini_batches > self.batch_size:
            raise InvalidKeyError("is more than the prompts of `batch_size`", key="mini_batches")
        if self.reference and not self.needs_reference and not self.measures_against_reference:
            raise InvalidKeyError("has no effect at kl_coef=0", key="reference")
        return self


@dataclass(frozen=True)
class Experience:
    """One prompt's rollouts. The tensors are [tokens], over all of them in order, or empty if they are not needed."""

    id: int | str
    tokens: TokenGroup
    advantages: Tensor
    log_pi_old: Tensor
    log_ref: Tensor
    weights: Tensor

    @classmethod
    def of(cls, group: Rewarded, variant: Variant) -> "Experience":
        rewards = torch.tensor(group.rewards, dtype=torch.float64)
        advantages = losses.group_relative(rewards, variant.scales_advantages).float()
        per_token = advantages.repeat_interleave(torch.tensor(group.tokens.lengths()[1:]))
        log_pi = torch.cat([rollout.log_pi for rollout in group.rollouts])
        log_ref = torch.cat([rollout.log_ref for rollout in group.rollouts])
        return cls(group.prompt.id, group.tokens, per_token, log_pi, log_ref, group.weights)


class Grpo(OnPolicy):
    """The clipped policy loss on group-relative advantages, plus `kl_coef` times each token's KL."""

    def __init__(self, config: GrpoConfig, task: Task) -> None:
        super().__init__(config, task)
        self._grpo, self._variant = config, VARIANTS[config.loss]
        low, high = self._variant.clip_range
        self._clip_range = config.clip_range or low, config.clip_range_high or config.clip_range or high

    def step(self, engine: Engine, indices: list[int]) -> None:
        config = self._grpo
        # In a step's only update π_old is π, which spares a pass over the rollouts unless their KL is to be logged.
        needs_old = config.epochs * config.mini_batches > 1 or config.needs_reference
        groups = self.collect(engine, logprobs_at(config.sampling.temperature) if needs_old else None)
        if not groups:
            return
        engine.record(share_without_signal(groups))
        experience = [Experience.of(group, self._variant) for group in groups]
        for batch in mini_batches(engine, experience, config.epochs, config.mini_batches):
            engine.accumulate(batch, partial(self._terms, engine.model, _lengths(batch), groups[0].kl_coef))

    def _terms(self, model: nn.Module, all_lengths: list[int], kl_coef: float, batch: list[Experience]) -> Terms:
        """`all_lengths` are those of the responses in the whole mini-batch, and `batch` is one pass of it."""
        log_pi = torch.cat(token_logprobs(model, [item.tokens for item in batch], self._grpo.sampling.temperature))
        device, lengths = log_pi.device, _lengths(batch)
        advantages = upload(torch.cat([item.advantages for item in batch]), device)
        has_old = len(batch[0].log_pi_old) > 0
        log_pi_old = upload(torch.cat([item.log_pi_old for item in batch]), device) if has_old else log_pi.detach()

        log_rho = log_pi - log_pi_old
        if self._variant.sequence_ratio:
            log_rho = losses.sequence_level(log_rho, lengths)
        loss = losses.clipped_surrogate(log_rho, advantages, *self._clip_range)
        # A token is clipped where that has raised its loss.
        is_clipped = loss.detach() > -log_rho.detach().exp() * advantages
        loss = weighted(loss, [item.weights for item in batch])
        if self.reference:
            log_ref = upload(torch.cat([item.log_ref for item in batch]), device)
            loss = loss + kl_coef * losses.kl_penalty(log_pi, log_pi_old, log_ref)

        divisors, tokens = upload(self._divisors(lengths, all_lengths), device), sum(all_lengths)
        per_token = {"loss": loss / divisors / len(all_lengths), "clip_fraction": is_clipped / tokens}
        if not has_old:  # Or `collect` has logged it.
            per_token["entropy"] = -log_pi / tokens
        return {name: sum_by_example(term, batch) for name, term in per_token.items()}

    def _divisors(self, lengths: list[int], all_lengths: list[int]) -> Tensor:
        """[tokens]: what each token's loss is divided by, before the mean over responses."""
        if self._variant.divisor == "response":
            return torch.tensor(lengths).repeat_interleave(torch.tensor(lengths))
        mean_length, limit = sum(all_lengths) / len(all_lengths), self._grpo.sampling.max_new_tokens
        return torch.full([sum(lengths)], mean_length if self._variant.divisor == "batch" else limit)


def _lengths(batch: list[Experience]) -> list[int]:
    return [len(response) for item in batch for response in item.tokens.responses]


def grpo(config: GrpoConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    return Grpo(config, Task.of(config, run)).align(evaluations)


JOB = Job(
    "grpo",
    GrpoConfig,
    grpo,
    rollout_log.findings,
    plan=dry_run,
    aligns_policy=True,
    introduction=f"GRPO. {rollout_log.HOW_TO_READ}",
)
