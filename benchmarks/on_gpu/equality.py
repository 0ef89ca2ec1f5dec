"""The shared pass and the sampler in bf16 against a plain forward.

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

from prefloop.models.attention import CUDNN_FROM
from prefloop.models.kernels.lora import reorder_adapters
from prefloop.models.kernels.tiles import tile_mlps
from prefloop.models.loading.adapters import LoraConfig, with_adapters
from prefloop.models.passes import TokenGroup, sequence_scores, token_logprobs, unwrapped
from prefloop.models.sampling.sampler import Sampler

from ..sides.settings import with_seeded_weights
from .models import DEVICE, Config, random_model
from .sides import as_loaded, random_group

ALLOWED = 3  # Times the plain forward's error.
DECODED = 24  # Tokens, which are enough for the sampler to use a CUDA graph.
# Without SDPA's unfused kernel, a call that would take memory quadratic in the length fails.
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def check_equality(architectures: dict[str, Config], prompt: int | None) -> bool:
    """Print each architecture's errors, and return whether all are small enough.

    By default a prompt is longer than a window and a piece of the prefill, and without a window it reaches cuDNN.
    """
    print("\n### Relative error in bf16, against a plain forward in fp32\n")
    print("| Architecture | What | Plain | Shared | Verdict |\n| --- | --- | --- | --- | --- |")
    failures = 0
    for name, config in architectures.items():
        length = prompt or (4500 if "sliding_window" in config else CUDNN_FROM + 100)
        shapes = [[length, length // 8, 1, DECODED], [7, length // 8, *range(3, 16)]]
        groups = [random_group(config, lengths) for lengths in shapes]
        for scorer in (False, True):
            for what, plain, shared in _errors(config, groups, scorer):
                failures += not (passed := shared <= ALLOWED * plain)
                print(f"| {name} | {what} | {plain:.2e} | {shared:.2e} | {'equal' if passed else 'DIFFERS'} |")
            gc.collect()
            torch.cuda.empty_cache()
    return not failures


def _errors(config: Config, groups: Sequence[TokenGroup], scorer: bool) -> list[tuple[str, float, float]]:
    model = with_seeded_weights(with_adapters(random_model(config, scorer), LoraConfig(), [], scorer))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.set_attn_implementation("eager")  # transformers' SDPA leaves out soft-capping.

    def results(
        shared: bool, bf16: bool = True, weights: torch.dtype | None = None, tile: int | None = None
    ) -> dict[str, Tensor]:
        twin = copy.deepcopy(model).to(weights) if weights else copy.deepcopy(model)
        with sdpa_kernel(FUSED):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
                _for_training(twin, shared, tile)
                outputs = _shared_outputs(twin, groups, scorer) if shared else _plain_outputs(twin, groups, scorer)
                decoded = {} if scorer or tile else {"sampler": _first_tokens(twin, groups, outputs, shared)}
            values = torch.cat(outputs)
            (values @ torch.linspace(-1, 2, len(values), device=DEVICE)).backward()
        gradients = torch.cat([p.grad.flatten().float() for p in twin.parameters() if p.requires_grad])
        kind = "scores" if scorer else "log-probabilities"
        return {kind: values.detach(), f"gradients of {kind}": gradients} | decoded

    exact, plain = results(shared=False, bf16=False, weights=torch.float32), results(shared=False)
    variants = {
        "": {},
        ", fp32 weights": {"weights": torch.float32},
        ", offloaded and tiled": {"tile": len(groups[0].prompt) // 3},
    }
    errors = []
    for note, settings in variants.items():
        for what, ours in results(shared=True, **settings).items():
            errors.append((what + note, _relative_error(plain[what], exact[what]), _relative_error(ours, exact[what])))
    return errors


def _relative_error(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm())


def _for_training(model: Any, shared: bool, tile: int | None) -> None:
    """Set the model up as a training job would. With `tile`, activations are offloaded too."""
    if shared:
        as_loaded(unwrapped(model), lora=False)
        reorder_adapters(model)
    if tile:
        tile_mlps(model, tile)
    model.activation_checkpointing_enable(offload=bool(tile) and DEVICE != "cpu")
    model.train()


def _shared_outputs(model: Any, groups: Sequence[TokenGroup], scorer: bool) -> list[Tensor]:
    """For each response: its score, or its tokens' log-probabilities."""
    return list(sequence_scores(model, groups)[:, None]) if scorer else token_logprobs(model, groups)


def _plain_outputs(model: Any, groups: Sequence[TokenGroup], scorer: bool) -> list[Tensor]:
    """The same from transformers' own forward, on one conversation at a time."""
    outputs = []
    for group in groups:
        for ids in group.responses:
            row = torch.cat([group.prompt, ids])[None].to(DEVICE)
            if scorer:
                outputs.append(model(input_ids=row, use_cache=False).logits[0].float())
            else:
                logits = model(input_ids=row, use_cache=False, logits_to_keep=len(ids) + 1).logits[0]
                outputs.append(logits.float().log_softmax(-1)[range(len(ids)), ids])
    return outputs


def _first_tokens(model: Any, groups: Sequence[TokenGroup], logprobs: list[Tensor], shared: bool) -> Tensor:
    """The log-probability of each response's first tokens: one from the prefill, and the others from decoding."""
    if not shared:
        return torch.stack([tokens[:DECODED].sum() for tokens in logprobs]).detach().cpu()
    starts = [TokenGroup(group.prompt, [ids[:DECODED] for ids in group.responses]) for group in groups]
    return torch.cat(Sampler(model, ()).likelihoods(starts))
