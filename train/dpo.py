"""The `dpo` job: DPO, with LongReward's cross-entropy term on the chosen response."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from itertools import chain
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import xxhash
from pydantic import Field
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..core import ranks
from ..core.errors import RunError
from ..core.files import replacing
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..core.store import subset
from ..models.chat.template import ChatTemplate
from ..models.kernels.checks import kernels_of
from ..models.loading import sharding
from ..models.loading.locations import ModelMetadata, OptionalModelName
from ..models.loading.reference import check_same_tokens, load_like, reference_metadata
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, response_logprobs, unwrapped
from ..models.sampling.generation import SamplingConfig
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .callbacks.benchmarking import BenchmarkedConfig, Benchmarking
from .callbacks.monitor import Monitor, MonitoredConfig
from .engine.tokenised import Tokenised
from .engine.trainer import Terms
from .preference.pair_data import PairData
from .preference.preferences import PreferenceConfig, PreferenceTrainer
from .preference.reference_cache import ReferenceCache

log = logging.getLogger(__name__)

REFERENCE_FILE = "reference.safetensors"


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor, float], Tensor]
    per_token: bool
    """Whether it takes each response's log π/π_ref divided by its tokens."""


LOSSES = {"dpo": Loss(losses.dpo, False), "length_normalised": Loss(losses.dpo, True), "ipo": Loss(losses.ipo, True)}


class DpoConfig(MonitoredConfig, BenchmarkedConfig, PreferenceConfig):
    splits_rows: ClassVar[bool] = True
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    reference: OptionalModelName = None
    """The model to stay close to; by default the starting model."""
    loss: Literal["dpo", "length_normalised", "ipo"] = "dpo"
    """The last two divide each response's log π/π_ref by its tokens, and the first of them wants a β near 5."""
    beta: float = Field(default=0.15, gt=0)
    """DPO's β, or IPO's τ."""
    ce_weight: float = Field(default=0.1, ge=0)
    """λ, the weight of the cross-entropy on the chosen response. 0 is plain DPO."""
    ce_reduction: Literal["mean", "sum"] = "mean"
    """The cross-entropy's `mean` over the step's chosen tokens, or its `sum` over each response's."""


