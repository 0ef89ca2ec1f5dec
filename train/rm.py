"""The `rm` job: train a scalar reward model on preferences."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, set_seed

from ..core import ranks
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..data.cleaning.selection import select
from ..data.labels import Comparison, comparisons, support
from ..models.chat.template import ChatTemplate
from ..models.loading.locations import ModelMetadata
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, sequence_scores, unwrapped
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from ..stats.significance import sign_beyond_chance
from . import losses
from .callbacks.benchmarking import BenchmarkedConfig, Benchmarking
from .dry_run.plan import Workload, plan
from .engine.inference import values_by
from .engine.tokenised import Tokenised
from .engine.trainer import Engine, Objective, Terms
from .preference.card import write_card
from .preference.comparisons import Comparisons
from .preference.pair_data import PairData
from .preference.preferences import (
    HeldOut,
    RatingsConfig,
    accuracy_conclusions,
    accuracy_findings,
    report_validation,
    summarise,
    value_table,
)
from .preference.rated import HeldOutRatings
from .preference.style_removal import Factor, StyleTerm
from .summary import TrainingSummary, last_steps

LOSSES = {"scaled": losses.bradley_terry, "plain": losses.bradley_terry, "margin": losses.margin_bradley_terry}
VALIDATION_SCORES_FILE = "validation_scores.jsonl"
FEWEST_LOG_LINES = 5  # Fewer cannot show that a margin is no more than chance.


class RmConfig(BenchmarkedConfig, RatingsConfig):
    splits_rows: ClassVar[bool] = True
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-5}

    batch_size: int = Field(default=64, ge=1)
    """Pairs, ranked lists and prompts with rated responses in each optimiser step, over all processes."""
    loss: Literal["scaled", "plain", "margin"] = "scaled"
    """Bradley-Terry: `scaled` by a pair's strength, `plain`, or with its `margin` (else its strength) to exceed."""
    use_ties: bool = False
    """Train on ties too, towards equal scores."""
    centring: float = Field(default=0, ge=0)
    """The weight of (r_chosen + r_rejected)², which keeps scores around 0. 0.01 is usual."""
    soft_labels: bool = False
    """Aim at the share of `individual_preference` that is for the chosen response, in place of certainty."""
    style_term: bool = False
    """Add a term for length and markdown to each score in training, so that the model need not learn them."""
    style_by: list[Factor] = ["language", "source"]
    """What has a style term of its own, partly pooled. A source is one of `data`, and each `domain` in it."""
    freeze_embeddings: bool = False
    """Leave the token embeddings as they are. In a small multilingual encoder they are most of the weights."""
    reasoning: bool = False
    """Show the model each response's reasoning too. Saved with the model."""

    @property
    def removes_style(self) -> bool:
        return self.rebalance or self.style_term

    @property
    def reads_reasoning(self) -> bool:
        return self.reasoning

    @property
    def uses_margin(self) -> bool:
        return self.loss == "margin"


