"""The keys that every training job has, and the `TrainingArguments` that follow from them."""

import dataclasses
from collections.abc import Generator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator
from pydantic.errors import PydanticUserError
from transformers import TrainingArguments

from ...core import best_checkpoint, ranks
from ...core.config import OPERATIONAL, Fingerprint, JobConfig, QuantizationConfig
from ...core.context import changed_context
from ...core.errors import InvalidKeyError, UserError, first_line
from ...core.run_folder import RunFolder
from ...data.sources import DataConfig
from ...models.batching import DEFAULT_TOKENS
from ...models.chat.template import ChatConfig
from ...models.loading.adapters import LoraConfig
from ...models.loading.form import Form
from ...models.loading.locations import ModelName, read_metadata
from ...models.loading.quantization import check_installed
from ...models.loading.weights import uses_bf16
from ..checkpointing.checkpoints import check_origin, complete_checkpoints, origin_fingerprint
from ..checkpointing.integrity import fall_back_to_whole, refuse_damaged
from .parallel import DeepSpeedConfig

FIELDS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init}
DEFAULTS = {
    "num_train_epochs": 1,
    **best_checkpoint.DEFAULTS,
    "save_total_limit": 2,
}
# Fields that would have no effect here, or a wrong one, by what to use in their place.
SETTLED = {
    "set `batch_size`, and `micro_batch_tokens` for memory": (
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps auto_find_batch_size "
        "dataloader_drop_last train_sampling_strategy average_tokens_across_devices"
    ),
    "set `seed`": "seed data_seed",
    "set `out`": "output_dir",
    "set `deepspeed` and `launch.processes`": "deepspeed fsdp fsdp_config parallelism_config local_rank",
    "run the same command again to resume, or set `resume_from`": (
        "resume_from_checkpoint ignore_data_skip save_only_model"
    ),
    "upload the run's model/ folder afterwards": "push_to_hub hub_token",
    "it does not apply to this loss": "label_smoothing_factor neftune_noise_alpha use_liger_kernel",
}
OPERATIONAL_PREFIXES = (
    *("logging_", "log_", "report_to", "run_name", "project", "disable_tqdm", "save_", "eval_", "dataloader_", "ddp_"),
    *("activation_checkpointing", "gradient_checkpointing", "use_cpu", "torch_empty_cache_steps", "vllm_"),
)


