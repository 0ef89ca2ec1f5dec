"""What every trainer adds to `transformers.Trainer`: a run folder, work shared over the ranks, and a stop at a NaN."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from ...core import ranks
from ...core.errors import UserError, first_line
from ...core.files import read_jsonl
from ...core.progress import progress
from ...core.run_folder import RunFolder
from ...core.store import in_chunks
from ...models.batching import infer, tokens_computed
from ...models.chat.template import ChatTemplate
from ...models.kernels.tiles import tile_mlps
from ...models.loading import sharding
from ...models.loading.locations import ModelMetadata, base_fingerprint
from ...models.loading.reference import Reference
from ...models.passes import TokenGroup, shares_prompts, unwrapped
from ...models.sampling.rollouts import OwnSampler, RolloutSource
from ...models.verification import SHARING_ARCHITECTURES
from ...rewards.interface import GROUPS_PER_CHUNK
from ...stats.intervals import Estimate, mean
from ..dry_run.memory import OPTIMISER_BYTES
from .config import TrainConfig
from .parallel import discard, fetch_as_one, job_end
from .recomputation import Recomputation
from .saving import SavingTrainer
from .schedule import Schedule, balance
from .tokenised import Tokenised
from .trial import LargestPass, failing_early, run_trial

CPU_TILE_TOKENS = 640  # Whole rows would fault in fresh pages of memory at every layer.


class RunTrainer(SavingTrainer):
    reference: Reference | None = None
    """Where a trainer holds one."""
    frozen_steps = 0
    """The first steps, which leave the policy as it started."""
    step_ids: Sequence[int | str] = ()
    """Of the present step's rows, where TRL makes the passes."""
    _step_loss = 0.0

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: TrainConfig,
        chat: ChatTemplate,
        run: RunFolder,
        size: int,
        **parts: Any,
    ) -> None:
        """`size` is the number of training groups, and `parts` go to the Trainer."""
        tile = config.mlp_tile_tokens or (CPU_TILE_TOKENS if args.use_cpu and args.activation_checkpointing else None)
        known = shares_prompts(model) or unwrapped(model).config.model_type in SHARING_ARCHITECTURES
        # Under ZeRO, gradients must come in one order on all ranks, and a tiled MLP's come in another.
        tiled = tile and known and tile_mlps(model, tile, always=bool(args.deepspeed))
        if config.mlp_tile_tokens and not tiled:
            raise UserError(f"the MLPs of {config.model} cannot be tiled. Leave it unset", key="mlp_tile_tokens")
        if sharding.is_active():
            fetch_as_one(model)
            sharding.register(model)
        ranks.wait()  # Reading the data may take one rank longer than a collective would wait.
        with _as_trainer_mistake():
            super().__init__(model, args=args, **parts)
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.network, self.chat, self.run, self.settings = model, chat, run, config
        self.schedule = Schedule(size, config.batch_size, config.seed)
        self.token_budget = config.micro_batch_tokens
        self._base = base_fingerprint(chat.name) if isinstance(model, PeftModel) else None
        self._advance: Callable[..., None] | None = None
        self._recorded: dict[str, list[float]] = defaultdict(list)

    @cached_property
    def source(self) -> RolloutSource:
        return OwnSampler(self.network, self.chat.stop_ids)

    def begin(self) -> None:
        """Called before the first step, when the model is on its device and any checkpoint is loaded."""

    def precompute(self) -> None:
        """Called after `begin` and the trial, for long work that the first step needs."""

    def largest_pass(self) -> LargestPass:
        """The training pass that may take most memory."""
        raise NotImplementedError

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        """From a forward pass through `model_wrapped` that takes as much memory as one in training."""
        raise NotImplementedError

    def rows_reached(self) -> list[int]:
        """The indices of the groups that some step gets."""
        steps = range(min(self.state.max_steps, self.schedule.steps_per_epoch))
        return [index for step in steps for index in self.schedule.step(step)]

    def longest_rows(self, rows: Sequence[Tokenised], count: int) -> list[Tokenised]:
        """Of the training `rows`, among those that some step gets."""
        shared, reached = shares_prompts(self.network), (rows[index] for index in self.rows_reached())
        return heapq.nlargest(count, reached, key=lambda row: tokens_computed([row.tokens], shared))

    def _try_largest_pass(self) -> None:
        """Stop now if it does not fit the GPU, and learn how much room is left for activations."""
        largest, shared, device = self.largest_pass(), shares_prompts(self.network), self.args.device
        tokens, team = tokens_computed(largest.groups, shared), self.settings.deepspeed.sequence_parallel
        with failing_early(largest, tokens):
            _optimisers_room = torch.empty(self._optimiser_bytes_to_come(), dtype=torch.uint8, device=device)
        trial_bytes = run_trial(largest, tokens, self._train_without_effect, device)
        # Eager attention keeps weights that grow with the square of the length, which a short probe would miss.
        is_linear = shared or unwrapped(self.network).config._attn_implementation == "sdpa"
        # Under ZeRO-3, a layer that keeps its activations may keep its gathered weights with them.
        if is_linear and not self.settings.sets_checkpointing and not sharding.is_active():
            recomputation = Recomputation(self.network, -(-tokens // team), trial_bytes)
            recomputation.probe(self._train_without_effect, team)
            if self.is_deepspeed_enabled:
                recomputation.decide_once(-(-max(tokens, self.token_budget) // team))
            else:
                recomputation.decide_for_each_pass()

    def _train_without_effect(self, groups: Sequence[TokenGroup]) -> None:
        """A pass as in the middle of a step, with weight zero. DeepSpeed adds its zeros to the first gradient."""
        self.model_wrapped.train()
        if not self.is_deepspeed_enabled and self.schedule.batch_size > ranks.count():
            for parameter in self.trained().values():  # A step's later passes find those of the earlier ones.
                parameter.grad = torch.zeros_like(parameter)
        self.accelerator.gradient_state._set_sync_gradients(False)
        with nullcontext() if self.is_deepspeed_enabled else self.accelerator.no_sync(self.model_wrapped):
            self.accelerator.backward(self.trial_output(groups).sum() * 0)
        self.accelerator.gradient_state._set_sync_gradients(True)
        if not self.is_deepspeed_enabled:
            self.network.zero_grad()

    def _optimiser_bytes_to_come(self) -> int:
        """What its first step will take of the device, for moments that do not exist yet."""
        optimizer, zero = self.optimizer, self.settings.deepspeed.zero()
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if optimizer.state or (zero.get("offload_optimizer") or {}).get("device", "none") != "none":
            return 0
        trained = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in self.trained().values())
        moments = next(size for name, size in OPTIMISER_BYTES.items() if name in self.args.optim)
        return moments * trained // (ranks.count() if zero["stage"] else 1)

    def notes(self) -> ModelMetadata:
        raise NotImplementedError

    def saved_notes(self) -> ModelMetadata:
        return self.notes().model_copy(update={"base_fingerprint": self._base})

    @contextmanager
    def reference_named(self, name: str) -> Generator[Reference]:
        """The one that the trainer holds, or else one that is loaded for this block alone."""
        reference = self.reference or Reference(name, self.network, self.chat)
        yield reference
        if reference is not self.reference:
            reference.release()

    @contextmanager
    def inference(self) -> Generator[None]:
        """Every rank enters, and may then run the models without gradients as often as it likes."""
        self.release_weights()
        with torch.no_grad(), sharding.weights_on_demand(), self.accelerator.autocast():
            yield

    def spread(self, costs: Sequence[int], work: Callable[[list[int]], list[Any]]) -> list[Any]:
        """`work`'s result for each index, on every rank. Each rank computes its share, without gradients."""
        own = balance(costs, self.args.world_size)[self.args.process_index]
        with self.inference():
            found = ranks.pausable(lambda: list(zip(own, work(own), strict=True)))
        results = dict(chain.from_iterable(ranks.gather_unless_paused(found)))
        return [results[index] for index in range(len(costs))]

    def over_groups(
        self, label: str, groups: Sequence[Tokenised], numbers: Callable[[list[TokenGroup]], list[list[float]]]
    ) -> list[list[float]]:
        """The `numbers` of each group's responses, computed by all ranks together."""

        def work(indices: list[int]) -> list[list[float]]:
            results = []
            with progress(label, len(indices)) as advance:
                for chunk in in_chunks(indices, GROUPS_PER_CHUNK):
                    results += numbers([groups[index].tokens for index in chunk])
                    advance(len(chunk))
            return results

        return self.spread([sum(group.tokens.lengths()) for group in groups], work)

    def numbers(self, model: nn.Module, compute: Callable, groups: Sequence[TokenGroup]) -> list[list[float]]:
        """`compute`'s number for each response."""
        return [list(map(float, values)) for values in infer(model, groups, compute, self.token_budget)]

    def check_gradient(self, ids: Sequence[int | str]) -> None:
        """After a step's last backward pass. `ids` are those of its rows."""
        if self.args.fp16:  # Loss scaling overflows now and then by design, and skips that step.
            return
        if self.is_deepspeed_enabled:
            engine: Any = self.model_wrapped
            norm = float(engine.get_global_grad_norm() or 0)
            finite = not getattr(engine.optimizer, "overflow", False) and 0 <= norm < torch.inf
        else:
            gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
            finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        if not finite:
            rows = ", ".join(map(str, ids))
            raise FloatingPointError(f"the gradient is not finite on rows {rows}. Earlier checkpoints are kept.")

    def record(self, metrics: dict[str, float]) -> None:
        """Their means are logged with the loss."""
        for name, value in metrics.items():
            self._recorded[name].append(value)

    def with_recorded(self, logs: dict[str, float]) -> dict[str, float]:
        recorded, self._recorded = self._recorded, defaultdict(list)
        return logs | {name: fmean(values) for name, values in recorded.items()}

    def end_step(self, loss: float) -> None:
        self.control.should_log |= self.state.global_step + 1 == self.state.max_steps
        if self._advance:
            self._advance(1, self.progress_note(loss))

    def progress_note(self, loss: float) -> str:
        return f"loss {loss:.4f}"

    def last_steps(self, *names: str) -> dict[str, Any]:
        """For a summary: the means of these metrics over the last quarter of training."""
        logged = [row for row in read_jsonl(self.run.path / "metrics.jsonl") if "loss" in row]
        last = logged[-max(2, len(logged) // 4) :]
        return (
            {"last_steps": {name: mean([row[name] for row in last if name in row]) for name in names}} if logged else {}
        )

    def report_validation(
        self, name: str, estimate: Estimate, others: dict[str, Any] | None = None
    ) -> dict[str, float]:
        """What `evaluate` ends with."""
        ends = {f"eval_{name}_{end}": estimate[end] for end in ("low", "high")}
        metrics: dict[str, Any] = {f"eval_{name}": estimate["value"]} | ends | (others or {})
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    # What follows overrides the Trainer.

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with _as_trainer_mistake():
            prepared = super()._prepare_for_training(*args, **kwargs)
        if self.is_deepspeed_enabled:
            job_end.callback(discard, self.model_wrapped)
        self.begin()
        # On a CPU, a pass that is too large gets the process killed, and responses are seldom as long as they may be.
        if self.args.device.type == "cuda" and self.state.global_step < self.state.max_steps:
            self._try_largest_pass()
        self.precompute()
        return prepared

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self._step_loss += float(loss)
        if self.accelerator.sync_gradients:
            self.check_gradient(self.step_ids)
            self.end_step(self._step_loss)
            self._step_loss = 0.0
        return loss

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # The newest checkpoint may be that of the last step, or of a stop.
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            with progress("training", self.state.max_steps, self.state.global_step) as self._advance:
                super()._run_epoch(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:
            return
        if "loss" in logs:
            logs = self.with_recorded(logs)
        self.state.epoch = self.state.global_step / self.schedule.steps_per_epoch  # It would count a rank's passes.
        super().log(logs, start_time)
        if self.is_world_process_zero():
            self.run.log_metrics({"step": self.state.global_step} | logs)


@contextmanager
def _as_trainer_mistake() -> Generator[None]:
    """Some fields are checked only when they are used, such as an optimiser or a logger that is not installed."""
    try:
        yield
    except (ImportError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise UserError(f"{first_line(error)}", key="trainer") from error
