"""Each fused kernel's check, and its speed beside the plain computation in a layer of Llama-3.1-8B's width."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ...models.attention import Rule, SharedRow
from ...models.chat.template import ChatConfig, ChatTemplate
from ...models.kernels.checks import head_size, proven_kernels
from ...models.kernels.chosen import CUDNN, DECODING, FLASH, NORM, PLAIN, Kernels
from ...models.kernels.norms import rms_norm
from ...models.loading.placement import default_device
from ...models.loading.weights import uses_bf16
from ...models.sampling.branch_cache import BranchCache, PromptCache
from ...models.sampling.decoding import DecodingRow
from .check import Check
from .timing import times_as_fast

HEADS, KEY_HEADS, HEAD_SIZE, WIDTH = 32, 8, 128, 4096
SHORT_PAIRS = [[100 + 10 * pair, 150, 120] for pair in range(10)]
LONG_PAIR = [[16_400, 500, 500]]
PROMPTS, BRANCHES, PROMPT_TOKENS, STEP = 16, 4, 512, 256
ADVICE = "Results stay right, and jobs are slower. Another release of torch or of the driver may mend it."


def check_kernels(model: str | None) -> Iterator[Check]:
    """Check and time each fused kernel, at the size of `model`'s attention heads if there is one."""
    if not uses_bf16():
        yield Check("kernels", "note", "the fused ones need a GPU with bf16")
        return
    size = head_size(ChatTemplate(model, ChatConfig(chat_template="plain")).model_config) if model else HEAD_SIZE
    kernels = proven_kernels(default_device(), torch.bfloat16, size)
    flash_alone = replace(kernels, passed=(FLASH,))
    cases: dict[str, tuple[str, Callable[[], float]]] = {
        FLASH: ("ten short pairs, with gradients", partial(_attention, SHORT_PAIRS, kernels, PLAIN)),
        CUDNN: ("a prompt of 16k, beside flash attention", partial(_attention, LONG_PAIR, kernels, flash_alone)),
        DECODING: (f"{PROMPTS} prompts × {BRANCHES}", partial(_decoding, kernels)),
        NORM: ("4,096 tokens, with gradients", _norm),
    }
    for name in kernels.passed:
        case, speed = cases[name]
        yield Check(name, "ok", f"right; timed on {case}", speed=speed())
    for name, problem in kernels.failed.items():
        yield Check(name, "note", f"not used: {problem}", ADVICE)


def _attention(groups: list[list[int]], fast: Kernels, plain: Kernels) -> float:
    inputs = [tensor.requires_grad_() for tensor in _heads(sum(map(sum, groups)), fast)]

    def run(layout: SharedRow) -> None:
        output = layout.attend(0, *inputs, _rule(fast))  # pyright: ignore[reportCallIssue]
        torch.autograd.grad(output, inputs, output.detach())

    return times_as_fast(partial(run, SharedRow(groups, fast)), partial(run, SharedRow(groups, plain)))


@torch.no_grad()
def _decoding(kernels: Kernels) -> float:
    q, k, v = _heads(PROMPTS * BRANCHES, kernels)
    prompts = PromptCache([torch.zeros(PROMPT_TOKENS)] * PROMPTS)
    branches = BranchCache(prompts, [BRANCHES] * PROMPTS, STEP + 1)
    for cache in (prompts, branches):
        for buffer in cache.buffers(0, k[0], v[0]):
            buffer.normal_()
    rows = [DecodingRow(branches, chosen, q.device) for chosen in (kernels, PLAIN)]
    for row in rows:
        row.go_to(STEP)
    fast, plain = (partial(row.attend, 0, q, k, v, _rule(kernels)) for row in rows)
    return times_as_fast(fast, plain)


def _norm() -> float:
    stock = LlamaRMSNorm(WIDTH).to(default_device(), torch.bfloat16)
    x = _random(4096, WIDTH).requires_grad_()

    def run(norm: Callable[[Tensor], Tensor]) -> None:
        torch.autograd.grad(output := norm(x), x, output.detach())

    return times_as_fast(partial(run, lambda x: rms_norm(x, stock.weight, 1e-6)), partial(run, stock))


def _rule(kernels: Kernels) -> Rule:
    return Rule((kernels.head_size or HEAD_SIZE) ** -0.5, dropout=0.0, window=None, softcap=None, sinks=None)


def _heads(tokens: int, kernels: Kernels) -> list[Tensor]:
    size = kernels.head_size or HEAD_SIZE
    return [_random(1, tokens, heads, size).transpose(1, 2) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=default_device())