class BradleyTerry(Objective):
    """The mean loss over a step's pairs, lists and rated responses. A list's is the mean over its comparisons."""

    trains_tokens = False

    def __init__(self, config: RmConfig, data: PairData, max_length: int) -> None:
        self.rows, self.metadata = data.train.pairs, ModelMetadata(max_length=max_length, reasoning=config.reasoning)
        self.held_out = data.held_out and HeldOut(data.held_out, _held_out_scores)
        self.rated = data.rated_held_out and HeldOutRatings(data.rated_held_out, _held_out_scores)
        self.style = StyleTerm(data.train.groups, config.style_features, config.style_by) if config.style_term else None
        self._config, self._groups = config, data.train.groups

    def step(self, engine: Engine, indices: list[int]) -> None:
        rows = [self.rows[index] for index in indices]
        labels = {row.index: self._label(row) for row in rows}
        decided_rows = sum(any(comparison.strength for comparison in labels[row.index]) for row in rows)
        targets = {row.index: self._groups[row.index].targets for row in rows}
        labelled = sum(len(targets[row.index]) or 1 for row in rows)
        scored: list[tuple[list[Tokenised], Tensor]] = []

        def terms(batch: list[Tokenised]) -> Terms:
            scores = self.forward(engine.model, [row.tokens for row in batch])
            scored.append((batch, scores.detach()))
            pairs = Comparisons.of(batch, [labels[row.index] for row in batch], scores.device)
            metrics = {"loss": pairs.row_means(self._pair_loss(batch, pairs, scores)) / labelled}
            if any(targets.values()):
                metrics["loss"] = metrics["loss"] + _rating_losses(batch, targets, scores) / labelled
            if decided_rows:
                margins = scores[pairs.better] - scores[pairs.worse]
                metrics["accuracy"] = pairs.row_means(margins > 0, ties=False) / decided_rows
                metrics["margin"] = pairs.row_means(margins, ties=False) / decided_rows
            return metrics

        engine.accumulate(rows, terms)
        if self.style:
            self.style.observe(_scores_of_all_ranks(scored), by_strength=self._config.loss == "scaled")

    def _pair_loss(self, batch: list[Tokenised], pairs: Comparisons, scores: Tensor) -> Tensor:
        """[comparisons]. The style term is in the preference's loss, and not in the centring."""
        config, styled = self._config, scores
        if self.style:
            style = [term for row in batch for term in self.style.of(row.index)]
            styled = scores + upload(torch.tensor(style, dtype=scores.dtype), scores.device)
        chosen, rejected = styled[pairs.better], styled[pairs.worse]
        preference = partial(LOSSES[config.loss], m=self._m(batch, pairs))
        if config.soft_labels:
            shares = [support(self._groups[row.index]) for row in batch]
            p = upload(torch.tensor([1.0 if share is None else share for share in shares]), scores.device)
            loss = losses.softened(preference, chosen, rejected, p[pairs.row])
        else:
            loss = preference(chosen, rejected)
        loss = torch.where(pairs.strength > 0, loss, losses.tie(chosen, rejected))
        if config.centring:
            loss = loss + config.centring * losses.centring(scores[pairs.better], scores[pairs.worse])
        return loss

    def _m(self, batch: list[Tokenised], pairs: Comparisons) -> Tensor:
        """[comparisons]: the m of the loss. It is the strength, except for a plain loss or a row's own margin."""
        if self._config.loss == "plain":
            return torch.ones_like(pairs.strength)
        if not self._config.uses_margin:
            return pairs.strength
        given = [self._groups[row.index].margin for row in batch]
        by_row = torch.tensor([torch.nan if margin is None else margin for margin in given], dtype=torch.float32)
        margins = upload(by_row, pairs.strength.device)[pairs.row]
        return torch.where(margins.isnan(), pairs.strength, margins)

    def _label(self, row: Tokenised) -> list[Comparison]:
        label = comparisons(self._groups[row.index])
        return [comparison for comparison in label if comparison.strength or self._config.use_ties]

    def forward(self, model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
        return sequence_scores(model, groups)

    def measures(self, engine: Engine) -> dict[str, Any]:
        figures = {}
        if self.held_out:
            validation, margins = self.held_out.validation, self.held_out.margins(engine)
            figures = validation.accuracy(margins) | {"calibration": validation.calibration(margins)}
        return figures | {"ratings": self.rated.measures(engine)} if self.rated else figures

    def validate(self, engine: Engine) -> dict[str, Any]:
        return report_validation(engine, self.measures(engine))

    def save(self, checkpoint: Path) -> None:
        if self.style:
            self.style.save(checkpoint)

    def load(self, checkpoint: Path) -> None:
        if self.style:
            self.style.load(checkpoint)


def _rating_losses(batch: list[Tokenised], targets: Mapping[int, Sequence[float]], scores: Tensor) -> Tensor:
    """[rows]: the summed loss of each row's rated responses, which is 0 for a pair or a list."""
    sizes = [row.tokens.reply_count() for row in batch]
    given = [target for row, size in zip(batch, sizes, strict=True) for target in targets[row.index] or [-1.0] * size]
    t = upload(torch.tensor(given, dtype=scores.dtype), scores.device)
    return torch.stack([part.sum() for part in (losses.pointwise(scores, t) * (t >= 0)).split(sizes)])


def _held_out_scores(engine: Engine, pairs: Sequence[Tokenised]) -> Tensor:
    return value_table(engine, "validation score", pairs, values_by(engine, engine.model, sequence_scores))


def _scores_of_all_ranks(passes: Sequence[tuple[list[Tokenised], Tensor]]) -> list[tuple[int, list[float]]]:
    """Each row's index with its scores, from the passes of each rank."""
    by_row: dict[int, list[float]] = {}
    for batch, scores in passes:
        for row, row_scores in zip(
            batch, scores.cpu().split([len(row.tokens.responses) for row in batch]), strict=True
        ):
            by_row[row.index] = row_scores.tolist()
    for rank_scores in ranks.gather(dict(by_row)):
        by_row |= rank_scores
    return sorted(by_row.items())


class KeepBest(TrainerCallback):
    """Saves every step that validates best. Unless the user says when to validate, it is at each checkpoint."""

    def __init__(self, validates_at_checkpoints: bool) -> None:
        self._validates_at_checkpoints = validates_at_checkpoints

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        has_a_choice = state.global_step < state.max_steps or state.best_metric is not None
        control.should_evaluate |= self._validates_at_checkpoints and has_a_choice and control.should_save

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        sign = 1 if args.greater_is_better else -1
        is_best = state.best_metric is None or sign * kwargs["metrics"]["eval_accuracy"] > sign * state.best_metric
        control.should_save |= is_best and args.save_strategy != "no"


def rm(config: RmConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, scorer=True, reasoning=config.reasoning)
    selection = config.selection(run)
    if config.soft_labels and all(support(group) is None for group in selection.train):
        raise UserError("no row of `data` has an `individual_preference`", key="soft_labels")
    data = PairData.of(selection, chat.for_scorer, lists=True, ties=config.use_ties)
    if config.removes_style and "rated" in data.train.counts:
        message = "removes style from pairs, and `data` has thumbs or ratings. Use reward=debiased on the trained model"
        raise UserError(message, key="style_term" if config.style_term else "rebalance")
    if config.validates and args.metric_for_best_model is None:
        args.metric_for_best_model, args.greater_is_better = "accuracy", True
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16, scorer=True, quantization=config.quantization)
    if config.freeze_embeddings:
        unwrapped(model).get_input_embeddings().requires_grad_(False)
    objective = BradleyTerry(config, data, chat.max_length)
    engine = Engine(model, args, config, chat, run, objective)
    benchmarking = Benchmarking(engine, evaluations)
    keep_best = [KeepBest(validates_at_checkpoints="eval_strategy" not in config.trainer)] if config.validates else []
    engine.fit(benchmarking, *keep_best)

    summary = _summary(engine, objective, data) | benchmarking.summary()
    if ranks.is_first():
        write_card(run.path / "model", config, summary, chat.max_length, generative=False)
    if ranks.is_first() and (held_out := objective.held_out):
        scored = zip(held_out.pairs.pairs, held_out.rewards(engine).tolist(), strict=True)
        rows = ({"id": pair.id, "scores": scores, "truncated": pair.tokens.truncated} for pair, scores in scored)
        write_jsonl(run.path / VALIDATION_SCORES_FILE, rows)
    return summary


