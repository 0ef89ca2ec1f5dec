"""The `rm` job: train a scalar reward model on preferences."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..core import ranks
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..data.labels import Comparison, comparisons, support
from ..models.chat.template import ChatTemplate
from ..models.loading.locations import ModelMetadata
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, sequence_scores, unwrapped
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .callbacks.benchmarking import BenchmarkedConfig, Benchmarking
from .engine.tokenised import Tokenised
from .engine.trainer import Terms
from .preference.card import write_card
from .preference.pair_data import PairData
from .preference.preferences import PreferenceConfig, PreferenceTrainer
from .preference.style_removal import StyleTerm

Label = tuple[list[Comparison], float]  # A row's comparisons, and the probability that they are right.
LOSSES = {"scaled": losses.bradley_terry, "plain": losses.bradley_terry, "margin": losses.margin_bradley_terry}


class RmConfig(BenchmarkedConfig, PreferenceConfig):
    splits_rows: ClassVar[bool] = True
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-5}

    batch_size: int = Field(default=64, ge=1)
    """Pairs and ranked lists in each optimiser step, over all processes."""
    loss: Literal["scaled", "plain", "margin"] = "scaled"
    """Bradley-Terry: `scaled` by each pair's strength, `plain`, or with the strength as a `margin` to exceed."""
    use_ties: bool = False
    """Train on ties too, towards equal scores."""
    centring: float = Field(default=0, ge=0)
    """The weight of (r_chosen + r_rejected)², which keeps scores around 0. 0.01 is usual."""
    soft_labels: bool = False
    """Aim at the share of `individual_preference` that is for the chosen response, in place of certainty."""
    style_term: bool = False
    """Add a term for length and markdown to each score in training, so that the model need not learn them."""
    freeze_embeddings: bool = False
    """Leave the token embeddings as they are. In a small multilingual encoder they are most of the weights."""


