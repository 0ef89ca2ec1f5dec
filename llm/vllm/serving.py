"""What a job needs of vLLM, as the flags and variables that start it."""

import json
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.errors import UserError
from ...models.chat.template import ChatTemplate
from ...models.loading.classes import read_config
from ...models.loading.form import Form
from ...models.loading.hub import is_trusted
from ...models.loading.locations import adapter_base, locate

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # All that --max-lora-rank takes.
# The settings in an adapter_config.json that vLLM refuses or passes over.
NOT_LOADED = ("modules_to_save", "trainable_token_indices", "use_dora", "lora_bias", "layer_replication")
ENDS = {"lm_head", "embed_tokens", "embed_in", "embed_out", "wte"}


@dataclass(frozen=True)
class Serving:
    model: str
    """A whole model's folder or hub id."""
    name: str
    dtype: str
    window: int | None = None
    """None is as much of the model's as fits in memory."""
    sequences: int | None = None
    """How many are decoded at once."""
    lora_rank: int | None = None
    adapts_experts: bool = False
    """Whether its adapter has one tensor for all of a layer's experts."""
    takes_weights: bool = False
    """Whether a trainer sends it weights, and compares its log-probabilities."""
    others: dict[str, Any] = field(default_factory=dict)
    """Further flags."""
    nccl_library: str | None = None

    def with_adapter(self, adapter: dict[str, Any]) -> "Serving":
        """Able to load an adapter with these settings, or none."""
        ranks = [adapter["r"], *(adapter.get("rank_pattern") or {}).values()] if adapter else []
        return replace(self, lora_rank=max(ranks, default=None), adapts_experts=bool(adapter.get("target_parameters")))

    def flags(self) -> dict[str, Any]:
        flags = {"served-model-name": self.name, "dtype": self.dtype, "max-model-len": self.window or "auto"}
        flags |= {"max-num-seqs": self.sequences}
        if self.lora_rank:
            rank = next((rank for rank in LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            flags |= {"enable-lora": True, "max-lora-rank": rank, "enable-mixed-moe-lora-format": self.adapts_experts}
        if self.takes_weights:  # Its log-probabilities are otherwise those before the temperature.
            flags |= {"logprobs-mode": "processed_logprobs"}
        return flags | self.others

    def variables(self) -> dict[str, str]:
        """Those that open the routes for weights and for sleep."""
        adapters = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora_rank else {}
        nccl = {"VLLM_NCCL_SO_PATH": self.nccl_library} if self.nccl_library else {}
        return {"VLLM_SERVER_DEV_MODE": "1"} | adapters | nccl if self.takes_weights else {}

    def command(self) -> str:
        """The shell command with which a user would start it."""
        variables = [f"{name}={value}" for name, value in self.variables().items()]
        flags = as_arguments(self.flags() | {"host": "127.0.0.1"})
        return " ".join([*variables, shlex.join(["vllm", "serve", self.model, *flags])])


def as_arguments(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is None or isinstance(value, bool):
            arguments += [f"--{name}"] if value else []
        else:
            values = value if isinstance(value, list) else [value]
            arguments += [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
    return arguments


def base_of(chat: ChatTemplate, quantization: str | None, key: str) -> str:
    """The whole model that vLLM loads for this model or adapter."""
    if Form(quantization).for_model(chat.name).bits:
        advice = "Leave `quantization` unset, and `export` an adapter that was trained with it"
        raise UserError(f"vLLM would run {chat.name} without its quantisation. {advice}", key=key)
    return locate(adapter_base(chat.name) or chat.name)


def model_flags(chat: ChatTemplate) -> dict[str, Any]:
    """The flags with which vLLM runs a model as prefloop does. Its own sampling defaults are left unused."""
    config = read_config(chat.name)
    has_other_parts = config.get_text_config() is not config
    flags = {"generation-config": "vllm", "trust-remote-code": is_trusted(), "language-model-only": has_other_parts}
    if chat.rope_scaling:
        scaled = {name: getattr(chat.model_config, name) for name in ("rope_parameters", "max_position_embeddings")}
        flags["hf-overrides"] = {"text_config": scaled} if has_other_parts else scaled
    return flags


def obstacle_to_loading(adapter: dict[str, Any]) -> str | None:
    """What keeps vLLM from loading an adapter with these settings as it is, if anything."""
    if adapter.get("peft_type", "LORA") != "LORA" or adapter.get("bias", "none") != "none":
        return "is no plain LoRA"
    targets = adapter.get("target_modules") or ()
    if not isinstance(targets, str) and ENDS & {name.rpartition(".")[2] for name in targets}:
        return "adapts the embeddings or the output layer"
    return next((f"has {name}" for name in NOT_LOADED if adapter.get(name)), None)