class DpoTrainer(PreferenceTrainer):
    """The reference's log-probabilities are computed before the first step, so training holds no second model."""

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: DpoConfig,
        chat: ChatTemplate,
        run: RunFolder,
        data: PairData,
    ) -> None:
        super().__init__(model, args, config, chat, run, data)
        self.config = config
        self._notes = reference_metadata(config.reference or config.model)
        self._reference: dict[str, Tensor] = {}

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        return self.model_wrapped(closure=lambda: response_logprobs(self.network, groups))

    def precompute(self) -> None:
        path = self.run.path / REFERENCE_FILE
        if self.state.global_step and (ranks.gather(path.is_file())[0] or not self.config.resume_from):
            if not path.is_file():
                raise RunError(f"{path} is missing, and a checkpoint cannot stand in for the reference.")
            with safe_open(path, "pt") as file:
                if file.metadata() != self._reference_key():
                    raise RunError(f"The tokens or the precision have changed since {path} was computed.")
            self._reference = load_file(path)
            return
        self._reference = self._reference_pass()
        if self.args.should_save:
            with replacing(path) as file:
                save_file(self._reference, file, self._reference_key())

    def _reference_pass(self) -> dict[str, Tensor]:
        """Of the pairs that training will reach, and the held-out ones. A second model loads only if it is needed."""
        name = self.config.reference or (self.config.model if self.state.global_step else None)
        known = ReferenceCache(self._reference_model(frozen=bool(name)))
        model = cache(lambda: load_like(name, self.network) if name else self.network)
        if sharding.is_active():
            model()  # All ranks load it together, whatever each finds in the cache.
        numbers = partial(known.values, compute=lambda groups: self.numbers(model(), response_logprobs, groups))
        used = self.rows_reached()
        reference = {"train": torch.full((len(self.data.train.pairs), 2), torch.nan)}
        reference["train"][used] = self.outputs("reference pass", subset(self.data.train.pairs, used), numbers)
        if held_out := self.data.held_out:
            reference["held_out"] = self.outputs("reference pass", held_out.pairs, numbers)
        if known.hits:
            log.info("The reference pass found %d pairs in %s.", known.hits, known.folder)
        if name:
            model.cache_clear()
            gc.collect()  # An adapter's model is in a cycle of references.
        return reference

    def _reference_model(self, frozen: bool) -> dict[str, Any]:
        """What a pair's reference log-probabilities depend on, beyond its tokens."""
        args, dtype = self.args, unwrapped(self.network).get_input_embeddings().weight.dtype
        with self.accelerator.autocast():
            kernels = kernels_of(unwrapped(self.network)).passed
        return ({"kernels": kernels} if args.device.type == "cuda" else {}) | {
            "weights": self._notes.reference_fingerprint,
            "template": [self.chat.tokenizer.chat_template, self.chat.template_kwargs],
            "precision": [str(dtype), args.bf16, args.fp16, args.tf32, args.device.type, self.is_deepspeed_enabled],
            # An adapter rounds differently once it is merged.
            "form": "frozen" if frozen else "adapters" if self.config.lora else "whole",
            "versions": [version(package) for package in ("prefloop", "torch", "transformers", "peft")],
        }

    def _reference_key(self) -> dict[str, str]:
        """What the stored log-probabilities depend on, beyond the run's identity."""
        tokens = xxhash.xxh3_128()
        for pair in chain(self.data.train.pairs, self.data.held_out.pairs if self.data.held_out else ()):
            for ids in (pair.tokens.prompt, *pair.tokens.responses):
                tokens.update(ids.numpy().tobytes())
        return {"tokens": tokens.hexdigest(), "bf16": str(self.args.bf16)}

    def train_on(self, indices: list[int]) -> float:
        pairs, beta = [self.data.train.pairs[index] for index in indices], self.config.beta
        reference = {pair.index: self._reference["train"][index] for pair, index in zip(pairs, indices, strict=True)}
        chosen_tokens = sum(len(pair.tokens.responses[0]) for pair in pairs)
        ce_count = chosen_tokens if self.config.ce_reduction == "mean" else len(pairs)
        loss = LOSSES[self.config.loss].function

        def terms(batch: list[Tokenised]) -> Terms:
            log_pi = response_logprobs(self.network, [pair.tokens for pair in batch]).view(-1, 2)
            log_ref = upload(torch.stack([reference[pair.index] for pair in batch]), log_pi.device)
            chosen, rejected = self._log_ratios(batch, log_pi - log_ref)
            preference = loss(chosen, rejected, beta) / len(pairs)
            cross_entropy = -log_pi[:, 0] / ce_count
            return {
                "loss": preference + self.config.ce_weight * cross_entropy,
                "dpo_loss": preference.detach(),
                "cross_entropy": cross_entropy.detach(),
                "accuracy": (chosen > rejected) / len(pairs),
                "margin": beta * (chosen - rejected).detach() / len(pairs),
                "chosen_reward": beta * chosen.detach() / len(pairs),
                "rejected_reward": beta * rejected.detach() / len(pairs),
            }

        return self.accumulate(pairs, terms)

    def rewards(self, pairs: Sequence[Tokenised]) -> Tensor:
        log_pi = self.outputs("validation pass", pairs, partial(self.numbers, self.network, response_logprobs))
        return torch.stack(self._log_ratios(pairs, log_pi - self._reference["held_out"]), 1)

    def _log_ratios(self, pairs: Sequence[Tokenised], sums: Tensor) -> tuple[Tensor, ...]:
        """The chosen and the rejected responses' log π/π_ref as the loss takes them, from their [pairs, 2] sums."""
        if LOSSES[self.config.loss].per_token:
            sums = sums / upload(torch.tensor([pair.tokens.lengths()[1:] for pair in pairs]), sums.device)
        return sums.unbind(1)

    def notes(self) -> ModelMetadata:
        return self._notes


def dpo(config: DpoConfig, run: RunFolder, evaluations: Evaluations) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, now=run.started())
    if config.reference:
        check_same_tokens(config.reference, chat)
    data = PairData.of(config.selection(run, args.should_save), chat.for_policy)
    monitor = Monitor(config.monitor, chat, run, data.train.groups, SamplingConfig(), config.beta)
    set_seed(config.seed)
    trainer = DpoTrainer(load_trainable(chat, config.lora, args.bf16), args, config, chat, run, data)
    monitor.watch(trainer, config.reference or config.model)
    benchmarking = Benchmarking(trainer, evaluations, config.reference or config.model)
    trainer.fit()
    return trainer.summary() | monitor.summary() | benchmarking.summary()


JOB = Job(
    "dpo",
    DpoConfig,
    dpo,
    aligns_policy=True,
    leaves_out_problems=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("dpo", config),
)
