"""A trainer's checkpoints: whole or absent, written on SIGTERM too, and taken up by any number of ranks."""

import logging
import shutil
import warnings
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import Trainer
from transformers.optimization import GreedyLR

from ...core import ranks
from ...core.errors import RunError, UserError, first_line
from ...core.files import flush, read_json, replacing, write_json
from ...core.run_folder import RunFolder
from ...core.signals import on_sigterm
from ...models.chat.template import ChatTemplate
from ...models.loading import sharding
from ...models.loading.locations import ModelMetadata
from ...models.passes import unwrapped
from . import checkpoints, resharding
from .config import TrainConfig
from .schedule import Schedule

log = logging.getLogger(__name__)


class SavingTrainer(Trainer):
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any
    network: nn.Module
    chat: ChatTemplate
    run: RunFolder
    schedule: Schedule
    settings: TrainConfig
    _order: Sequence[str] = ()
    _stepping = _terminated = False

    def saved_notes(self) -> ModelMetadata:
        raise NotImplementedError

    def save_own_state(self, checkpoint: Path) -> None:
        """What `begin` needs of a checkpoint, beyond the weights and the optimiser. The first rank calls it."""

    def arrange_groups(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimiser's groups of parameters."""

    def saved_weights(self, checkpoint: Path) -> dict[str, Tensor]:
        return resharding.saved_weights(checkpoint, self.network)

    def checkpoint(self, step: int) -> Path:
        return self.run.path / "checkpoints" / f"checkpoint-{step}"

    def trained(self) -> dict[str, Any]:
        return {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}

    def release_weights(self) -> None:
        """Those that ZeRO-3's engine has kept or fetched ahead, before anything else gathers them."""
        if sharding.is_active():
            self.model_wrapped.empty_partition_cache()

    def fit(self) -> None:
        """Train, from the newest complete checkpoint if there is one, and save model/."""
        newest = ranks.gather(self._newest_checkpoint() if ranks.is_first() else None)[0]
        start = "the start" if newest is None else f"the checkpoint of step {newest}"
        sharding_note = f", under ZeRO-{self.settings.deepspeed.zero()['stage']}" if self.is_deepspeed_enabled else ""
        where = "one process" if ranks.count() == 1 else f"{ranks.count()} processes"
        log.info("Training from %s, in %s%s.", start, where, sharding_note)
        if warning := self.settings.idle_warning():
            log.warning(warning)
        try:
            self.train(resume_from_checkpoint=None if newest is None else str(self.checkpoint(newest)))
        except FloatingPointError as error:
            raise RunError(f"Step {self.state.global_step + 1}: {error}") from error
        # Every rank takes part in saving, and the first one writes.
        final = self.run.path / "model"
        with _writing(final), replacing(final) if ranks.is_first() else nullcontext(self.run.path) as folder:
            self.save_model(str(folder))
            (folder / "training_args.bin").unlink(missing_ok=True)

    def _newest_checkpoint(self) -> int | None:
        folder = self.run.path / "checkpoints"
        checkpoints.remove_incomplete(folder)
        if self.settings.resume_from and not checkpoints.complete_checkpoints(folder):
            checkpoints.adopt(self.settings.resume_from, self.run)
        step = max(map(checkpoints.step_of, checkpoints.complete_checkpoints(folder)), default=None)
        self.run.rewind(step or 0)
        return step

    def _note_sigterm(self) -> None:
        self._terminated = True

    def _stop_if_terminated(self) -> None:
        """One rank's signal is enough."""
        if not ranks.least(not self._terminated):
            log.info("SIGTERM: saving step %d.", self.state.global_step)
            self._save_checkpoint(self.model_wrapped, None)
            raise KeyboardInterrupt

    def _take_up(self, checkpoint: Path) -> None:
        """A checkpoint of another layout, or of other settings."""
        if isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR):
            raise UserError(
                "this schedule resumes only with the settings that saved it", key="trainer.lr_scheduler_type"
            )
        sharded, engine = self.is_deepspeed_enabled, self.model_wrapped
        if sharded:
            self._load_from_checkpoint(str(checkpoint))
        state = resharding.saved_state(checkpoint, self._order)
        resharding.set_state(engine.optimizer if sharded else self.optimizer, self.trained(), state, sharded)
        schedule, steps = (sharded and engine.lr_scheduler) or self.lr_scheduler, resharding.schedule_steps(checkpoint)
        with warnings.catch_warnings(action="ignore"):  # Of a schedule that moves before the optimiser has.
            for _ in range(steps):
                schedule.step()
        if sharded:
            engine.global_steps = steps

    # What follows overrides the Trainer.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._layout = self.settings.deepspeed.layout(ranks.count())
        # Old checkpoints go only when every rank has finished the new one.
        self._limit, self.args.save_total_limit = self.args.save_total_limit, None
        with ExitStack() as self._until_trained:
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            self.arrange_groups(optimizer := super().create_optimizer(*args, **kwargs))
            names = {parameter: name for name, parameter in self.trained().items()}
            self._order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        return self.optimizer

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        newest = resume_from_checkpoint
        as_it_is = not newest or checkpoints.loads_as_it_is(Path(newest), self._layout)
        if self.state.global_step > max_steps:
            raise UserError(
                f"is at step {self.state.global_step}, and this run has only {max_steps}", key="resume_from"
            )
        prepared = super()._prepare_for_training(max_steps, train_dataloader, newest if as_it_is else None)
        if not as_it_is:
            self._take_up(Path(newest))
        self.state.compute_steps(self.args, max_steps)  # The checkpoint's state has its own intervals of saving.
        return prepared

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.release_weights()
        weights = self.saved_weights(Path(resume_from_checkpoint))
        resharding.set_weights(self.trained(), weights, self.is_deepspeed_enabled)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self._stepping:  # Before the first step there is nothing to save, and SIGTERM interrupts at once.
            self._stepping = True
            self._until_trained.enter_context(on_sigterm(self._note_sigterm))
        super()._run_epoch(*args, **kwargs)
        self._stop_if_terminated()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.state.global_step % self.schedule.steps_per_epoch:  # What is due at an epoch's end comes first.
            self._stop_if_terminated()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.is_deepspeed_enabled:
            self._save(output_dir, self._whole_weights())
        else:
            super().save_model(output_dir, _internal_call)
        ranks.wait()

    def _whole_weights(self) -> dict[str, Tensor]:
        """On the first rank. In mixed precision the model holds rounded copies, which have lost most small updates."""
        from deepspeed.utils import safe_get_full_fp32_param

        self.release_weights()
        whole: dict[Tensor, Tensor] = {}
        wanted = _saved_parameters(self.network)
        for parameter in self.network.parameters():
            if parameter in wanted:
                master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
                with sharding.changing([parameter] if master is None else []):
                    if ranks.is_first():
                        whole[parameter] = (parameter if master is None else master).detach().to("cpu", copy=True)
        weights: dict[str, Tensor] = self.network.state_dict(keep_vars=True)
        return {key: whole.get(own, own.detach()) for key, own in weights.items()}

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if generation := getattr(unwrapped(self.network), "generation_config", None):
            generation.eos_token_id = sorted(self.chat.stop_ids)
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(str(output_dir))
            self.chat.save(folder, self.saved_notes())
            if (config := folder / "config.json").is_file():  # It names the dtype of DeepSpeed's rounded copies.
                write_json(config, read_json(config) | {"dtype": "float32"})

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        checkpoint = self.checkpoint(self.state.global_step)
        with _writing(checkpoint):
            if ranks.gather((checkpoint / checkpoints.MARKER).exists())[0]:
                self._note_if_best(checkpoint)
                return
            super()._save_checkpoint(model, trial)
            ranks.wait()
            if self.is_local_process_zero():
                flush(checkpoint)
            ranks.wait()
            if ranks.is_first():
                self.save_own_state(checkpoint)
                checkpoints.mark_complete(checkpoint, self._layout)
                for old in checkpoints.complete_checkpoints(checkpoint.parent)[: -self._limit if self._limit else 0]:
                    if checkpoints.step_of(old) != self.state.best_global_step:
                        checkpoints.remove(old)
        ranks.wait()

    def _note_if_best(self, checkpoint: Path) -> None:
        """A step may be saved at its own end and again at its epoch's. Its files stay whole in between."""
        if self.state.best_global_step == self.state.global_step:
            self.state.best_model_checkpoint = str(checkpoint)
            if ranks.is_first():
                with replacing(checkpoint / checkpoints.STATE_FILE) as file:
                    self.state.save_to_json(str(file))


def _saved_parameters(model: nn.Module) -> set[Any]:
    """Of its base, peft saves the embeddings and the head where either has an adapter."""
    if not isinstance(model, PeftModel):
        return set(model.parameters())
    ends = list(filter(None, (unwrapped(model).get_input_embeddings(), unwrapped(model).get_output_embeddings())))
    ends = ends if any(isinstance(end, BaseTunerLayer) for end in ends) else []
    return {own for own in model.parameters() if own.requires_grad} | {own for end in ends for own in end.parameters()}


@contextmanager
def _writing(folder: Path) -> Generator[None]:
    """torch and safetensors report a full disk with errors of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # The source of torch's writer.
            raise
        free = shutil.disk_usage(folder.parents[1]).free / 2**30
        for partial in (folder.with_name(f".{folder.name}.partial"), folder):
            if not (partial / checkpoints.MARKER).exists():
                shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"{folder} could not be written, with {free:.1f} GiB free on its disk: {first_line(error)}. "
            "Earlier checkpoints are whole, and the same command goes on from the newest."
        ) from error
