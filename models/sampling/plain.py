"""Sampling through transformers' `generate`, for models that cannot share a prompt. Imports only those and torch."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig


def generate(
    hf_model: Any, prompt: Tensor, n: int, max_new_tokens: int, temperature: float, top_p: float, seed: int,
    stop_ids: Collection[int],
) -> Tensor:  # fmt: skip
    """Sample one prompt's responses, as [n, tokens] on the CPU. One that has ended is padded with a stop token."""
    greedy, stops = temperature == 0, sorted(stop_ids) or None
    sampling = {} if greedy else {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens, eos_token_id=stops, pad_token_id=stops and stops[0], use_cache=True, **sampling
    )
    ids = prompt.to(hf_model.device, torch.long).expand(1 if greedy else n, -1)
    # `generate` fills whatever is unset from the model's own settings, such as a repetition penalty.
    models_settings, hf_model.generation_config = hf_model.generation_config, settings
    try:
        with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
            torch.manual_seed(seed)
            rows = hf_model.generate(ids, attention_mask=torch.ones_like(ids), **_prefilled(hf_model, ids))
    finally:
        hf_model.generation_config = models_settings
    return rows[:, ids.shape[1] :].cpu().expand(n, -1)


def _prefilled(hf_model: Any, ids: Tensor) -> dict[str, Any]:
    """A cache for equal rows, from one pass over all but their last token, where the model has the usual kind."""
    usual = {"cache", "logits_to_keep"} <= inspect.signature(type(hf_model).forward).parameters.keys()
    if not usual or min(ids.shape) == 1:
        return {}
    cache = hf_model(input_ids=ids[:1, :-1], use_cache=True, logits_to_keep=1).cache
    if not hasattr(cache, "reorder_cache"):
        return {}
    cache.reorder_cache(ids.new_zeros(len(ids)))  # As in a beam search whose beams all continue the first.
    return {"cache": cache}
