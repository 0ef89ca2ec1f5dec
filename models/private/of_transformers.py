"""The private parts of transformers that we use, apart from those of its `Trainer`. Imports only transformers."""

import inspect
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import deepspeed as integration
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import cached_file

FUSED_RECURRENCES = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_chunk_scan")


def attention_implementation(model: Any) -> str:
    """The name of the attention that a model runs, such as `sdpa`. The model may have adapters."""
    return model.config._attn_implementation


def switch_attention(model: Any, name: str) -> None:
    """As `set_attn_implementation`, without its checks, which are too slow for a block that is timed."""
    model.config._attn_implementation = name


def gated_delta_rules() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The gated delta rule by chunks and by tokens. Each wraps a function in torch, and prefers a fused kernel."""
    from transformers.models.qwen3_next import modeling_qwen3_next as module

    return module.torch_chunk_gated_delta_rule, module.torch_recurrent_gated_delta_rule


def mamba2_scan() -> Callable[..., Any]:
    """Mamba-2's scan by chunks, which is wrapped in the same way."""
    from transformers.models.mamba2 import modeling_mamba2

    return modeling_mamba2.mamba2_chunk_scan


@contextmanager
def without_fused_recurrences(model: Any) -> Generator[None]:
    """Have a hybrid's stock forward run in plain torch for the block. Fused kernels are not exact in fp32."""
    functions = vars(sys.modules[type(model.get_decoder()).__module__])
    fused = {name: functions[name] for name in FUSED_RECURRENCES if name in functions}
    functions.update({name: in_plain_torch(function) for name, function in fused.items()})
    try:
        yield
    finally:
        functions.update(fused)


def in_plain_torch(function: Any) -> Callable[..., Any]:
    """The code in torch that such a function wraps. With the package `kernels`, the wrapper is within a module."""
    if hasattr(function, "forward"):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def classifier_class(body: Any, config_class: type) -> type:
    """A sequence classifier on this `body`, made as transformers makes those of other decoders."""
    base = next(kind for kind in body.__mro__ if kind.__name__.endswith("PreTrainedModel"))
    name = body.__name__.removesuffix("Model") + "ForSequenceClassification"
    # transformers tells from a class's module whether it may swap the attention and rename weights.
    members = {"config_class": config_class, "__module__": body.__module__}
    return type(name, (GenericForSequenceClassification, base), members)


def forget_weight_conversions(model: Any) -> None:
    """Have `save_pretrained` write the usual names of the architecture, whatever renamings the load has recorded."""
    model._weight_conversions = None


def as_saved(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """The tensors that `save_pretrained` would write of this state dict, by their names in the files."""
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(dict(weights), model))


def model_file(model: str, file: str, required: bool) -> str | None:
    """The local path of a file in a folder or on the hub, or None for a missing one that is not `required`."""
    return cached_file(model, file, _raise_exceptions_for_missing_entries=required)


@contextmanager
def deepspeed_settings(settings: dict[str, Any] | None) -> Generator[None]:
    """Give `from_pretrained` these DeepSpeed settings for the block. transformers keeps one set for the process."""
    previous = integration._hf_deepspeed_config_weak_ref
    forget_deepspeed_settings()
    _alive = settings and integration.HfDeepSpeedConfig(settings)  # transformers holds only a weak reference.
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = previous


def forget_deepspeed_settings() -> None:
    integration._hf_deepspeed_config_weak_ref = None
