"""The gated delta rule from a given state, through transformers. Imports only torch and transformers.

transformers calls flash-linear-attention's kernels where that is installed. No plain forward takes a gradient through
their initial state, so that is checked here before they are used.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..attention import Recurrence
from ..private import of_transformers
from .chosen import difference, failure

log = logging.getLogger(__name__)

CHECKED_TOKENS = 150  # More than two of the kernels' chunks.

Sizes = tuple[int, int, int, int]
"""The numbers of key heads and value heads, and their sizes."""


@cache
def delta_rule(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Recurrence:
    """The fused kernels if they are installed and pass their check, and else transformers' code in torch."""
    fast = of_transformers.gated_delta_rules()
    plain = partial(_run, *map(of_transformers.in_plain_torch, fast))
    if device.type != "cuda":
        return plain
    if not find_spec("fla"):
        log.warning("Recurrent layers run in plain torch, which is slow. Install flash-linear-attention.")
        return plain
    if problem := problem_of(partial(_run, *fast), plain, device, dtype, sizes):
        log.warning("The plain computation is used in place of flash-linear-attention: %s.", problem)
        return plain
    log.info("Fast path, checked on this GPU: flash-linear-attention.")
    return partial(_run, *fast)


def _run(
    by_chunks: Callable[..., Any], by_tokens: Callable[..., Any], inputs: Sequence[Tensor], state: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, strength = inputs
    if (repeats := v.shape[2] // k.shape[2]) > 1:
        q, k = q.repeat_interleave(repeats, 2), k.repeat_interleave(repeats, 2)
    is_decoding = q.shape[1] == 1 and not torch.is_grad_enabled()  # The kernel for that has no backward pass.
    settings = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return (by_tokens if is_decoding else by_chunks)(q, k, v, g=log_decay, beta=strength, **settings)


def problem_of(
    fast: Recurrence, plain: Recurrence, device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> str | None:
    """How a fast rule differs from the plain one on the CPU, for a prompt, a response and a decoding step."""
    key_heads, value_heads, key_size, value_size = sizes
    random = partial(torch.randn, 1, CHECKED_TOKENS, generator=torch.Generator().manual_seed(0), device="cpu")
    q, k, v = random(key_heads, key_size), random(key_heads, key_size), random(value_heads, value_size)
    log_decay, strength = -random(value_heads).abs() / CHECKED_TOKENS, random(value_heads).sigmoid()

    def results(rule: Recurrence, place: torch.device, precision: torch.dtype) -> list[Tensor]:
        prompt = [part.to(place, dtype).to(precision) for part in (q, k, v, strength)]
        prompt.insert(3, log_decay.to(place))
        prompt = [part.detach().requires_grad_() for part in prompt]
        _, state = rule(prompt, None)
        output, _ = rule([part.detach().flip(1) for part in prompt], state)
        with torch.no_grad():
            step = rule([part[:, :1] for part in prompt], state)
        # The prompt's queries have no part in its state.
        gradients = torch.autograd.grad(output.float().square().sum(), prompt[1:])
        return [result.cpu() for result in (output, *step, *gradients)]

    try:
        # The check must leave no trace in a layer that is being checkpointed.
        untracked = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
        with untracked, torch.enable_grad(), torch.autocast(device.type, enabled=False):
            return difference(results(fast, device, dtype), results(plain, torch.device("cpu"), torch.float32))
    except torch.OutOfMemoryError:  # That says nothing about the kernel.
        raise
    except Exception as error:
        return failure(error)
