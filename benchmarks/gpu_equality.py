"""The shared pass in bf16 against a plain forward.

Two right computations in bf16 differ by their rounding. So both are held to a plain forward in fp32, and the shared
pass may be only a little further from it than the plain one is.
"""

import copy
import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.passes import TokenGroup
from models.sampler import Sampler

from .gpu_sides import DEVICE, for_training, outputs, random_group, random_model, with_adapters

ALLOWED = 3  # Times the plain forward's error.
# Without SDPA's unfused kernel, a call that would take memory quadratic in the length fails.
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def check_equality(architectures: dict[str, dict[str, Any]], prompt: int) -> None:
    print("\n### Relative error in bf16, against a plain forward in fp32\n")
    print("| Architecture | What | Plain | Shared | Verdict |\n| --- | --- | --- | --- | --- |")
    failures = 0
    for name, config in architectures.items():
        shapes = [[prompt, prompt // 8, 1, *range(3, 9)], [7, prompt // 8, *range(3, 16)]]
        groups = [random_group(config, lengths) for lengths in shapes]
        for scorer in (False, True):
            for what, plain, shared in _errors(config, groups, scorer):
                failures += not (passed := shared <= ALLOWED * plain)
                print(f"| {name} | {what} | {plain:.2e} | {shared:.2e} | {'equal' if passed else 'DIFFERS'} |")
    if failures:
        raise SystemExit(f"{failures} results of the shared pass differ from a plain forward's.")
    gc.collect()
    torch.cuda.empty_cache()


def _errors(config: dict[str, Any], groups: Sequence[TokenGroup], scorer: bool) -> list[tuple[str, float, float]]:
    model = with_adapters(random_model(config, scorer), scorer)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.set_attn_implementation("eager")  # transformers' SDPA leaves out soft-capping.
    apart = [TokenGroup(group.prompt, [response]) for group in groups for response in group.responses]

    def results(
        shared: bool, bf16: bool = True, weights: torch.dtype | None = None, tile: int | None = None
    ) -> dict[str, Tensor]:
        own = for_training(copy.deepcopy(model).to(weights) if weights else copy.deepcopy(model), shared, tile)
        with sdpa_kernel(FUSED):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
                each = outputs(own, groups if shared else apart, scorer, shared)
                decoded = {} if scorer or tile else {"sampler": _first_tokens(own, groups, each, shared)}
            values = torch.cat(each)
            (values @ torch.linspace(-1, 2, len(values), device=DEVICE)).backward()
        gradients = torch.cat([p.grad.flatten().float() for p in own.parameters() if p.requires_grad])
        kind = "scores" if scorer else "log-probabilities"
        return {kind: values.detach(), f"gradients of {kind}": gradients} | decoded

    exact, plain = results(shared=False, bf16=False, weights=torch.float32), results(shared=False)
    variants = {
        "": {},
        ", fp32 weights": {"weights": torch.float32},
        ", offloaded and tiled": {"tile": len(groups[0].prompt) // 3},
    }
    return [
        (what + note, *(float((own - exact[what]).norm() / exact[what].norm()) for own in (plain[what], ours)))
        for note, settings in variants.items()
        for what, ours in results(shared=True, **settings).items()
    ]


def _first_tokens(model: Any, groups: Sequence[TokenGroup], logprobs: list[Tensor], shared: bool) -> Tensor:
    """The log-probability of each response's first three tokens: one from the prefill, and two from decoding."""
    if not shared:
        return torch.stack([own[:3].sum() for own in logprobs]).detach().cpu()
    starts = [TokenGroup(group.prompt, [ids[:3] for ids in group.responses]) for group in groups]
    return torch.cat(Sampler(model, ()).likelihoods(starts))
