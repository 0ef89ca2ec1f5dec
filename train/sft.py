"""The `sft` job: supervised fine-tuning on responses, through TRL."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..core.errors import UserError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.cleaning.selection import describe
from ..data.records import Group, clusters
from ..data.sources import DataConfig
from ..models.attention import SharedRow
from ..models.batching import infer
from ..models.chat.template import ChatTemplate
from ..models.kernels.checks import kernels_of
from ..models.loading.locations import ModelMetadata
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, shares_prompts, token_logprobs, unwrapped
from ..stats.intervals import Estimate, mean
from .engine.config import TrainConfig
from .engine.run_trainer import RunTrainer
from .engine.schedule import Schedule
from .engine.tokenised import Tokenised, tokenise
from .engine.trial import LargestPass

log = logging.getLogger(__name__)

IGNORED = -100  # The label of a token that has no loss.


class SftConfig(TrainConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-5}
    validation_metric: ClassVar[str] = "loss"

    eval_data: DataConfig | None = None
    """Held-out rows, whose loss is measured after training and as trainer.eval_strategy asks."""


class Examples:
    """Each response of each row as tokens, or for a preference the chosen one. Ties are left out and counted."""

    def __init__(self, key: str, data: DataConfig, chat: ChatTemplate) -> None:
        rows, places, ties = data.read(), [], 0
        for index, row in enumerate(rows):
            if not row.responses:
                raise UserError(f"row {row.id} has no response to learn from", key=key)
            ties += row.strength == 0
            places += [(index, n) for n in range(len(row.responses) if row.strength is None else row.strength > 0)]
        if not places:
            raise UserError("every pair is a tie", key=key)
        self.groups = Lazy[Group](lambda at: replace(row := rows[at[0]], responses=[row.responses[at[1]]]), places)
        self.tokenised = tokenise(key, self.groups, chat.for_policy)
        truncated = sum(example.tokens.truncated for example in self.tokenised)
        self.counts = {"rows": len(rows), "responses": len(places), "ties": ties, "truncated": truncated}
        log.info("%s: %s", key, describe(self.counts))


@dataclass
class StepSampler:
    """An epoch of the schedule. Where a step does not divide among the ranks, it is filled up with a blank example."""

    schedule: Schedule
    ranks: int
    lengths: Sequence[int]
    present_step: Callable[[], int]
    """It gives the epoch, which accelerate does not pass on to a sharded loader that resumes in the middle of one."""

    def __iter__(self) -> Iterator[int]:
        steps, blank = self.schedule.steps_per_epoch, self.schedule.size
        first = self.present_step() // steps * steps
        for step in range(first, first + steps):
            indices = self.schedule.step(step)
            if self.ranks > 1:  # Rows of like length then run side by side.
                indices.sort(key=lambda index: -self.lengths[index])
            yield from indices + [blank] * (-len(indices) % self.ranks)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def model_inputs(examples: Sequence[Tokenised], batch: list[dict[str, int]]) -> dict[str, Tensor]:
    """One example to a pass, so that a short row is never padded to a long one."""
    (index,) = (row["index"] for row in batch)
    if index == len(examples):
        ids = examples[0].tokens.prompt[:2].long()[None]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.full_like(ids, IGNORED)}
    return _labelled(examples[index].tokens)


def _labelled(tokens: TokenGroup) -> dict[str, Tensor]:
    ids = torch.cat([tokens.prompt, *tokens.responses]).long()[None]
    labels = ids.clone()
    labels[:, : len(tokens.prompt)] = IGNORED
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


class SftTrainer(RunTrainer, trl.SFTTrainer):
    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: SftConfig,
        chat: ChatTemplate,
        run: RunFolder,
        train: Examples,
        held_out: Examples | None,
    ) -> None:
        size = len(train.tokenised)
        indices = Dataset.from_dict({"index": range(size + 1)})  # The tokens stay in their memory-mapped store.
        parts = {"processing_class": chat.tokenizer, "data_collator": partial(model_inputs, train.tokenised)}
        super().__init__(model, args, config, chat, run, size, train_dataset=indices, eval_dataset=indices, **parts)
        self._train, self._held_out = train, held_out

    def notes(self) -> ModelMetadata:
        return ModelMetadata()

    def largest_pass(self) -> LargestPass:
        (longest,) = self.longest_rows(self._train.tokenised, 1)
        return LargestPass(longest.id, [longest.tokens])

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        inputs = {name: ids.to(self.args.device) for name, ids in _labelled(*groups).items()}
        return self.model_wrapped(**self._with_layout(inputs), fused_lm_head=True).log_probs

    def _with_layout(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A row is a group without responses, so it gets the same attention as in the other jobs."""
        if not shares_prompts(self.network):
            return inputs
        with self.accelerator.autocast():
            kernels = kernels_of(unwrapped(self.network))
        return inputs | {"layout": SharedRow([[inputs["input_ids"].shape[1]]], kernels)}

    def summary(self) -> dict[str, Any]:
        summary = self._train.counts | {"steps": self.state.global_step} | self.last_steps("loss")
        if self._held_out:
            summary["validation"] = self._held_out.counts | {"loss": self._validation_loss(self._held_out)}
        return summary

    def _validation_loss(self, held_out: Examples) -> Estimate:
        """The mean over all response tokens."""

        def work(indices: list[int]) -> list[float]:
            groups = ([held_out.tokenised[index].tokens] for index in indices)
            return [-float(infer(self.network, own, token_logprobs, self.token_budget)[0][0].mean()) for own in groups]

        losses = self.spread([example.tokens.longest() for example in held_out.tokenised], work)
        return mean(losses, clusters(held_out.groups), [len(own.tokens.responses[0]) for own in held_out.tokenised])

    # What follows overrides the Trainer.

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        lengths = [own.tokens.longest() for own in self._train.tokenised]
        return StepSampler(self.schedule, self.args.world_size, lengths, lambda: self.state.global_step)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.accelerator.sync_gradients:
            self.step_ids = [self._train.tokenised[index].id for index in self.schedule.step(self.state.global_step)]
        return super().training_step(*args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(model, self._with_layout(inputs), *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert self._held_out is not None
        return self.report_validation("loss", self._validation_loss(self._held_out))


def sft(config: SftConfig, run: RunFolder) -> dict[str, Any]:
    args = config.training_arguments(
        run.path,
        trl.SFTConfig,
        gradient_accumulation_steps=-(-config.batch_size // config.launch.ranks),
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        max_length=None,
    )
    chat = ChatTemplate(config.model, config, config.max_length, now=run.started())
    train = Examples("data", config.data, chat)
    held_out = config.eval_data and Examples("eval_data", config.eval_data, chat)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16)
    trainer = SftTrainer(model, args, config, chat, run, train, held_out)
    trainer.fit()
    return trainer.summary()


JOB = Job(
    "sft",
    SftConfig,
    sft,
    validates_by_loss=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("sft", config),
)