class TrainConfig(QuantizationConfig, ChatConfig, JobConfig):
    has_ranks: ClassVar[bool] = True
    trains: ClassVar[bool] = True
    splits_rows: ClassVar[bool] = False
    trainer_defaults: ClassVar[dict[str, Any]]
    trainer_fields: ClassVar[dict[str, Any]] = FIELDS
    validation_metric: ClassVar[str] = "accuracy"

    model: ModelName
    """The starting model: a hub id, a model folder or an earlier run's folder."""
    data: DataConfig
    """The training rows."""
    batch_size: int = Field(default=16, ge=1)
    """Groups in each optimiser step, over all processes."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the model's window."""
    micro_batch_tokens: Annotated[int, OPERATIONAL] = Field(default=DEFAULT_TOKENS, ge=1)
    """Tokens in one forward pass. A group is never split, so a longer one goes alone."""
    mlp_tile_tokens: Annotated[int | None, OPERATIONAL] = Field(default=None, ge=1)
    """Run each MLP on this many tokens at a time, to save memory on the longest rows; by default only on a CPU."""
    lora: LoraConfig | None = None
    """`none` trains all weights, and `default` trains adapters."""
    trainer: Annotated[dict[str, Any], OPERATIONAL] = Field(default={}, validate_default=True)
    """Any TrainingArguments field that the other keys do not settle."""
    deepspeed: DeepSpeedConfig = DeepSpeedConfig()
    resume_from: Annotated[str | None, Fingerprint(origin_fingerprint)] = None
    """Another run's checkpoint, to go on from with changed settings. `model` stays that run's starting model."""
    dry_run: Annotated[bool, OPERATIONAL] = False
    """Print the steps, the tokens and an estimate of each device's memory, and load no weights."""

    @model_validator(mode="after")
    def _can_be_shared_out(self) -> Self:
        if self.launch.devices > 1:
            raise InvalidKeyError("training spreads a model by deepspeed=zero3", key="launch.devices")
        if (group_size := self.deepspeed.sequence_parallel) > 1:
            if not self.splits_rows:
                raise InvalidKeyError("is for `dpo` and `rm`", key="deepspeed.sequence_parallel")
            if self.deepspeed.kind == "none" and not self.deepspeed.config:
                raise InvalidKeyError("needs DeepSpeed, as in deepspeed=zero3", key="deepspeed.sequence_parallel")
            # A single process may yet turn out to be one of a launcher's.
            if (self.launch.ranks > 1 or self.launch.kind == "slurm") and self.launch.ranks % group_size:
                raise InvalidKeyError(
                    f"must divide the {self.launch.ranks} processes", key="deepspeed.sequence_parallel"
                )
        return self

    @model_validator(mode="after")
    def _can_be_quantised(self) -> Self:
        if self.quantization in (None, "none"):
            return self
        if not self.lora:
            raise InvalidKeyError("quantised weights cannot be trained. Add lora=default", key="quantization")
        if self.deepspeed.zero()["stage"] == 3:
            raise InvalidKeyError("ZeRO-3 cannot shard quantised weights. Use deepspeed=zero2", key="quantization")
        return self

    @field_validator("trainer")
    @classmethod
    def check_trainer(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields = DEFAULTS | cls.trainer_defaults
        for name, value in given.items():
            if name not in cls.trainer_fields:
                close = get_close_matches(name, cls.trainer_fields, 1)
                hint = f". Did you mean trainer.{close[0]}?" if close else ""
                raise ValueError(f"trainer.{name} is not a field of TrainingArguments{hint}")
            if advice := next((advice for advice, names in SETTLED.items() if name in names.split()), None):
                raise ValueError(f"trainer.{name} cannot be set: {advice}")
            try:
                with suppress(PydanticUserError):  # A type that pydantic does not know is left to transformers.
                    kind = TypeAdapter(cls.trainer_fields[name], config={"allow_inf_nan": False})
                    checked = kind.validate_python(value)
                    value = value if type(value) is int and type(checked) is float else checked
            except ValidationError as error:
                raise ValueError(f"trainer.{name}: {error.errors()[0]['msg']}") from error
            fields[name.replace("gradient_checkpointing", "activation_checkpointing")] = value
        if fields.get("max_steps") == 0 or fields["num_train_epochs"] <= 0 or fields["learning_rate"] < 0:
            raise ValueError("max_steps and num_train_epochs must be above 0, and learning_rate not below")
        return fields

    @property
    def sets_checkpointing(self) -> bool:
        """Whether the user has set activation checkpointing. If not, a GPU recomputes only the layers that it must."""
        return any(name.startswith("activation_checkpointing") for name in self.trainer)

    @property
    def validates(self) -> bool:
        """Whether the job has held-out rows."""
        return False

    @property
    def uses_vllm(self) -> bool:
        return False

    def idle_warning(self) -> str | None:
        replicas = self.launch.ranks // self.deepspeed.sequence_parallel
        if self.batch_size < replicas:
            return f"A step has too few groups to give every process work. Raise batch_size to {replicas} or more."

    def identity(self) -> dict[str, Any]:
        defaults = DEFAULTS | self.trainer_defaults
        return (
            super().identity()
            | best_checkpoint.candidate_keys(self.trainer)
            | {
                f"trainer.{name}": value
                for name, value in self.trainer.items()
                if not name.startswith(OPERATIONAL_PREFIXES) and value != defaults.get(name)
            }
        )

    @contextmanager
    def in_force(self, run: RunFolder) -> Generator[None]:
        """Set up DeepSpeed for a job in this folder, and note the format of the checkpoint that it resumes from."""
        saved = []
        if ranks.is_first():
            fall_back_to_whole(run)
            saved = complete_checkpoints(run.path / "checkpoints")
            if self.resume_from and not saved:
                refuse_damaged(Path(self.resume_from).expanduser(), "resume_from")
        checkpoint = ranks.from_first(str(saved[-1]) if saved else self.resume_from)
        exists = checkpoint and Path(checkpoint).expanduser().is_dir()  # `training_arguments` refuses a wrong one.
        model_format = read_metadata(str(checkpoint)).format_version if exists else None
        with self.deepspeed.in_force(), changed_context(model_format=model_format):
            yield

    def training_arguments(self, folder: Path) -> TrainingArguments:
        """The arguments of a run in this folder. Settings that cannot work are refused here, before anything loads."""
        if Form(self.quantization).bits:
            check_installed()
        if self.resume_from:
            check_origin(self.resume_from, RunFolder(folder))
        if self.trainer.get("fp16") and self.deepspeed.zero()["stage"] == 3:
            raise UserError("is not supported under ZeRO-3. Use bf16, or deepspeed=zero2", key="trainer.fp16")
        on_cpu = self.trainer.get("use_cpu") or not torch.cuda.is_available()
        fields: dict[str, Any] = {
            "bf16": uses_bf16() and not on_cpu and not self.trainer.get("fp16"),
            "use_cpu": on_cpu,
            "activation_checkpointing": True,
            "use_cache": True,  # Only reaches the saved config: the passes ask for no cache.
        }
        if self.trainer.get("load_best_model_at_end"):
            fields["metric_for_best_model"] = self.validation_metric
        fields |= {name: value for name, value in self.trainer.items() if name in FIELDS}  # The others are vLLM's.
        fields |= {"seed": self.seed, "per_device_train_batch_size": 1}
        try:
            arguments = TrainingArguments(str(folder / "checkpoints"), deepspeed=self.deepspeed.settings(), **fields)
        except (ValueError, TypeError) as error:
            raise UserError(first_line(error), key="trainer") from error
        if (arguments.eval_strategy != "no" or arguments.eval_on_start) and not self.validates:
            raise UserError("eval_strategy and eval_on_start need `eval_data`", key="trainer")
        if str(arguments.metric_for_best_model).removeprefix("eval_") not in ("None", self.validation_metric):
            raise UserError(f"must be {self.validation_metric}", key="trainer.metric_for_best_model")
        if on_cpu and isinstance(checkpointing := arguments.activation_checkpointing_kwargs, dict):
            # The activations are in main memory already, and transformers would fail to pin them.
            arguments.activation_checkpointing_kwargs = checkpointing | {"offload": False}
        arguments.save_on_each_node = False  # All nodes see one run folder.
        return arguments
