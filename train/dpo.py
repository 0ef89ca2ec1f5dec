"""The `dpo` job: DPO and its variants, with LongReward's cross-entropy term on the chosen response."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from transformers import set_seed

from ..core.errors import InvalidKeyError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..data.cleaning.selection import select
from ..data.labels import Comparison, comparisons
from ..models.chat.template import ChatTemplate
from ..models.loading.reference import check_same_tokens, reference_metadata
from ..models.loading.weights import load_trainable
from ..models.passes import response_logprobs
from ..models.sampling.generation import SamplingConfig
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .callbacks.monitor_prompts import MonitorPrompts
from .callbacks.policy import AlignmentConfig, fit_policy
from .checkpointing.checkpoints import has_checkpoint
from .dry_run.plan import Workload, plan
from .engine.inference import values_by
from .engine.tokenised import Tokenised
from .engine.trainer import Engine, Objective, Terms
from .preference.comparisons import Comparisons
from .preference.pair_data import PairData
from .preference.preferences import (
    HeldOut,
    PreferenceConfig,
    accuracy_findings,
    report_validation,
    summarise,
    value_table,
)
from .preference.reference_pass import ReferencePass, keeps_lists_whole
from .rollouts.needs import Needs
from .rollouts.source import sample_by_vllm
from .summary import TrainingSummary, last_steps


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor, "DpoConfig"], Tensor]
    """From the rewards of the chosen and the rejected responses, which are log π/π_ref, to each pair's loss."""
    per_token: bool = False
    """Whether a reward is divided by its response's tokens."""
    has_reference: bool = True
    """Without one, a reward is log π."""


LOSSES = {
    "dpo": Loss(lambda chosen, rejected, config: losses.dpo(chosen, rejected, config.beta)),
    "length_normalised": Loss(lambda chosen, rejected, config: losses.dpo(chosen, rejected, config.beta), True),
    "ipo": Loss(lambda chosen, rejected, config: losses.ipo(chosen, rejected, config.beta), True),
    "simpo": Loss(
        lambda chosen, rejected, config: losses.simpo(chosen, rejected, config.beta, config.simpo_gamma),
        per_token=True,
        has_reference=False,
    ),
}
SIMPO_DEFAULTS = {"beta": 2.0, "ce_weight": 0}


class DpoConfig(AlignmentConfig, PreferenceConfig):
    splits_rows: ClassVar[bool] = True
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    loss: Literal["dpo", "length_normalised", "ipo", "simpo"] = "dpo"
    """The last three divide by a response's tokens. `length_normalised` wants a β near 5. `simpo` has no reference."""
    beta: float = Field(default=0.15, gt=0)
    """DPO's β, or IPO's τ. With `simpo` the default is 2."""
    simpo_gamma: float = Field(default=1.0, ge=0)
    """SimPO's γ, the margin by which the chosen response should win."""
    label_smoothing: float = Field(default=0, ge=0, lt=0.5)
    """The probability that a label is wrong, as in conservative DPO."""
    ce_weight: float = Field(default=0.1, ge=0)
    """λ, the weight of the cross-entropy on the chosen response. 0 is plain DPO, and the default with `simpo`."""
    ce_reduction: Literal["mean", "sum"] = "mean"
    """The cross-entropy's `mean` over the step's chosen tokens, or its `sum` over each response's."""
    reasoning: bool = True
    """Train on the responses' reasoning too. false leaves it out."""

    @property
    def reads_reasoning(self) -> bool:
        return self.reasoning

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_loss(cls, keys: Any) -> Any:
        return SIMPO_DEFAULTS | keys if isinstance(keys, dict) and keys.get("loss") == "simpo" else keys

    @model_validator(mode="after")
    def _keys_fit_the_loss(self) -> Self:
        if self.loss != "simpo" and self.simpo_gamma != DpoConfig.model_fields["simpo_gamma"].default:
            raise InvalidKeyError("has no effect without loss=simpo", key="simpo_gamma")
        if self.reference and not LOSSES[self.loss].has_reference and not self.measures_against_reference:
            raise InvalidKeyError(f"has no effect with loss={self.loss}", key="reference")
        return self