def _summary(engine: Engine, objective: BradleyTerry, data: PairData) -> TrainingSummary:
    summary = summarise(engine, data, objective.measures) | last_steps(engine.run, "loss", "margin")
    if (held_out := objective.held_out) and (validation := summary.get("validation")):
        summary["calibration"] = validation.pop("calibration")
        validation["style"] = held_out.validation.style(held_out.margins(engine))
    if explanations := list(_explanations(engine, objective, summary)):
        summary["findings"] = explanations
    if best := engine.state.best_model_checkpoint:
        summary["best_checkpoint"] = f"checkpoints/{Path(best).name}"
    if objective.style:
        summary["style_term"] = objective.style.estimates()
        if by_language := objective.style.estimates_by_language():
            summary["style_term_by_language"] = by_language
    return summary


def _explanations(engine: Engine, objective: BradleyTerry, summary: TrainingSummary) -> Iterator[str]:
    """Say what a poor result means. Where no pair is held out, the training margin can still show that it is one."""
    if held_out := objective.held_out:
        yield from held_out.validation.explanations(held_out.margins(engine))
    elif ratings := summary.get("validation", {}).get("ratings"):
        if sign_beyond_chance(ratings["accuracy"], 0.5) <= 0:
            yield "The held-out ratings do not show that the reward has learned anything."
        elif sign_beyond_chance(ratings["gain_over_longer"]) <= 0:
            yield "The held-out ratings do not show that the reward is better than picking the longer response."
    elif (
        (margin := summary.get("last_steps", {}).get("margin"))
        and margin["n"] >= FEWEST_LOG_LINES
        and sign_beyond_chance(margin) <= 0
    ):
        yield "The reward has learned nothing: in the last steps, chosen responses still had no clear lead."


def dry_run(config: RmConfig) -> dict[str, Any]:
    def rows(chat: ChatTemplate) -> Sequence[Tokenised]:
        return PairData.of(select(config), chat.for_scorer, lists=True, ties=config.use_ties).train.pairs

    return plan(
        config, Workload(rows, scorer=True, reasoning=config.reasoning, freeze_embeddings=config.freeze_embeddings)
    )


JOB = Job(
    "rm",
    RmConfig,
    rm,
    accuracy_findings,
    conclusions=lambda summary: [*accuracy_conclusions(summary), *summary.get("findings", ())],
    plan=dry_run,
    trains_reward_model=True,
    leaves_out_problems=True,
    introduction="A scalar reward model. Accuracy is the share of pairs whose chosen response scores strictly higher.",
)
