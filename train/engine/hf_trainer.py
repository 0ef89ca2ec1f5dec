"""`transformers.Trainer`, fitted to the engine. It keeps the optimiser, the schedule, checkpoints and DeepSpeed.

No other file overrides its private methods, and tests/train/test_engine.py fails when one of them changes.
"""

import logging
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments
from transformers.optimization import GreedyLR

from ...core import ranks
from ...core.errors import RunError, UserError, first_line
from ...core.progress import progress
from ...core.signals import on_sigterm
from ...models.loading import sharding
from ..checkpointing import checkpoints, resharding
from .config import TrainConfig
from .parallel import free_at_job_end
from .saving import Saver, trained_parameters, writing
from .schedule import Schedule

log = logging.getLogger(__name__)


class StepNotTaken(RunError):
    """What all ranks raise together when a step cannot begin its updates. The steps before it are then saved."""


class Hooks(Protocol):
    """What the trainer asks of the engine."""

    def before_first_step(self) -> None: ...
    def take_step(self) -> float: ...
    def progress_note(self) -> str: ...
    def step_logs(self, optimiser_logs: dict[str, float]) -> dict[str, float]: ...
    def validation_logs(self) -> dict[str, Any]: ...


class HfTrainer(Trainer):
    """To transformers, a step is one batch of one empty item. The engine deals, packs and accumulates by itself."""

    accelerator: Any
    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: TrainConfig,
        schedule: Schedule,
        saver: Saver,
        hooks: Hooks,
    ) -> None:
        args._n_gpu = min(args.n_gpu, 1)  # It would otherwise copy the model to every GPU that this process sees.
        ranks.wait()  # Reading the data may take one rank longer than a collective would wait.
        with _as_trainer_mistake():  # It only checks that the data sets are there, and how long the first is.
            rows: Any = range(schedule.size)
            super().__init__(model, args, train_dataset=rows, eval_dataset=rows)
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self._schedule, self._saver, self._hooks = schedule, saver, hooks
        self._layout = config.deepspeed.layout(ranks.count())
        # Old checkpoints go only when every rank has finished the new one, so the saver removes them.
        self._checkpoints_kept, args.save_total_limit = args.save_total_limit, None
        self._optimiser_order: Sequence[str] = ()
        self._while_stepping = ExitStack()
        self._advance_bar: Callable[..., None] | None = None
        self._got_sigterm = self._has_gradient = self._is_in_step = False
        self.has_loaded_best = False

    # Passes and updates, for the engine.

    def backward(self, compute: Callable[[], dict[str, Tensor]], weight: float, is_last: bool) -> dict[str, Tensor]:
        """Run `compute` as the model's forward, and add `weight` times the gradient of its `loss`.

        The ranks exchange their gradients in an update's last pass, after which DeepSpeed also applies them.
        """
        accelerator = self.accelerator
        accelerator.sync_gradients = is_last
        # LOMO updates during the backward pass.
        options = {"learning_rate": self._get_learning_rate()} if accelerator.has_lomo_optimizer else {}
        with nullcontext() if is_last or self.is_deepspeed_enabled else accelerator.no_sync(self.model_wrapped):
            terms = self.model_wrapped(closure=compute)
            accelerator.backward(terms["loss"].sum() * weight, **options)
        accelerator.sync_gradients = True
        self._has_gradient |= is_last
        return terms

    def update_weights(self) -> None:
        """Apply the gradient within a step. The learning rate stays, since it moves once a step."""
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(self.model_wrapped.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def gradient_is_finite(self) -> bool:
        if self.args.fp16:  # Loss scaling overflows now and then by design, and skips that update.
            return True
        if self.is_deepspeed_enabled:
            norm = float(self.model_wrapped.get_global_grad_norm() or 0)
            return self.model_wrapped.was_step_applied() and 0 <= norm < torch.inf
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def release_weights(self) -> None:
        """Free the weights that ZeRO-3 has kept or fetched ahead, before anything else gathers them."""
        if sharding.is_active():
            self.model_wrapped.empty_partition_cache()

    def is_told_to_stop(self) -> bool:
        """Whether any rank has had SIGTERM, at a time when `StepNotTaken` would save. Every rank must ask."""
        return self._is_in_step and not ranks.least(not self._got_sigterm)

    def _take_step(self) -> float:
        self._is_in_step = True
        try:
            with self._deepspeed_schedule_moving_once():
                return self._hooks.take_step()
        except StepNotTaken as error:
            self._stop_if_terminated()
            if self.state.global_step:
                self._save_checkpoint(self.model_wrapped, None)
                error.message += f"\nStep {self.state.global_step} is saved, and the same command goes on from it."
            raise
        finally:
            self._is_in_step = False

    @contextmanager
    def _deepspeed_schedule_moving_once(self) -> Generator[None]:
        """DeepSpeed would move a scheduler of its own JSON at each update, and a step may have several or none."""
        scheduler = self.model_wrapped.lr_scheduler if self.is_deepspeed_enabled else None
        if scheduler is None:
            yield
            return
        self.model_wrapped.lr_scheduler = None
        try:
            yield
        finally:
            self.model_wrapped.lr_scheduler = scheduler
        if not self._has_gradient or self.model_wrapped.was_step_applied():
            scheduler.step()

    def _skip_scaled_update(self) -> None:
        """Have fp16's loss scaler skip an update as it does after an overflow. It refuses one without gradients."""
        parameter = next(iter(trained_parameters(self.model).values()))
        parameter.grad = self.accelerator.scaler.scale(torch.full_like(parameter, torch.inf))

    def _start_stepping(self) -> Callable[..., None]:
        """Show the progress bar, and save on SIGTERM from now on. Before the first step, SIGTERM stops at once."""
        self._while_stepping.enter_context(on_sigterm(self._note_sigterm))
        return self._while_stepping.enter_context(progress("training", self.state.max_steps, self.state.global_step))

    def _stop_if_terminated(self) -> None:
        """Save and stop if any rank has had SIGTERM."""
        if not ranks.least(not self._got_sigterm):
            log.info("SIGTERM: saving step %d.", self.state.global_step)
            self._save_checkpoint(self.model_wrapped, None)
            raise KeyboardInterrupt

    def _note_sigterm(self) -> None:
        self._got_sigterm = True

    def _load_resharded(self, checkpoint: Path) -> None:
        """Resume from a checkpoint that other ranks, another ZeRO stage or other settings have written."""
        if isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR):
            message = "this schedule resumes only with the settings that saved it"
            raise UserError(message, key="trainer.lr_scheduler_type")
        sharded, wrapped = self.is_deepspeed_enabled, self.model_wrapped
        if sharded:
            self._load_from_checkpoint(str(checkpoint))
        state = resharding.saved_state(checkpoint, self._optimiser_order)
        optimizer = wrapped.optimizer if sharded else self.optimizer
        resharding.set_state(optimizer, trained_parameters(self.model), state, sharded)
        scheduler = (sharded and wrapped.lr_scheduler) or self.lr_scheduler
        steps = min(resharding.schedule_steps(checkpoint), self.state.global_step)  # DeepSpeed counts updates.
        with warnings.catch_warnings(action="ignore"):  # Of a schedule that moves before the optimiser has.
            for _ in range(steps):
                scheduler.step()
        if sharded:
            wrapped.global_steps = steps

    # Overrides of public methods.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._while_stepping:
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        # Its own generator keeps it from drawing on the global one.
        steps: Any = range(self._schedule.steps_per_epoch)
        return DataLoader(steps, collate_fn=lambda _: {}, generator=torch.Generator())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            optimizer = super().create_optimizer(*args, **kwargs)
            if critic := self._saver.critic:
                critic.arrange_groups(optimizer)
            names = {parameter: name for name, parameter in trained_parameters(self.model).items()}
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._optimiser_order = [names[parameter] for parameter in parameters]
        return self.optimizer

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._advance_bar = self._advance_bar or self._start_stepping()
        self._stop_if_terminated()
        model.train()
        if callable(start_training := getattr(self.optimizer, "train", None)):  # Schedule-free optimisers have modes.
            start_training()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        self._has_gradient = False
        loss = self._take_step()
        if self.accelerator.scaler and not self._has_gradient:
            self._skip_scaled_update()
        self.control.should_log |= self.state.global_step + 1 == self.state.max_steps
        self._advance_bar(1, self._hooks.progress_note())
        return torch.tensor(float(loss), device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:
            return
        if "loss" in logs:
            logs = self._hooks.step_logs(logs)
        self.state.epoch = self.state.global_step / self._schedule.steps_per_epoch
        super().log(logs, start_time)
        if ranks.is_first():
            self._saver.run.log_metrics({"step": self.state.global_step} | logs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = self._hooks.validation_logs()
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.release_weights()
        self._saver.save_weights(Path(str(output_dir)), has_masters=self.is_deepspeed_enabled)

    # Overrides of private methods.

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        if self.state.global_step > max_steps:
            message = f"is at step {self.state.global_step}, and this run has only {max_steps}"
            raise UserError(message, key="resume_from")
        checkpoint = resume_from_checkpoint
        as_it_is = not checkpoint or checkpoints.loads_as_it_is(Path(checkpoint), self._layout)
        with _as_trainer_mistake():
            prepared = super()._prepare_for_training(max_steps, train_dataloader, checkpoint if as_it_is else None)
            if not as_it_is:
                self._load_resharded(Path(checkpoint))
        self.state.compute_steps(self.args, max_steps)  # The checkpoint's state has its own intervals of saving.
        if self.is_deepspeed_enabled:
            free_at_job_end(self.model_wrapped)
        self._hooks.before_first_step()
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # The newest checkpoint may be that of the last step, or of a stop.
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            super()._run_epoch(*args, **kwargs)
            self._stop_if_terminated()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        checkpoint = self._saver.checkpoint(self.state.global_step)
        with writing(checkpoint):
            if ranks.from_first(checkpoints.is_complete(checkpoint)):  # At a step's end, and again at its epoch's.
                self._saver.note_if_best(checkpoint, self.state)
                return
            super()._save_checkpoint(model, trial)
            self._saver.complete(checkpoint, self._layout, self._checkpoints_kept, self.state.best_global_step)
        ranks.wait()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.release_weights()
        self._saver.load_weights(Path(resume_from_checkpoint), has_masters=self.is_deepspeed_enabled)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
        self.has_loaded_best = True


@contextmanager
def _as_trainer_mistake() -> Generator[None]:
    """Name the key `trainer` in the errors of fields that are checked only when used, such as a missing optimiser."""
    try:
        yield
    except (ImportError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise UserError(first_line(error), key="trainer") from error
