"""The training step, which is the same for every job. A job brings an `Objective`, and the `Engine` runs it.

1. The schedule picks the step's rows.                                   Engine.take_step
2. The objective makes examples of them, and says what their loss is.    Objective.step
3. The examples are dealt to the ranks, packed, and backpropagated.      Engine.accumulate
4. The gradient is clipped, and the optimiser updates the weights.       Engine.accumulate, then transformers
5. transformers moves the learning rate, and logs, validates and saves where that is due.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ...core import ranks
from ...core.errors import RunError
from ...core.run_folder import RunFolder
from ...models.batching import deal_passes, tokens_computed
from ...models.chat.display import Display, as_lines, on_one_line
from ...models.chat.template import ChatTemplate
from ...models.loading import sharding
from ...models.loading.locations import ModelMetadata
from ...models.loading.reference import Reference
from ...models.passes import TokenGroup, response_logprobs, shares_prompts
from ...models.sampling.rollouts import OwnSampler, RolloutSource
from ..checkpointing.checkpoints import step_of
from .config import TrainConfig
from .hf_trainer import HfTrainer
from .saving import Saver, SecondModel
from .schedule import Schedule
from .setup import prepare_model
from .tokenised import Tokenised
from .trial import LargestPass, try_largest_pass

log = logging.getLogger(__name__)

LOGGED_TOKENS = 24  # At each end of a long stretch of the row that is logged.
LOGGED_LINES = 12


class Example(Protocol):
    """What one group brings to a training pass. It may carry more, such as its advantages."""

    @property
    def id(self) -> int | str: ...
    @property
    def tokens(self) -> TokenGroup: ...


E = TypeVar("E", bound=Example)
Terms = dict[str, Tensor]
"""The `loss` and other metrics of one pass, each as [examples]. Summed over all passes, they are the update's."""
Metrics = dict[str, float]


