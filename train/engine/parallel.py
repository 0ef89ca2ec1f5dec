"""The `deepspeed` key, and what a job under it must set up and take down."""

import importlib.util
import json
import os
import warnings
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator
from torch import nn

from ...core.config import Config
from ...core.context import changed_context, current_context
from ...core.errors import UserError, first_line, under_key
from ...core.files import read_text
from ...models.kernels.tiles import mlps_of
from ...models.loading import sharding
from ...models.passes import unwrapped
from ...models.private import of_deepspeed, of_transformers

DEFAULTS = {
    # `auto` takes the value of the matching `trainer` key.
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
# Otherwise accelerate would put DeepSpeed's Adam in the place of whatever optimiser is offloaded.
KEEP_OPTIMISER = {"zero_force_ds_cpu_optimizer": False}
# In bf16, a pass's gradient is lost beside a sum 256 times its size. Below stage 2, DeepSpeed would refuse this setting
# or change the format of its checkpoints.
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
# The trainer packs and accumulates by itself, so to DeepSpeed a step is one batch of one.
BATCH_KEYS = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}
# Each of these would regroup the ranks, whose shares of a step the trainer has already dealt.
REGROUPING = ("tensor_parallel", "pipeline", "sequence_parallel_size", "data_parallel_size", "expert_parallel")
IN_MAIN_MEMORY = {"device": "cpu", "pin_memory": True}
PRESETS = {
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "zero3_offload": {"stage": 3, "offload_optimizer": IN_MAIN_MEMORY, "offload_param": IN_MAIN_MEMORY},
}


class DeepSpeedConfig(Config):
    kind: Literal["none", "zero2", "zero3", "zero3_offload"] = "none"
    """`zero2` shards the optimiser and the gradients, `zero3` also the weights, and offloading moves all to RAM."""
    config: str | None = None
    """Your own DeepSpeed JSON, in place of a preset."""
    sequence_parallel: int = Field(default=1, ge=1)
    """For `dpo` and `rm`: this many processes split each row between them."""
    gather_share: float = Field(default=0.5, ge=0, le=1)
    """Under ZeRO-3: the share of free device memory that may keep gathered weights while sampling and scoring."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_forms(cls, keys: Any) -> Any:
        kind = keys.get("kind", "none") if isinstance(keys, dict) else keys
        if isinstance(kind, int | str) and kind not in ("none", *PRESETS):
            raise ValueError(f"must be none, {', '.join(PRESETS)}. For a file of your own, set deepspeed.config=FILE")
        return keys

    def settings(self) -> dict[str, Any] | None:
        """The JSON that DeepSpeed is given, or None without DeepSpeed."""
        if self.kind == "none" and self.config is None:
            return None
        if importlib.util.find_spec("deepspeed") is None:
            raise UserError("DeepSpeed is not installed. Run `pip install 'prefloop[deepspeed]'`")
        chosen = {"zero_optimization": PRESETS[self.kind]} if self.config is None else self._read_file(self.config)
        sums = FP32_SUMS if chosen["zero_optimization"].get("stage", 0) >= 2 else {}
        return DEFAULTS | KEEP_OPTIMISER | sums | chosen | BATCH_KEYS

    def zero(self) -> dict[str, Any]:
        return {"stage": 0} | (self.settings() or {}).get("zero_optimization", {})

    def layout(self, ranks: int) -> str:
        """How a checkpoint's optimiser state is laid out. Checkpoints record these very words."""
        if self.settings() is None:
            return "no DeepSpeed"
        return f"ZeRO-{self.zero()['stage']} and launch.processes={ranks}"

    def identity(self) -> dict[str, Any]:
        with under_key("kind" if self.config is None else "config"):
            settings = self.settings() or {}
        keys = ("optimizer", "scheduler", *DEFAULTS)
        return {key: settings[key] for key in keys if key in settings and settings[key] != DEFAULTS.get(key)}

    @contextmanager
    def in_force(self) -> Generator[None]:
        """Set DeepSpeed up for a job, and take it down afterwards. Every rank must enter the block."""
        if self.settings() is None:
            yield
            return
        import deepspeed

        of_deepspeed.skip_inference_operator(deepspeed)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # At each of its collectives.
        deepspeed.init_distributed(verbose=False)
        with ExitStack() as cleanup:
            cleanup.enter_context(changed_context(deepspeed_cleanup=cleanup))
            cleanup.callback(os.environ.pop, "ACCELERATE_USE_DEEPSPEED", None)
            cleanup.callback(of_transformers.forget_deepspeed_settings)
            if self.zero()["stage"] == 3:
                cleanup.enter_context(sharding.zero3(self.zero(), self.gather_share))
            yield

    def _read_file(self, path: str) -> dict[str, Any]:
        if self.kind != "none":
            raise UserError(f"cannot be combined with deepspeed={self.kind}")
        try:
            settings = dict(json.loads(read_text(Path(path))))
            stage = settings.setdefault("zero_optimization", {}).get("stage", 0)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: is not a DeepSpeed JSON: {first_line(error)}") from error
        if stage not in (0, 1, 2, 3):
            raise UserError(f"{path}: `stage` must be the number 0, 1, 2 or 3")
        if fixed := [key for key in BATCH_KEYS if settings.get(key, "auto") != "auto"]:
            raise UserError(f'{path}: `{fixed[0]}` follows from `batch_size`. Remove it, or set it to "auto"')
        if regrouping := [key for key in REGROUPING if settings.get(key, 1) not in (1, {})]:
            raise UserError(f"{path}: `{regrouping[0]}` is not supported. See deepspeed.sequence_parallel")
        return settings


def free_at_job_end(engine: Any) -> None:
    """Free an engine's memory when the job ends. DeepSpeed would hold its parts for as long as the process lives."""
    cleanup = current_context().deepspeed_cleanup
    assert cleanup is not None
    cleanup.callback(_free, engine)


def _free(engine: Any) -> None:
    engine.destroy()
    for parameter in engine.module.parameters():
        parameter.data, parameter.grad = parameter.new_empty(0), None
        vars(parameter).clear()  # Its shard, and its way to the optimiser.


def mark_zero3_leaves(model: nn.Module) -> None:
    """Have ZeRO-3 gather the weights of each MLP, and of the head, once for all that runs inside it.

    All ranks must gather the same weights in a pass, however long their rows are. But an MLP's parts are called for
    each tile and chosen expert, and the head's for each chunk of logits.
    """
    from deepspeed.utils import set_z3_leaf_module

    head = unwrapped(model).get_output_embeddings()
    for module in [*mlps_of(model), *([head] if head is not None and list(head.children()) else [])]:
        set_z3_leaf_module(module, True)
    # DeepSpeed takes a leaf's gradients when that of its input is ready, or too early if it has none.
    unwrapped(model).enable_input_require_grads()
