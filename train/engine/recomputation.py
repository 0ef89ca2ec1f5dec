"""Activation checkpointing for only as many layers as a pass needs. The others keep their activations, and run once."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...core import ranks
from ...models.loading.placement import free_bytes
from ...models.passes import TokenGroup, unwrapped

log = logging.getLogger(__name__)

TrainOn = Callable[[Sequence[TokenGroup]], None]  # A forward and a backward pass that change nothing.

PROBE_TOKENS = 61  # A prime, by which a pass's activations can be told from the weights.
USABLE = 0.7  # Of the spare memory. The rest is for what a short probe does not show, and for fragmentation.


class Recomputation:
    """Switches activation checkpointing off in as many layers as the memory allows.

    The model starts with all layers checkpointed. `trial_bytes` is what a pass of `trial_tokens` took that way.
    """

    def __init__(self, model: nn.Module, trial_tokens: int, trial_bytes: int) -> None:
        layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
        self._layers = [layer for layer in layers if layer.gradient_checkpointing]
        self._hf_model = unwrapped(model)
        self._trial_tokens, self._trial_bytes = trial_tokens, trial_bytes
        self._token_bytes = 1.0

    def probe(self, train_on: TrainOn, sequence_parallel: int) -> None:
        """Measure what a token takes without any checkpointing. `sequence_parallel` ranks split each row."""
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.is_cuda and tensor.numel() % PROBE_TOKENS == 0:
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        ids = torch.arange(PROBE_TOKENS * sequence_parallel) % PROBE_TOKENS
        self._keep(len(self._layers))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            train_on([TokenGroup(ids[:-1], [ids[-1:]])])
        self._keep(0)
        self._token_bytes = max(1, sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / PROBE_TOKENS)

    def decide_for_each_pass(self) -> None:
        """Choose the layers anew before each pass, by its tokens and by the memory that is free then."""

        def before_pass(_: nn.Module, inputs: Any) -> None:
            if torch.is_grad_enabled():
                self._keep(self._layers_that_fit(inputs[0].numel()))

        self._hf_model.get_input_embeddings().register_forward_pre_hook(before_pass)
        self._log(self._layers_that_fit(self._trial_tokens), "the largest pass, and fewer in smaller ones")

    def decide_once(self, tokens: int) -> None:
        """Choose the layers for all passes of up to `tokens`. Under DeepSpeed, all ranks must recompute the same."""
        self._keep(kept := ranks.least(self._layers_that_fit(tokens)))
        self._log(kept, "every pass")

    def _layers_that_fit(self, tokens: int) -> int:
        needed = self._trial_bytes * max(1, tokens / self._trial_tokens)
        share = USABLE * (free_bytes(self._hf_model.device) - needed) / (tokens * self._token_bytes)
        return int(len(self._layers) * min(1, max(0, share)))

    def _keep(self, count: int) -> None:
        """Have `count` layers keep their activations. They are spread evenly, since layers may differ in size."""
        total = len(self._layers)
        for place, layer in enumerate(self._layers):
            layer.gradient_checkpointing = (place + 1) * count // total == place * count // total

    def _log(self, kept: int, where: str) -> None:
        if kept == len(self._layers):
            log.info("Activation checkpointing is not needed.")
        else:
            total = len(self._layers)
            log.info("Activation checkpointing recomputes %d of %d layers in %s.", total - kept, total, where)
