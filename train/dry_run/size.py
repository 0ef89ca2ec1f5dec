"""A model's sizes, from a copy of it that has shapes and no weights."""

from typing import Any

import torch

from ...models.loading import classes, heads, quantization
from ...models.loading.adapters import FUSED_EXPERTS, LoraConfig, with_adapters
from ...models.loading.form import Form
from ...models.loading.hub import not_loaded
from ...models.loading.window import scale_rope
from ...models.verification import why_never_shared
from .memory import ModelSize


def model_size(
    name: str,
    scorer: bool,
    form: Form,
    lora: LoraConfig | None = None,
    trained: bool = False,
    freeze_embeddings: bool = False,
) -> ModelSize:
    config, form = classes.read_config(name), form.for_model(name)
    scale_rope(name, config, form.rope_scaling)
    if not (scorer and heads.has_custom_head(name, config)):
        config.num_labels = 1
    try:
        model = classes.skeleton(classes.scorer_class(config) if scorer else classes.policy_class(config), config)
    except (OSError, ValueError) as error:
        raise not_loaded(name, error) from error
    why_plain, bits = why_never_shared(model), quantization.bits_to_load(name, config, form)
    quantised = 0
    if bits and (lora or not trained):
        layers = quantization.quantised_layers(model, lora.modules_to_save if lora else [])
        quantised = sum(layer.weight.numel() for layer in layers.values())
    classes.freeze_other_modalities(model)
    adapted_experts = _adapt(model, lora, scorer) if lora else 0
    if freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    return ModelSize(
        config.get_text_config(),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trained=sum(parameter.numel() for parameter in model.parameters() if trained and parameter.requires_grad),
        why_plain=why_plain,
        quantised=quantised,
        quantised_bytes=quantised * quantization.BYTES[bits] if bits else 0,
        adapted_experts=adapted_experts,
    )


def _adapt(model: Any, lora: LoraConfig, scorer: bool) -> int:
    """Put adapters on the model. Returns how many parameters of one layer's fused experts have them."""
    experts = {name: weight.numel() for name, weight in model.named_parameters() if FUSED_EXPERTS.fullmatch(name)}
    with torch.device("meta"):
        adapted = experts.keys() & with_adapters(model, lora, [], scorer).base_model.targeted_parameter_names
    layers = {name.rpartition(".")[0] for name in adapted}
    return sum(experts[name] for name in adapted) // max(1, len(layers))
