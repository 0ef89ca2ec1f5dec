"""Loading policies and reward models, whole or with adapters, to train or to run."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils.quantization_config import Mxfp4Config

from ...core.errors import UserError
from ...core.files import read_json
from ..chat.template import ChatTemplate
from ..kernels.checks import head_size, proven_kernels
from ..kernels.chosen import NORM
from ..kernels.lora import reorder_adapters
from ..kernels.norms import fuse_norms
from ..logits import chunk_inside
from ..passes import share_prompts, unwrapped
from ..private import of_peft, of_transformers
from . import sharding
from .adapters import LoraConfig, with_adapters
from .hub import is_trusted, not_loaded
from .locations import adapter_base, locate, model_file, model_fingerprint, read_metadata
from .placement import default_device, spreading

log = logging.getLogger(__name__)


class Float32Linear(nn.Linear):
    """A head that computes in fp32 whatever its weights and autocast are. In bf16, many scores would tie."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.float()
            return nn.functional.linear(input.float(), self.weight.float(), bias)


def uses_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def load_policy(name: str, bf16: bool | None = None, whole: bool = False, shared: bool = True) -> nn.Module:
    """Load a frozen language model on this process's devices. Under ZeRO-3 it is sharded, unless `whole` is set."""
    return _frozen(name, None, uses_bf16() if bf16 is None else bf16, whole=whole, shared=shared)


def load_scorer(chat: ChatTemplate, any_labels: bool = False, shared: bool = True) -> nn.Module:
    """Load a frozen reward model on this process's devices, or with `any_labels` any classifier."""
    return _frozen(chat.name, chat.choose_pad_token(), uses_bf16(), any_labels=any_labels, shared=shared)


def load_merged(chat: ChatTemplate, dtype: torch.dtype, scorer: bool) -> Any:
    """Load a plain transformers model into main memory, with any adapter merged into its base."""
    model, _ = _load(chat.name, chat.choose_pad_token() if scorer else None, dtype, trainable=False, shared=False)
    return (model.merge_and_unload() if isinstance(model, PeftModel) else model).to(dtype)


def is_scorer(name: str) -> bool:
    settings = read_json(model_file(name, "adapter_config.json" if adapter_base(name) else "config.json") or Path())
    return settings.get("task_type") == "SEQ_CLS" or _is_classifier(settings.get("architectures"))


def _is_classifier(architectures: list[str] | None) -> bool:
    return any("Classification" in architecture for architecture in architectures or ())


def load_trainable(chat: ChatTemplate, lora: LoraConfig | None, bf16: bool, scorer: bool = False) -> nn.Module:
    """Load a model without dropout, whose trainable weights are fp32. Those that LoRA freezes may be bf16.

    An adapter is trained on with LoRA, and merged into its base without. Either way training starts from the model
    as it was saved, head included.
    """
    pad = chat.choose_pad_token() if scorer else None
    dtype = torch.bfloat16 if bf16 and (lora or sharding.is_active()) else torch.float32
    # Some architectures draw random numbers as they load under ZeRO-3, which would give new adapters another start.
    with torch.random.fork_rng(devices=[], enabled=not scorer):
        model, new_modules = _load(chat.name, pad, dtype, trainable=True)
    if isinstance(model, PeftModel) and lora:
        saved: Any = model.active_peft_config
        if lora != LoraConfig() and (saved.r, saved.lora_alpha) != (lora.rank, lora.alpha):
            raise UserError(f"{chat.name} is an adapter of rank {saved.r} and alpha {saved.lora_alpha}", key="lora")
    elif isinstance(model, PeftModel):
        model = _merged(model).requires_grad_(True)
    elif lora:
        model = with_adapters(model, lora, new_modules, scorer)
    for parameter in model.parameters():
        if parameter.requires_grad and not sharding.is_sharded(parameter):  # DeepSpeed keeps fp32 copies of those.
            parameter.data = parameter.data.float()
    _disable_dropout(model)
    if not sharding.is_active():  # Under ZeRO-3, a layer's weights are gathered only when it is called.
        reorder_adapters(model)
    elif not scorer:
        chunk_inside(unwrapped(model).get_output_embeddings())
    _use_kernels(model, bf16)
    return model


def _disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(module, name, 0.0)


