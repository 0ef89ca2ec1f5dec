"""From a checkpoint's files to a model with its head and its adapter. What does not fit is refused."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM
from transformers.utils.quantization_config import Mxfp4Config

from ...core.caching.held_inputs import hold_folder
from ...core.errors import UserError
from ..passes import share_prompts, unwrapped
from ..private import of_transformers
from . import classes, heads, quantization, sharding
from .form import Form
from .hub import is_trusted, not_loaded
from .locations import adapter_base, adapter_settings, goes_on_in_first_format, locate, model_fingerprint, read_metadata
from .placement import default_device
from .saved_adapters import with_saved_adapter
from .window import scale_rope

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """Which model to read, and how."""

    name: str
    dtype: torch.dtype
    form: Form
    pad: int | None = None
    """The token to pad with, if the model is to give scores."""
    any_labels: bool = False
    token: int | None = None
    """The token whose logit is the score, if a language model is to give them."""
    trainable: bool = False
    trained_whole: list[str] = field(default_factory=list)
    """Modules that must not be quantised."""
    dequantised: bool = False
    """Whether quantised weights become plain ones again, to be merged or trained."""
    shared: bool = True
    whole: bool = False
    """Whether it stays unsharded under ZeRO-3."""
    placing: dict[str, Any] = field(default_factory=dict)

    @property
    def scorer(self) -> bool:
        return self.pad is not None


def read_model(request: Request) -> tuple[Any, list[str]]:
    """Load a model with any adapter. Also returns the modules that had no saved weights."""
    name, base, form = request.name, adapter_base(request.name), request.form.for_model(request.name)
    for folder in filter(None, (name, base)):
        hold_folder(Path(locate(folder)), "*")
    config, head = classes.read_config(name), None
    scale_rope(name, config, form.rope_scaling)
    if form.bits and request.dtype == torch.bfloat16:
        form = replace(form, quantised_from_bf16=True)
    if request.pad is not None:
        head = _foreign_head(request, config)
        heads.configure_scorer(name, config, request.pad, request.any_labels, request.trainable)
    elif heads.is_classifier(config):
        raise UserError(f"{name} is a reward model, and a language model is needed here")
    model, report = _from_pretrained(replace(request, form=form), config)
    sharded = any(map(sharding.is_sharded, model.parameters()))
    model.prefloop_form = Form(rope_scaling=form.rope_scaling) if request.dequantised and form.bits else form
    new_modules = _new_modules(name, model, report["missing_keys"], has_head=bool(head))
    if request.scorer:
        heads.score_in_fp32(model, heads.has_custom_head(name, config))
    if head:
        heads.set_head(name, model, head)
    if base:
        metadata = read_metadata(name)
        if metadata.reference == locate(base) and metadata.reference_fingerprint != model_fingerprint(base):
            log.warning("%s was trained on other weights than those now in %s.", name, base)
        model = with_saved_adapter(model, name, request.trainable, request.scorer, head)
    elif new_modules and not (request.scorer and request.trainable):
        role = "a trained reward model" if request.scorer else "a language model"
        advice = ". If its score is the logit of one token, set reward.token" if new_modules == ["score"] else ""
        raise UserError(f"{name} is not {role}: it has no weights for {', '.join(new_modules[:3])}{advice}")
    elif request.scorer and not (new_modules or head):
        heads.check_all_used(name, model, report["unexpected_keys"])
    if sharded:
        # A sharded load records every renaming that it knows as one that it made, and saving would undo them all.
        of_transformers.forget_weight_conversions(unwrapped(model))
        sharding.register(unwrapped(model).to(default_device()))
    if request.shared:
        with sharding.weights_on_demand() if sharded else nullcontext():
            share_prompts(model)
    return model, new_modules


def _foreign_head(request: Request, config: Any) -> heads.Head | None:
    head = heads.foreign_head(request.name, config, request.token)
    if head and request.trainable and "bias" in head:
        message = "Training starts from the value head of %s, without its bias of %.3g, which no comparison depends on."
        log.info(message, request.name, float(head.pop("bias")))
    return head


def _new_modules(name: str, hf_model: Any, missing: set[str], has_head: bool) -> list[str]:
    if others := sorted(key for key in missing if not classes.is_for_text(hf_model, key)):
        log.warning("%s has no weights for %s. Text does not need them, and they are saved at random.", name, others[0])
    modules = {key.rpartition(".")[0] for key in missing if key not in others}
    return sorted(modules - {"score"} if has_head else modules)


def _from_pretrained(request: Request, config: Any) -> tuple[Any, dict[str, Any]]:
    """The model without its adapter, and transformers' report of missing and unexpected weights."""
    name, dtype = request.name, request.dtype
    bits = quantization.bits_to_load(name, config, request.form)
    if bits and request.trainable and sharding.is_active():
        advice = "Use deepspeed=zero2, or `export` it first"
        raise UserError(f"{name} has {bits}-bit weights, which ZeRO-3 cannot shard. {advice}", key="deepspeed")
    if bits:
        quantization.check_installed(name)
    sharded = sharding.is_active() and not request.whole and not bits
    dequantised = request.dequantised or request.form.quantization == "none"
    try:
        kind, options = _class_of(request, config), dict(request.placing)
        if bits:
            options.setdefault("device_map", {"": "cpu" if request.dequantised else default_device()})
        if bits and not quantization.stored_bits(config):
            trained = [*request.trained_whole, *(adapter_settings(name).get("modules_to_save") or ())]
            options["quantization_config"] = quantization.settings_for(
                classes.skeleton(kind, config), bits, dtype, trained
            )
        with sharding.loading(dtype) if sharded else of_transformers.deepspeed_settings(None):
            model, report = kind.from_pretrained(
                locate(adapter_base(name) or name),
                config=config,
                dtype=torch.bfloat16 if bits and request.form.quantised_from_bf16 else dtype,
                output_loading_info=True,
                trust_remote_code=is_trusted(),
                use_kernels=False,  # It would download them, and only for a model that is being trained.
                **_without_mxfp4(config) | options,
            )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise not_loaded(name, error) from error
    if bits:
        quantization.widen(model, dtype)
        (quantization.dequantise if dequantised else quantization.keep_activations)(model, dtype)
    return model, report


def _class_of(request: Request, config: Any) -> Any:
    if request.scorer:
        return classes.scorer_class(config)
    return AutoModelForCausalLM if request.trainable and goes_on_in_first_format() else classes.policy_class(config)


def _without_mxfp4(config: Any) -> dict[str, Any]:
    """The arguments that make `from_pretrained` dequantise MXFP4 weights, in which gpt-oss is published.

    That format's kernels have to be downloaded, and have no backward pass.
    """
    is_mxfp4 = quantization.stored_method(config) == "mxfp4"
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