class Objective(ABC):
    """What a job trains for. `step` is its method, and the rest have defaults."""

    rows: Sequence[Tokenised]
    """One epoch's rows, from which the schedule picks."""
    metadata: ModelMetadata
    """What is saved beside the model."""
    reference: Reference | None = None
    """A frozen model that it holds, which the monitor and benchmarks then use too."""
    critic: SecondModel | None = None
    frozen_steps = 0
    """The first steps, which leave the policy as it started."""
    trains_tokens = True
    """Whether the loss is on the tokens of a row's responses, and not on their scores."""

    @abstractmethod
    def step(self, engine: "Engine", indices: list[int]) -> None:
        """Train on these rows, with one call of `engine.accumulate` for each update. No call means no update."""

    def prepare(self, engine: "Engine") -> None:  # noqa: B027
        """Load what the steps need. The model is on its device, with the weights of any checkpoint."""

    def precompute(self, engine: "Engine") -> None:  # noqa: B027
        """Do long work, such as DPO's reference pass. It comes after the trial, so that a job fails before it."""

    def validate(self, engine: "Engine") -> dict[str, Any]:
        """The metrics on held-out rows."""
        raise NotImplementedError

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Write any state beyond the weights and the optimiser. Only the first rank calls this."""

    def load(self, checkpoint: Path) -> None:  # noqa: B027
        """Read what `save` wrote."""

    def largest_group(self, row: Tokenised) -> TokenGroup:
        """The most tokens that a row can bring to a training pass, for the trial."""
        return row.tokens

    def logged_tokens(self, row: Tokenised) -> TokenGroup:
        """What the log shows of a row, as the model's input."""
        return row.tokens

    def forward(self, model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
        """A forward pass that takes as much memory as one in `step`, for the trial."""
        return response_logprobs(model, groups)

    def progress_note(self, latest: Metrics) -> str:
        """What the progress bar shows of the latest step."""
        return f"loss {latest['loss']:.4f}" if "loss" in latest else ""


class Engine:
    """Trains a model on an objective in a run's folder, on any number of ranks."""

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: TrainConfig,
        chat: ChatTemplate,
        run: RunFolder,
        objective: Objective,
    ) -> None:
        self.model, self.args, self.config = model, args, config
        self.chat, self.run, self.objective = chat, run, objective
        self.schedule = Schedule(len(objective.rows), config.batch_size, config.seed)
        self.source: RolloutSource = OwnSampler(model, chat.stop_ids)
        self.saver = Saver(model, chat, run, objective.metadata, objective.critic, objective.save)
        prepare_model(model, config, args, objective.critic)
        self.trainer = HfTrainer(model, args, config, self.schedule, self.saver, hooks=self)
        self._recorded: dict[str, list[float]] = defaultdict(list)
        self._step_losses: list[float] = []
        self._tokens_a_second = 0.0

    @property
    def state(self) -> TrainerState:
        return self.trainer.state

    @property
    def weights_version(self) -> tuple[int, bool]:
        """What changes whenever the weights do, between steps."""
        return self.state.global_step, self.trainer.has_loaded_best

    def fit(self, *callbacks: TrainerCallback) -> None:
        """Train, from the newest complete checkpoint if there is one, and save model/."""
        checkpoint = self.saver.newest_checkpoint(self.config.resume_from)
        start = f"the checkpoint of step {step_of(checkpoint)}" if checkpoint else "the start"
        where = "one process" if ranks.count() == 1 else f"{ranks.count()} processes"
        zero = f", under ZeRO-{self.config.deepspeed.zero()['stage']}" if self.trainer.is_deepspeed_enabled else ""
        log.info("Training from %s, in %s%s.", start, where, zero)
        if warning := self.config.idle_warning():
            log.warning(warning)
        if ranks.is_first():
            self._log_first_row()
        for callback in callbacks:
            self.trainer.add_callback(callback)
        try:
            self.trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except FloatingPointError as error:
            raise RunError(f"Step {self.state.global_step + 1}: {error}. Earlier checkpoints are kept.") from error
        with self.saver.final_folder() as folder:
            self.trainer.save_model(str(folder))

    def _log_first_row(self) -> None:
        """Show one row's tokens, so that a wrong template or mask is seen before the time is spent."""
        row, display = self.objective.rows[0], Display(self.chat.tokenizer, LOGGED_TOKENS)
        parts = display.parts(self.objective.logged_tokens(row), self.objective.trains_tokens)
        lines = list(as_lines(parts, breaks=False))
        if len(lines) > LOGGED_LINES:
            kept = LOGGED_LINES - 1
            lines[kept:] = [f"  and {len(lines) - kept} more lines. `prefloop inspect` shows whole rows."]
        log.info("Row %s, as the model gets it:\n%s", on_one_line(str(row.id)), "\n".join(lines))

    def before_first_step(self) -> None:
        objective, step = self.objective, self.state.global_step
        warmup, steps = self.args.get_warmup_steps(self.state.max_steps), self.state.max_steps
        if 2 * warmup > steps:
            log.warning("The warm-up takes %d steps, and the run has %d. Lower trainer.warmup_steps.", warmup, steps)
        objective.prepare(self)
        if step:
            objective.load(self.saver.checkpoint(step))
        # On a CPU, a pass that is too large gets the process killed, and responses are seldom as long as they may be.
        if self.args.device.type == "cuda" and step < self.state.max_steps:
            rows = (objective.rows[index] for index in self.schedule.rows_reached(self.state.max_steps))
            largest = LargestPass.of(rows, objective.largest_group, self.config, shares_prompts(self.model))
            try_largest_pass(largest, partial(objective.forward, self.model), self.trainer, self.config)
        objective.precompute(self)

    def take_step(self) -> float:
        """Run the objective on the present step's rows, and return the mean loss of its updates."""
        self._step_losses, started, tokens_before = [], time.perf_counter(), self.state.num_input_tokens_seen
        self.objective.step(self, self.schedule.step(self.state.global_step))
        self._tokens_a_second = (self.state.num_input_tokens_seen - tokens_before) / (time.perf_counter() - started)
        return fmean(self._step_losses or [0])

    def accumulate(self, examples: Sequence[E], terms_of: Callable[[list[E]], Terms], packed: bool = True) -> None:
        """Make one update: backpropagate the sum of the examples' losses, and record their metrics.

        Every rank passes the same examples, and computes its share of them. `terms_of` divides by counts over all the
        examples, so that the gradient does not depend on how they are split. Without `packed`, each gets its own pass.
        """
        if self._step_losses:  # transformers applies a step's last gradient, and we apply the earlier ones.
            self.trainer.update_weights()

        # The ranks of a sequence-parallel group split each row, and count as one replica of the model.
        group_size = self.config.deepspeed.sequence_parallel
        replicas = ranks.count() // group_size
        replica, place_in_group = divmod(ranks.index(), group_size)
        groups, shared = [example.tokens for example in examples], shares_prompts(self.model)
        passes = deal_passes(groups, replicas, self.config.micro_batch_tokens if packed else None, shared)

        computed: list[tuple[list[E], Terms]] = []
        for number, shares in enumerate(passes, 1):
            batch = [examples[index] for index in shares[replica]]
            # Data parallelism averages the gradients over the replicas, and this weight turns that into a sum.
            weight = replicas if batch else 0
            # A rank that has run out of work must still join the pass's collectives, so it repeats a short example.
            batch = batch or [min(examples, key=lambda example: sum(example.tokens.lengths()))]
            terms = self.trainer.backward(partial(terms_of, batch), weight, is_last=number == len(passes))
            if weight and place_in_group == 0:
                computed.append((batch, {name: term.detach() for name, term in terms.items()}))

        results = [result for rank_results in ranks.gather(_by_example(computed)) for result in rank_results]
        self._stop_unless_finite(results)
        totals = {name: sum(terms[name] for _, terms in results) for name in results[0][1]}
        self.record(totals)
        self._step_losses.append(totals["loss"])
        self.state.num_input_tokens_seen += sum(tokens_computed([group], shared) for group in groups)

    def _stop_unless_finite(self, results: list[tuple[int | str, Metrics]]) -> None:
        if rows := [str(row) for row, terms in results if not torch.tensor(terms["loss"]).isfinite()]:
            raise FloatingPointError(f"the loss is not finite for row {', '.join(rows)}")
        if not self.trainer.gradient_is_finite():
            raise FloatingPointError(f"the gradient is not finite on rows {', '.join(str(row) for row, _ in results)}")

    def record(self, metrics: Metrics, is_total: bool = False) -> None:
        """Note metrics for the next log line, which gives their means, or for running totals their last values."""
        for name, value in metrics.items():
            self._recorded[name] = [value] if is_total else [*self._recorded[name], value]

    def progress_note(self) -> str:
        note = self.objective.progress_note({name: values[-1] for name, values in self._recorded.items()})
        return ", ".join(filter(None, [note, f"{self._tokens_a_second:,.0f} tokens a second"]))

    def step_logs(self, optimiser_logs: Metrics) -> Metrics:
        """A log line: what was recorded since the last, with the gradient's norm and the rate after any update."""
        recorded, self._recorded = self._recorded, defaultdict(list)
        means = {name: fmean(values) for name, values in recorded.items()}
        return optimiser_logs | means if "loss" in means else means

    def validation_logs(self) -> dict[str, Any]:
        return {f"eval_{name}": value for name, value in self.objective.validate(self).items()}

    @contextmanager
    def inference(self) -> Generator[None]:
        """Run models without gradients in this block, as often as a rank likes. Every rank must enter it."""
        self.trainer.release_weights()
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad(), sharding.weights_on_demand(), self.trainer.accelerator.autocast():
            yield
        self.model.train(was_training)


def sum_by_example(per_token: Tensor, batch: Sequence[Example]) -> Tensor:
    """From a value for each trained token of a pass, [tokens, ...], to each example's sum, [examples, ...]."""
    lengths = [sum(example.tokens.trained_lengths()) for example in batch]
    return torch.stack([part.sum(0) for part in per_token.split(lengths)])


def _by_example(passes: Sequence[tuple[Sequence[Example], Terms]]) -> list[tuple[int | str, Metrics]]:
    """Each example's id and terms. They leave the device in one copy after the last pass, so that no pass waits."""
    if not passes:
        return []
    names = list(passes[0][1])
    tables = [torch.stack([terms[name].float() for name in names], 1) for _, terms in passes]
    ids = [example.id for batch, _ in passes for example in batch]
    values = torch.cat(tables).tolist()
    return [(row, dict(zip(names, row_values, strict=True))) for row, row_values in zip(ids, values, strict=True)]
