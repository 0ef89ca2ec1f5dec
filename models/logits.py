"""From hidden states to log-probabilities, a chunk of tokens at a time. Imports only torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**26  # 256 MiB in fp32: 523 tokens of Llama 3's vocabulary.


def chunked_logprobs(core: Any, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[tokens]: the log-probability of each target, from the states [tokens, size] that predict them."""

    def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
        return logprobs_of(_logits(core, states), targets, temperature)

    size = max(1, CHUNK_LOGITS // core.config.get_text_config().vocab_size)
    *earlier, last = zip(states.split(size), targets.split(size), strict=True)
    # The backward pass starts with the last chunk, and computes the others' logits again in their turn.
    return torch.cat([*(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in earlier), of_chunk(*last)])


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    return -cross_entropy(logits, targets.to(logits.device, torch.long), reduction="none")


def _logits(core: Any, states: Tensor) -> Tensor:
    """The head, and what architectures do to its output. One that does anything else fails the start-up check."""
    logits = core.get_output_embeddings()(states)
    if scale := _setting(core, "logit_scale"):
        logits = logits * scale
    if divisor := _setting(core, "logits_scaling"):
        logits = logits / divisor
    if cap := _setting(core, "final_logit_softcapping"):
        logits = torch.tanh(logits / cap) * cap
    return logits


def _setting(core: Any, name: str) -> float | None:
    """A converted checkpoint's config may keep keys that its architecture does not read."""
    config = core.config.get_text_config()
    return getattr(config, name) if hasattr(type(config), name) else None
