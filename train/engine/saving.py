"""Writing and reading a model's weights, for checkpoints and for model/. Both appear whole or not at all."""

import os
import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import GenerationConfig, TrainerState

from ...core import ranks
from ...core.context import current_context
from ...core.errors import RunError, first_line
from ...core.files import flush, read_json, replacing, write_json
from ...core.run_folder import RunFolder
from ...models.chat.template import ChatTemplate
from ...models.loading import sharding
from ...models.loading.form import Form
from ...models.loading.locations import ModelMetadata, base_fingerprint
from ...models.passes import unwrapped
from ..checkpointing import checkpoints, resharding

GOES_ON = "Earlier checkpoints are whole, and the same command goes on from the newest."


class SecondModel(Protocol):
    """A module that trains beside the model and is saved in a file of its own, as PPO's critic is."""

    name: str
    module: Any

    def arrange_groups(self, optimizer: torch.optim.Optimizer) -> None:
        """Give its parameters their own groups in a new optimiser, if they need any."""

    def save(self, weights: dict[str, Tensor], folder: Path, is_checkpoint: bool) -> None:
        """Write its part of the weights of both models."""

    def saved(self, folder: Path) -> dict[str, Tensor]:
        """Its saved weights, by the names that they have as part of the model."""
        ...


class Saver:
    """Every rank takes part in saving, and the first one writes."""

    def __init__(
        self,
        model: Any,
        chat: ChatTemplate,
        run: RunFolder,
        metadata: ModelMetadata,
        critic: SecondModel | None,
        save_objective: Callable[[Path], None],
    ) -> None:
        self.run, self.critic = run, critic
        self._model, self._chat, self._save_objective = model, chat, save_objective
        base = base_fingerprint(chat.name) if isinstance(model, PeftModel) else None
        # A run that was begun in an earlier format goes on in it.
        version = current_context().model_format or metadata.format_version
        facts = {"base_fingerprint": base, "format_version": version, **Form.of(model).changes()}
        self.metadata = metadata.model_copy(update=facts)
        self._folder = run.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def newest_checkpoint(self, resume_from: str | None) -> Path | None:
        """The checkpoint to go on from. Unfinished ones are removed, and the run's logs are cut back to it."""
        step = None
        if ranks.is_first():
            checkpoints.remove_incomplete(self._folder)
            if resume_from and not checkpoints.complete_checkpoints(self._folder):
                checkpoints.adopt(resume_from, self.run)
            step = max(map(checkpoints.step_of, checkpoints.complete_checkpoints(self._folder)), default=None)
            self.run.rewind(step or 0)
        step = ranks.from_first(step)
        return None if step is None else self.checkpoint(step)

    def save_weights(self, folder: Path, has_masters: bool) -> None:
        """Write a folder that transformers or peft loads. DeepSpeed's `masters` are the fp32 weights."""
        weights = _copied_weights(self._model, True) if has_masters else self._model.state_dict()
        if ranks.is_first():
            self._write(weights, folder)
        ranks.wait()

    def policy_weights(self, has_masters: bool, dtype: torch.dtype) -> dict[str, Tensor]:
        """The state dict without any critic, on the first rank, with its matrices in this dtype."""
        return self._without_critic(_copied_weights(self._model, has_masters, dtype))

    def write_policy(self, weights: dict[str, Tensor], folder: Path, **options: Any) -> None:
        """Write only these weights and their config. `options` are those of `save_pretrained`."""
        if self.critic:
            delattr(self._model, self.critic.name)
        self._model.save_pretrained(folder, state_dict=weights, **options)
        if self.critic:
            self._model.add_module(self.critic.name, self.critic.module)

    def _without_critic(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        critics = (f"{self.critic.name}.",) if self.critic else ()
        return {key: weight for key, weight in weights.items() if not key.startswith(critics)}

    def _write(self, weights: dict[str, Tensor], folder: Path) -> None:
        model, critic = self._model, self.critic
        if generation := getattr(unwrapped(model), "generation_config", None):
            generation.eos_token_id = sorted(self._chat.stop_ids)
        self.write_policy(self._without_critic(weights), folder)
        if critic:
            critic.save(weights, folder, is_checkpoint=folder.parent == self._folder)
        if generation and isinstance(model, PeftModel):  # Its base may not stop where the template ends a turn.
            GenerationConfig(eos_token_id=generation.eos_token_id).save_pretrained(folder)
        self._chat.save(folder, self.metadata)
        if (config := folder / "config.json").is_file():  # It names the dtype of DeepSpeed's rounded copies.
            write_json(config, read_json(config) | {"dtype": "float32"})

    def load_weights(self, checkpoint: Path, has_masters: bool) -> None:
        weights = resharding.saved_weights(checkpoint, self._model)
        if self.critic:
            weights |= self.critic.saved(checkpoint)
        resharding.set_weights(trained_parameters(self._model), weights, has_masters)

    def complete(self, checkpoint: Path, layout: str, kept: int | None, best_step: int | None) -> None:
        """Mark a checkpoint as whole once all ranks have written it. Then keep only the newest ones and the best."""
        ranks.wait()
        if os.environ.get("LOCAL_RANK", "0") == "0":  # Each node has its own cache of the disk.
            flush(checkpoint)
        ranks.wait()
        if not ranks.is_first():
            return
        self._save_objective(checkpoint)
        checkpoints.mark_complete(checkpoint, layout)
        for old in checkpoints.complete_checkpoints(self._folder)[:-kept] if kept else []:
            if checkpoints.step_of(old) != best_step:
                checkpoints.remove(old)

    def note_if_best(self, checkpoint: Path, state: TrainerState) -> None:
        """Update a whole checkpoint that has turned out to be the best. Its files stay whole meanwhile."""
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
            if ranks.is_first():
                with replacing(checkpoint / checkpoints.STATE_FILE) as file:
                    state.save_to_json(str(file))

    @contextmanager
    def final_folder(self) -> Generator[Path]:
        """Yields a folder to write, which becomes model/ when the block ends."""
        final = self.run.path / "model"
        with writing(final), replacing(final) if ranks.is_first() else nullcontext(final) as folder:
            yield folder


def trained_parameters(model: nn.Module) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _copied_weights(model: nn.Module, has_masters: bool, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """The state dict in main memory, on the first rank. `dtype` is that of its matrices.

    Under DeepSpeed it comes from the fp32 masters. The model's own copies are rounded, and have lost small updates.
    """
    whole: dict[Tensor, Tensor] = {}
    wanted = _saved_parameters(model)
    for parameter in model.parameters():
        if parameter in wanted:
            master = _master_of(parameter) if has_masters and parameter.requires_grad else None
            with sharding.changing([parameter] if master is None else []):
                if ranks.is_first():
                    weight = (parameter if master is None else master).detach()
                    whole[parameter] = weight.to("cpu", dtype if weight.ndim > 1 else None, copy=True)
    weights: dict[str, Tensor] = model.state_dict(keep_vars=True)
    return {key: whole.get(weight, weight.detach()) for key, weight in weights.items()}


def _master_of(parameter: Tensor) -> Tensor | None:
    from deepspeed.utils import safe_get_full_fp32_param

    return safe_get_full_fp32_param(parameter)


def _saved_parameters(model: nn.Module) -> set[Any]:
    """Those that reach the files. Of its base, peft saves the embeddings and the head where either has an adapter."""
    if not isinstance(model, PeftModel):
        return set(model.parameters())
    saved = set(trained_parameters(model).values())
    ends = list(filter(None, (unwrapped(model).get_input_embeddings(), unwrapped(model).get_output_embeddings())))
    if any(isinstance(end, BaseTunerLayer) for end in ends):
        saved.update(parameter for end in ends for parameter in end.parameters())
    return saved


@contextmanager
def writing(folder: Path, advice: str = GOES_ON) -> Generator[None]:
    """Turn a failed write into a message, and remove its remains. torch and safetensors have errors of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # The source of torch's writer.
            raise
        free = shutil.disk_usage(next(filter(Path.exists, folder.absolute().parents))).free / 2**30
        for partial in (folder.with_name(f".{folder.name}.partial"), folder):
            if not checkpoints.is_complete(partial):
                shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"{folder} could not be written, with {free:.1f} GiB free on its disk: {first_line(error)}. {advice}"
        ) from error