class RewardTrainer(PreferenceTrainer):
    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: RmConfig,
        chat: ChatTemplate,
        run: RunFolder,
        data: PairData,
    ) -> None:
        if data.held_out and args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "accuracy", True
        super().__init__(model, args, config, chat, run, data)
        self.config = config
        self._style = StyleTerm(data.train.groups, config.style_features) if config.style_term else None

    def begin(self) -> None:
        if self._style and (step := self.state.global_step):
            self._style.load(self.checkpoint(step))

    def save_own_state(self, checkpoint: Path) -> None:
        if self._style:
            self._style.save(checkpoint)

    def train_on(self, indices: list[int]) -> float:
        examples = [self.data.train.pairs[index] for index in indices]
        labels = {example.index: self._label(example) for example in examples}
        decided = sum(any(c.strength for c in labels[example.index][0]) for example in examples)

        seen: list[tuple[list[Tokenised], Tensor]] = []

        def terms(batch: list[Tokenised]) -> Terms:
            scores = sequence_scores(self.network, [example.tokens for example in batch])
            seen.append((batch, scores.detach()))
            loss, accuracy, margin = self._terms(scores, batch, [labels[example.index] for example in batch])
            watched = {"accuracy": accuracy.detach() / decided, "margin": margin.detach() / decided} if decided else {}
            return {"loss": loss / len(examples)} | watched

        loss = self.accumulate(examples, terms)
        if self._style:
            rank_scores: dict[int, list[float]] = {}
            for batch, scores in seen:
                split = scores.cpu().split([len(example.tokens.responses) for example in batch])
                rank_scores |= {example.index: r.tolist() for example, r in zip(batch, split, strict=True)}
            all_scores = {index: r for each in ranks.gather(rank_scores) for index, r in each.items()}
            self._style.observe(sorted(all_scores.items()), self.config.loss == "scaled")
        return loss

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        return self.model_wrapped(closure=lambda: sequence_scores(self.network, groups))

    def _label(self, example: Tokenised) -> Label:
        group = self.data.train.groups[example.index]
        label = [comparison for comparison in comparisons(group) if comparison.strength or self.config.use_ties]
        p = support(group) if self.config.soft_labels else None
        return label, 1.0 if p is None else p

    def _terms(self, r: Tensor, batch: list[Tokenised], labels: list[Label]) -> Tensor:
        """[3, rows]: each row's loss, accuracy and margin, from the scores `r` of all their responses.

        A ranked list's are the means over its comparisons. Only the preference's loss sees the style term.
        """
        places, weights, first = [], [], 0
        for row, (example, (label, p)) in enumerate(zip(batch, labels, strict=True)):
            decided = sum(strength > 0 for *_, strength in label)
            for better, worse, strength in label:
                places.append((row, first + better, first + worse))
                weights.append((strength, p, 1 / len(label), 1 / decided if strength > 0 else 0))
            first += len(example.tokens.responses)
        rows, better, worse = upload(torch.tensor(places), r.device).unbind(1)
        m, p, share, share_of_decided = upload(torch.tensor(weights, dtype=r.dtype), r.device).unbind(1)

        styled = r
        if self._style:
            style = [term for example in batch for term in self._style.of(example.index)]
            styled = r + upload(torch.tensor(style, dtype=r.dtype), r.device)
        preference = partial(LOSSES[self.config.loss], m=torch.ones_like(m) if self.config.loss == "plain" else m)
        both = styled[better], styled[worse]
        loss = losses.softened(preference, *both, p) if self.config.soft_labels else preference(*both)
        loss = torch.where(m > 0, loss, losses.tie(*both))
        chosen, rejected = r[better], r[worse]
        if self.config.centring:
            loss = loss + self.config.centring * losses.centring(chosen, rejected)
        parts = [share * loss, share_of_decided * (chosen > rejected), share_of_decided * (chosen - rejected)]
        return r.new_zeros(3, len(batch)).index_add(1, rows, torch.stack(parts))

    def rewards(self, pairs: Sequence[Tokenised]) -> Tensor:
        return self.outputs("validation score", pairs, partial(self.numbers, self.network, sequence_scores))

    def measures(self) -> dict[str, Any]:
        return super().measures() | {"calibration": self.validation.calibration(self.margins())}

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if self.data.held_out:
            summary["calibration"] = summary["validation"].pop("calibration")
            summary["validation"]["style"] = self.validation.style(self.margins())
        if best := self.state.best_model_checkpoint:
            summary["best_checkpoint"] = f"checkpoints/{Path(best).name}"
        return summary | ({"style_term": self._style.estimates()} if self._style else {})

    def notes(self) -> ModelMetadata:
        return ModelMetadata(max_length=self.chat.max_length)

    # What follows overrides the Trainer.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Unless the user says when to validate, it is at each checkpoint, where there are several to choose from."""
        several = self.state.global_step < self.state.max_steps or self.state.best_metric is not None
        if self.data.held_out and several and "eval_strategy" not in self.config.trainer:
            self.control.should_evaluate |= self.control.should_save
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best = super()._determine_best_metric(*args, **kwargs)
        self.control.should_save |= is_best and self.args.save_strategy != "no"
        return is_best


def rm(config: RmConfig, run: RunFolder, evaluations: Evaluations) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, scorer=True, now=run.started())
    selection = config.selection(run, args.should_save)
    if config.soft_labels and all(support(group) is None for group in selection.train):
        raise UserError("no row of `data` has an `individual_preference`", key="soft_labels")
    data = PairData.of(selection, chat.for_scorer, lists=True, ties=config.use_ties)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16, scorer=True)
    if config.freeze_embeddings:
        unwrapped(model).get_input_embeddings().requires_grad_(False)
    trainer = RewardTrainer(model, args, config, chat, run, data)
    benchmarking = Benchmarking(trainer, evaluations)
    trainer.fit()
    summary = trainer.summary() | benchmarking.summary()
    if args.should_save:
        write_card(run.path / "model", config, summary, chat.max_length)
    if args.should_save and data.held_out:
        scored = zip(data.held_out.pairs, trainer.held_out_rewards().tolist(), strict=True)
        rows = ({"id": pair.id, "scores": scores, "truncated": pair.tokens.truncated} for pair, scores in scored)
        write_jsonl(run.path / "validation_scores.jsonl", rows)
    return summary


JOB = Job(
    "rm",
    RmConfig,
    rm,
    trains_reward_model=True,
    leaves_out_problems=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("rm", config),
)