class Dpo(Objective):
    """A pair's loss plus `ce_weight` times its cross-entropy. A ranked list's is the mean over its comparisons."""

    def __init__(self, config: DpoConfig, data: PairData, whole_lists: bool = True) -> None:
        self.rows, self.metadata = data.train.pairs, reference_metadata(config.reference_model)
        self._config, self._data, self._whole_lists = config, data, whole_lists
        self._loss = LOSSES[config.loss]
        self._held_out = data.held_out and HeldOut(data.held_out, self._held_out_rewards)
        self._log_ref: dict[str, Tensor] = {}

    def precompute(self, engine: Engine) -> None:
        if self._loss.has_reference:
            self._log_ref = ReferencePass(engine, self._data, self._config.reference, self._whole_lists).logprobs()

    def step(self, engine: Engine, indices: list[int]) -> None:
        config, beta = self._config, self._config.beta
        rows = [self.rows[index] for index in indices]
        labels = {row.index: self._label(row) for row in rows}
        log_ref = {row.index: self._reference("train", index, row) for row, index in zip(rows, indices, strict=True)}
        ce_count = len(rows)
        if config.ce_reduction == "mean":
            ce_count = sum(_chosen_tokens(row, labels[row.index]) for row in rows)

        def terms(batch: list[Tokenised]) -> Terms:
            log_pi = response_logprobs(engine.model, [row.tokens for row in batch])
            rewards = self._rewards(batch, log_pi, torch.cat([log_ref[row.index] for row in batch]))
            pairs = Comparisons.of(batch, [labels[row.index] for row in batch], log_pi.device)
            chosen, rejected = rewards[pairs.better], rewards[pairs.worse]
            preference = pairs.row_means(self._pair_loss(chosen, rejected)) / len(rows)
            cross_entropy = pairs.row_means(-log_pi[pairs.better]) / ce_count
            return {
                "loss": preference + config.ce_weight * cross_entropy,
                "dpo_loss": preference,
                "cross_entropy": cross_entropy,
                "accuracy": pairs.row_means(chosen > rejected) / len(rows),
                "margin": pairs.row_means(beta * (chosen - rejected)) / len(rows),
                "chosen_reward": pairs.row_means(beta * chosen) / len(rows),
                "rejected_reward": pairs.row_means(beta * rejected) / len(rows),
            }

        engine.accumulate(rows, terms)

    def _pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        def loss(chosen: Tensor, rejected: Tensor) -> Tensor:
            return self._loss.function(chosen, rejected, self._config)

        smoothing = self._config.label_smoothing
        return losses.softened(loss, chosen, rejected, 1 - smoothing) if smoothing else loss(chosen, rejected)

    def _rewards(self, rows: Sequence[Tokenised], log_pi: Tensor, log_ref: Tensor) -> Tensor:
        """[responses]: each one's log π/π_ref as the loss takes it, from the sums over its tokens."""
        rewards = log_pi - upload(log_ref, log_pi.device)
        if not self._loss.per_token:
            return rewards
        lengths = [length for row in rows for length in row.tokens.trained_lengths()]
        return rewards / upload(torch.tensor(lengths), log_pi.device)

    def _reference(self, part: str, index: int, row: Tokenised) -> Tensor:
        """[responses]: a row's log π_ref, which is 0 for a loss without a reference."""
        responses = row.tokens.reply_count()
        return self._log_ref[part][index, :responses] if self._loss.has_reference else torch.zeros(responses)

    def _label(self, row: Tokenised) -> list[Comparison]:
        return [comparison for comparison in comparisons(self._data.train.groups[row.index]) if comparison.strength]

    def _held_out_rewards(self, engine: Engine, pairs: Sequence[Tokenised]) -> Tensor:
        log_pi = value_table(engine, "validation pass", pairs, values_by(engine, engine.model, response_logprobs))
        log_ref = torch.cat([self._reference("held_out", index, pair) for index, pair in enumerate(pairs)])
        return self._rewards(pairs, log_pi.flatten(), log_ref).view(-1, 2)

    def measures(self, engine: Engine) -> dict[str, Any]:
        assert self._held_out is not None
        return self._held_out.validation.accuracy(self._held_out.margins(engine))

    def validate(self, engine: Engine) -> dict[str, Any]:
        return report_validation(engine, self.measures(engine))


def _chosen_tokens(row: Tokenised, label: list[Comparison]) -> float:
    """The length of the chosen response, as a mean over the row's comparisons."""
    lengths = row.tokens.trained_lengths()
    return sum(lengths[comparison.better] for comparison in label) / len(label)


def dpo(config: DpoConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    if not has_checkpoint(run):  # A run that an earlier release began goes on.
        config.monitor.check_best_without_reward()
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, reasoning=config.reasoning)
    if config.reference:
        check_same_tokens(config.reference, chat)
    whole_lists = keeps_lists_whole(run, config.resume_from)
    data = PairData.of(config.selection(run), chat.for_policy, lists=whole_lists)
    monitored = MonitorPrompts.of(config.monitor, chat, run, data.train.groups, SamplingConfig(), config.beta)
    vllm = monitored and Needs.of(config.monitor.sampling, "monitor.sampling", config, chat, args, [monitored.use()])
    set_seed(config.seed)
    objective = Dpo(config, data, whole_lists)
    model = load_trainable(chat, config.lora, args.bf16, quantization=config.quantization)
    engine = Engine(model, args, config, chat, run, objective)
    sample_by_vllm(engine, vllm)
    measured = fit_policy(engine, config, monitored, evaluations)
    if not LOSSES[config.loss].has_reference or config.reference not in (None, config.model):
        measured["starts_at_chance"] = False
    return summarise(engine, data, objective.measures) | last_steps(run, "loss", "margin") | measured


def dry_run(config: DpoConfig) -> dict[str, Any]:
    config.monitor.check_best_without_reward()
    workload = Workload(
        lambda chat: PairData.of(select(config), chat.for_policy, lists=True).train.pairs,
        reasoning=config.reasoning,
        reference=config.reference_model if config.measures_against_reference else None,
        rewards=config.monitor.rewards(),
    )
    return plan(config, workload)


JOB = Job(
    "dpo",
    DpoConfig,
    dpo,
    partial(accuracy_findings, beside_length=False),
    plan=dry_run,
    aligns_policy=True,
    leaves_out_problems=True,
    introduction=(
        "DPO. A margin is β times the difference of the chosen and the rejected response's log π/π_ref, or for SimPO "
        "of their mean log π."
    ),
)
