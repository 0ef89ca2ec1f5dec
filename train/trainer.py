"""The `transformers.Trainer` that every job builds on: its steps are made of groups, packed by tokens."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments

from ..data.errors import RunError, UserError, first_line
from ..data.files import read_json, replacing, write_json
from ..data.progress import progress
from ..data.run_folder import RunFolder
from ..models.batching import pack, tokens_computed
from ..models.chat import Chat
from ..models.locations import Notes
from ..models.passes import TokenGroup, shares_prompts, unwrapped
from ..models.tiles import tile_mlps
from .checkpoints import check_resumable, complete_checkpoints, mark_complete, step_of
from .config import TrainConfig
from .schedule import Schedule, balance

CPU_TILE_TOKENS = 640  # Whole rows would fault in fresh pages of memory at every layer.


class Example(Protocol):
    @property
    def id(self) -> int | str: ...
    @property
    def tokens(self) -> TokenGroup: ...


E = TypeVar("E", bound=Example)
# For a micro-batch: the loss and other metrics, each as [groups] parts that sum to the step's figure over all ranks.
Terms = dict[str, Tensor]


class GroupTrainer(Trainer):
    """A subclass gives `train_on`, which takes one step's groups through `accumulate`."""

    model_wrapped: Any
    optimizer: Any

    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: TrainConfig, chat: Chat, run: RunFolder, size: int
    ) -> None:
        _accept_closures(model)
        tile = config.mlp_tile_tokens or (CPU_TILE_TOKENS if args.use_cpu and args.activation_checkpointing else None)
        tiled = tile and shares_prompts(model) and tile_mlps(model, tile)
        if config.mlp_tile_tokens and not tiled:
            raise UserError(f"mlp_tile_tokens: the MLPs of {config.model} cannot be tiled. Leave it unset")
        # The Trainer only checks that the data sets are there, and how long the first is.
        placeholder: Any = range(size)
        with _as_trainer_mistake():
            super().__init__(model, args, train_dataset=placeholder, eval_dataset=placeholder)
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.network, self.chat, self.run = model, chat, run
        self.schedule = Schedule(size, config.batch_size, config.seed)
        self.token_budget = config.micro_batch_tokens
        self._sharding = config.deepspeed.sharding(args.world_size)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._advance: Callable[..., None] | None = None

    def train_on(self, indices: list[int]) -> float:
        """Leave the gradients of one step in the model, and return its loss."""
        raise NotImplementedError

    def begin(self) -> None:
        """Called before the first step, when the model is on its device and any checkpoint is loaded."""

    def notes(self) -> Notes:
        raise NotImplementedError

    def fit(self) -> None:
        """Train, from the newest complete checkpoint if there is one, and save model/."""
        checkpoints = complete_checkpoints(self.run.path / "checkpoints")
        if checkpoints:
            check_resumable(checkpoints[-1], self._sharding)
        if self.is_world_process_zero():
            self.run.rewind(step_of(checkpoints[-1]) if checkpoints else 0)
        try:
            self.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)
        except FloatingPointError as error:
            raise RunError(f"Step {self.state.global_step + 1}: {error}") from error
        # Every rank takes part in saving, and the first one writes.
        with replacing(self.run.path / "model") if self.args.should_save else nullcontext(self.run.path) as folder:
            self.save_model(str(folder))
            (folder / "training_args.bin").unlink(missing_ok=True)

    def accumulate(self, examples: Sequence[E], terms_of: Callable[[list[E]], Terms]) -> float:
        """Backpropagate the sum of the examples' losses, record their metrics, and return that sum.

        Every rank passes the same examples, and computes its share of them.
        """
        shared, ranks = shares_prompts(self.network), self.args.world_size
        costs = [tokens_computed([example.tokens], shared) for example in examples]
        plans = [
            [
                [examples[share[i]] for i in batch]
                for batch in pack([examples[j].tokens for j in share], self.token_budget, shared)
            ]
            for share in balance(costs, ranks)
        ]
        own, passes = plans[self.args.process_index], max(map(len, plans))
        results: list[tuple[int | str, dict[str, float]]] = []
        for index in range(passes):
            # A rank that has run out of work still joins each pass's collectives, with a group of no weight.
            batch = own[index] if index < len(own) else [examples[costs.index(min(costs))]]
            terms = self._backward(functools.partial(terms_of, batch), ranks * (index < len(own)), index == passes - 1)
            if index < len(own):
                values = {name: term.tolist() for name, term in terms.items()}
                results += [(example.id, {name: values[name][i] for name in values}) for i, example in enumerate(batch)]
        results = gather_object(results)
        self._stop_unless_finite(results)
        totals = {name: sum(values[name] for _, values in results) for name in results[0][1]}
        self.record(totals)
        return totals["loss"]

    def update_weights(self) -> None:
        """An optimiser step within a step of the Trainer, which takes the last one itself."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def record(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def spread(self, costs: Sequence[int], work: Callable[[list[int]], list[Any]]) -> list[Any]:
        """`work`'s result for each index, on every rank. Each rank computes its share, without gradients."""
        own = balance(costs, self.args.world_size)[self.args.process_index]
        with torch.no_grad(), self.accelerator.autocast():
            results = dict(gather_object(list(zip(own, work(own), strict=True))))
        return [results[index] for index in range(len(costs))]

    def _backward(self, compute: Callable[[], Terms], weight: int, last: bool) -> Terms:
        # Data parallelism averages gradients over the ranks, and `weight` turns that into a sum.
        self.accelerator.gradient_state._set_sync_gradients(last)
        with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(self.model_wrapped):
            terms = self.model_wrapped(closure=compute)
            self.accelerator.backward(terms["loss"].sum() * weight)
        return terms

    def _stop_unless_finite(self, results: list[tuple[int | str, dict[str, float]]]) -> None:
        if rows := [str(row) for row, values in results if not torch.tensor(values["loss"]).isfinite()]:
            raise FloatingPointError(f"the loss is not finite for row {', '.join(rows)}. Earlier checkpoints are kept.")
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
            rows = ", ".join(str(row) for row, _ in results)
            raise FloatingPointError(f"the gradient is not finite on rows {rows}. Earlier checkpoints are kept.")

    # What follows overrides the Trainer.

    def get_train_dataloader(self) -> DataLoader:
        # One empty item for each step. Its own generator keeps it from drawing on the global one.
        steps: Any = range(self.schedule.steps_per_epoch)
        return DataLoader(steps, collate_fn=lambda _: {}, generator=torch.Generator())

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with _as_trainer_mistake():
            prepared = super()._prepare_for_training(*args, **kwargs)
        self.begin()
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # The last checkpoint may be the last step's.
            with progress("training", self.state.max_steps, self.state.global_step) as self._advance:
                super()._run_epoch(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(start_training := getattr(self.optimizer, "train", None)):
            start_training()
        loss = self.train_on(self.schedule.step(self.state.global_step))
        self.control.should_log |= self.state.global_step + 1 == self.state.max_steps
        if self._advance:
            self._advance(1, f"loss {loss:.4f}")
        return torch.tensor(loss, device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:
            return
        if "loss" in logs:
            if "loss" not in self._metrics:  # No update was made.
                logs = {}
            logs |= {name: fmean(values) for name, values in self._metrics.items()}
            self._metrics.clear()
        super().log(logs, start_time)
        if self.is_world_process_zero():
            self.run.log_metrics({"step": self.state.global_step} | logs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.is_deepspeed_enabled:
            return super().save_model(output_dir, _internal_call)
        from deepspeed.utils import safe_get_full_fp32_param

        # In mixed precision the model holds rounded copies, which have lost most small updates. Save the masters.
        masters: dict[Tensor, Tensor] = {}
        for parameter in self.network.parameters():
            master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
            if self.args.should_save and parameter.requires_grad:
                masters[parameter] = (parameter if master is None else master).detach().to("cpu", copy=True)
        weights = self.network.state_dict(keep_vars=True)
        self._save(output_dir, {key: masters.get(value, value.detach()) for key, value in weights.items()})

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if generation := getattr(unwrapped(self.network), "generation_config", None):
            generation.eos_token_id = sorted(self.chat.stop_ids)
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(str(output_dir))
            self.chat.save(folder, self.notes())
            if (config := folder / "config.json").is_file():  # It names the dtype of DeepSpeed's rounded copies.
                write_json(config, read_json(config) | {"dtype": "float32"})

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # Old checkpoints go only when every rank has finished the new one.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        super()._save_checkpoint(model, trial)
        self.args.save_total_limit = limit
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            folder = self.run.path / "checkpoints"
            mark_complete(folder / f"checkpoint-{self.state.global_step}", self._sharding)
            for old in complete_checkpoints(folder)[: -limit if limit else 0]:
                if str(old) != self.state.best_model_checkpoint:
                    shutil.rmtree(old)


@contextmanager
def _as_trainer_mistake() -> Generator[None]:
    """Some fields are checked only when they are used, such as an optimiser or a logger that is not installed."""
    try:
        yield
    except (ImportError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise UserError(f"trainer: {first_line(error)}") from error


def _accept_closures(model: nn.Module) -> None:
    """Let `model(closure=f)` run f as the model's forward.

    A micro-batch is then exactly one forward of the DDP or DeepSpeed engine around the model, whichever of its
    parts the loss needs.
    """
    stock = model.forward

    @functools.wraps(stock)
    def forward(*args: Any, closure: Callable[[], Terms] | None = None, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if closure is None else closure()

    model.forward = forward