def _use_kernels(model: nn.Module, bf16: bool) -> None:
    """Check the GPU's kernels before any work is done. The passes choose their attention by the same checks."""
    if bf16 and NORM in proven_kernels(default_device(), torch.bfloat16, head_size(unwrapped(model).config)).passed:
        fuse_norms(model)


def _merged(model: Any) -> Any:
    """As `merge_and_unload`, but layer by layer, so that it also works on sharded weights."""
    for layer, base_layer in of_peft.adapted_layers(model):
        with sharding.changing(list(base_layer.parameters(recurse=False))):
            layer.merge()
    return model.unload()


def _frozen(name: str, pad: int | None, bf16: bool, **options: bool) -> nn.Module:
    placing = spreading()
    model, _ = _load(name, pad, torch.bfloat16 if bf16 else torch.float32, trainable=False, placing=placing, **options)
    if pad is None and any(map(sharding.is_sharded, model.parameters())):
        chunk_inside(unwrapped(model).get_output_embeddings())
    model.requires_grad_(False).eval()
    _use_kernels(model, bf16)
    return model if placing else model.to(default_device())


def _load(
    name: str, pad: int | None, dtype: torch.dtype, trainable: bool, shared: bool = True, any_labels: bool = False,
    whole: bool = False, placing: dict[str, Any] | None = None,
) -> tuple[Any, list[str]]:  # fmt: skip
    """Load a model, as a scorer if a `pad` id is given. Also returns the modules that had no saved weights."""
    base, scorer = adapter_base(name), pad is not None
    source, sharded = locate(base or name), sharding.is_active() and not whole
    try:
        config: Any = AutoConfig.from_pretrained(source, trust_remote_code=is_trusted())
        if pad is not None:
            _make_scorer_config(config, name, pad, any_labels)
        kind: Any = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
        with sharding.loading(dtype) if sharded else nullcontext():
            model, report = kind.from_pretrained(
                source,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=is_trusted(),
                use_kernels=False,  # It would download them, and only for a model that is being trained.
                **_dequantising(config),
                **placing or {},
            )
    except (OSError, ValueError, SafetensorError) as error:
        raise not_loaded(name, error) from error
    if not scorer and _is_classifier(config.architectures):
        raise UserError(f"{name} is a reward model, and a language model is needed here")
    new_modules = sorted({key.rpartition(".")[0] for key in report["missing_keys"]})
    if scorer:
        body = set(model.base_model.modules()) if config.num_labels > 1 else ()
        for module in model.modules():
            if type(module) is nn.Linear and module.out_features == config.num_labels and module not in body:
                module.__class__ = Float32Linear
                if not sharded:
                    module.float()
    if base:
        metadata = read_metadata(name)
        if metadata.reference == source and metadata.reference_fingerprint != model_fingerprint(source):
            log.warning("%s was trained on other weights than those now in %s.", name, base)
        model = PeftModel.from_pretrained(model, locate(name), is_trainable=trainable)
        adapter: Any = model.active_peft_config
        adapter.base_model_name_or_path = source
        if scorer != (adapter.task_type == "SEQ_CLS"):
            raise UserError(f"{name} is not the adapter of a {'reward' if scorer else 'language'} model")
    elif new_modules and not (scorer and trainable):
        role = "a trained reward model" if scorer else "a language model"
        raise UserError(f"{name} is not {role}: it has no weights for {', '.join(new_modules[:3])}")
    if sharded:
        # A sharded load metadata every renaming that it knows as one that it made, and saving would undo them all.
        of_transformers.forget_weight_conversions(unwrapped(model))
        sharding.register(unwrapped(model).to(default_device()))
    if shared:
        with sharding.weights_on_demand() if sharded else nullcontext():
            share_prompts(model)
    return model, new_modules


def _dequantising(config: Any) -> dict[str, Any]:
    """The arguments that make `from_pretrained` dequantise MXFP4 weights, in which gpt-oss is published.

    That format's kernels have to be downloaded, and have no backward pass.
    """
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return {"quantization_config": Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}


def _make_scorer_config(config: Any, name: str, pad: int, any_labels: bool) -> None:
    if not _is_classifier(config.architectures):
        config.num_labels = 1
    elif config.num_labels != 1 and not any_labels:
        raise UserError(
            f"{name} is a classifier with {config.num_labels} labels, and a reward model has one. "
            f"As a reward, set reward.label to one of {', '.join(map(str, config.id2label.values())):.200}"
        )
    config.get_text_config().pad_token_id = pad
