"""The layout of a decoding step: the newest token of each live branch, which sees its prompt and its own branch.

Imports only torch and transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from ..attention import Convolution, Recurrence, Rule
from ..kernels.chosen import DECODING, Kernels
from ..kernels.flash import FlashCall
from ..uploads import upload
from .branch_cache import BranchCache

# A long prompt is read in parts side by side, or most of the GPU would be idle.
PART_TOKENS = 512
MOST_PARTS = 128  # Over all the prompts.
MOST_SEQUENCES = 2**16 - 1  # In one call of the flash kernel.


@dataclass(frozen=True)
class Indices:
    """Where the live branches and their prompts are in the caches. All are on one device."""

    places: Tensor  # [branches]
    prompt_starts: Tensor  # [prompts]
    prompt_lengths: Tensor
    branch_counts: Tensor


class DecodingRow:
    """Serves every step for as long as the same branches are live.

    Where `is_static`, a step reads nothing but tensors on the device, and so can be replayed as a CUDA graph.
    """

    def __init__(self, cache: BranchCache, kernels: Kernels, device: torch.device) -> None:
        self._cache, self._kernels = cache, kernels
        self._live = [number for number, count in enumerate(cache.counts) if count]
        self._lengths = [len(cache.prompts.prompts[number]) for number in self._live]
        self._indices: dict[torch.device, Indices] = {}
        self._calls: dict[tuple[object, ...], tuple[FlashCall, FlashCall]] = {}
        self._step = 0
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        """How many tokens each branch has before the one that is being run."""
        self.is_static = True
        self._on(device)

    def go_to(self, step: int) -> None:
        self._step = step
        self.step.fill_(step)

    def start_pass(self) -> None:
        """Forget the last pass's kernel calls, so that the first layers of this one work them out from `step`."""
        self._calls.clear()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        places, step = self._on(q.device).places, self.step.to(q.device)
        for buffer, new in zip(self._cache.buffers(layer, k[0], v[0]), (k[0], v[0]), strict=True):
            buffer[places, :, step] = new.transpose(0, 1)
        fits = len(places) * k.shape[1] <= MOST_SEQUENCES
        if fits and rule.is_fusable and self._kernels.can_attend(DECODING, q, v):
            return self._fused(layer, q[0], rule)[None]
        self.is_static = False
        queries = q[0].split([self._cache.counts[number] for number in self._live], 1)
        with torch.autocast(q.device.type, enabled=False):
            outputs = [self._plain(layer, *both, rule) for both in zip(self._live, queries, strict=True)]
        return torch.cat(outputs, 1)[None]

    def convolve(self, layer: int, x: Tensor, convolution: Convolution) -> Tensor:
        states = self._cache.states
        window = torch.cat([states[layer, "history"], x.transpose(0, 1)], 1)
        states[layer, "history"] = window[:, 1:]
        return convolution.run(window)[None, :, -1]

    def recur(self, layer: int, inputs: Sequence[Tensor], recurrence: Recurrence) -> Tensor:
        states = self._cache.states
        output, states[layer, "state"] = recurrence([x.transpose(0, 1) for x in inputs], states[layer, "state"])
        return output.transpose(0, 1)

    def _plain(self, layer: int, prompt: int, q: Tensor, rule: Rule) -> Tensor:
        """[heads, branches, head size]: the attention of one prompt's branches, with scores in fp32."""
        prompts, block = self._cache.prompts, self._cache.blocks[prompt]
        start, end, seen = prompts.starts[prompt], prompts.starts[prompt + 1], self._step + 1
        hidden = max(0, end - start + seen - rule.window) if rule.window else 0
        k_prompt, v_prompt = (buffer[:, min(start + hidden, end) : end] for buffer in prompts.layers[layer])
        in_sight = slice(max(0, start + hidden - end), seen)
        k_branch, v_branch = (buffer[block : block + q.shape[1], :, in_sight] for buffer in self._cache.layers[layer])

        q = q.float().unflatten(0, (len(k_prompt), -1)) * rule.scale  # [key heads, heads for each, branches, size]
        to_prompt = (q.flatten(1, 2) @ k_prompt.float().mT).unflatten(1, q.shape[1:3])
        to_branch = (q.permute(2, 0, 1, 3) @ k_branch.float().mT).permute(1, 2, 0, 3)
        weights = rule.softmax(rule.cap(torch.cat([to_prompt, to_branch], -1))).to(v_branch.dtype)
        to_prompt, to_branch = weights.split([to_prompt.shape[-1], to_branch.shape[-1]], -1)
        output = (to_prompt.flatten(1, 2) @ v_prompt).unflatten(1, q.shape[1:3])
        output += (to_branch.permute(2, 0, 1, 3) @ v_branch).permute(1, 2, 0, 3)
        return output.flatten(0, 1)

    def _fused(self, layer: int, q: Tensor, rule: Rule) -> Tensor:
        """[heads, branches, head size], from two calls whose results are weighted by their log-sum-exps.

        The heads that share a key head count as that many queries of it, so that each key is read once.
        """
        k_prompt, v_prompt = (buffer.transpose(0, 1) for buffer in self._cache.prompts.layers[layer])
        k_branch, v_branch = (buffer.flatten(0, 2)[:, None] for buffer in self._cache.layers[layer])
        q = q.transpose(0, 1).unflatten(1, (k_prompt.shape[1], -1))
        branches, key_heads, group, size = q.shape
        if (key := (q.device, key_heads, group, rule.window)) not in self._calls:
            self._calls[key] = self._to_prompts(q.device, group, rule.window), self._to_branches(*key)
        to_prompts, to_branches = self._calls[key]

        parts = self._parts(rule.window)
        repeated = q.transpose(1, 2).expand(parts, -1, -1, -1, -1).reshape(-1, key_heads, size)
        from_prompts = to_prompts.forward(repeated, k_prompt, v_prompt, rule.scale)
        from_branches = to_branches.forward(q.reshape(-1, 1, size), k_branch, v_branch, rule.scale)

        outputs = [from_prompts.output.reshape(parts, branches, group, key_heads, size).transpose(2, 3)]
        outputs.append(from_branches.output.reshape(1, *q.shape))
        lses = [from_prompts.lse.reshape(key_heads, parts, branches, group).permute(1, 2, 0, 3)]
        lses.append(from_branches.lse.reshape(1, branches, key_heads, group))
        if rule.sinks is not None:
            lses.append(rule.sinks.float().view(key_heads, group).expand(1, branches, -1, -1))
        # The kernel marks a part without keys by an infinite log-sum-exp.
        weights = torch.cat(lses).nan_to_num(nan=torch.nan, posinf=-torch.inf).softmax(0)[: parts + 1]
        output = (torch.cat(outputs) * weights[..., None]).sum(0).to(q.dtype)
        return output.flatten(1, 2).transpose(0, 1)

    def _parts(self, window: int | None) -> int:
        longest = min(max(self._lengths), window or torch.inf)
        return max(1, min(ceil(longest / PART_TOKENS), MOST_PARTS // len(self._live)))

    def _to_prompts(self, device: torch.device, group: int, window: int | None) -> FlashCall:
        """The call over the prompts: a sequence for each part of each, with the queries of all its branches."""
        indices, parts = self._on(device), self._parts(window)
        starts, lengths = indices.prompt_starts, indices.prompt_lengths
        if window:
            in_sight = torch.minimum(lengths, (window - 1 - self.step.to(device)).clamp(min=0))
            starts, lengths = starts + lengths - in_sight, in_sight
        edges = starts + lengths * torch.arange(parts + 1, device=device)[:, None] // parts
        query_counts = (indices.branch_counts * group).repeat(parts)
        return FlashCall(
            query_starts=torch.nn.functional.pad(query_counts.cumsum(0), (1, 0)).int(),
            key_starts=_with_end(edges[:-1].flatten(), self._cache.prompts.starts[-1]),
            key_counts=edges.diff(dim=0).flatten().int(),
            most_queries=max(self._cache.counts) * group,
            most_keys=ceil(max(self._lengths) / parts),
        )

    def _to_branches(self, device: torch.device, key_heads: int, group: int, window: int | None) -> FlashCall:
        """The call over the branches: a sequence for each key head of each branch."""
        capacity, seen = self._cache.capacity, self.step.to(device) + 1
        in_sight = seen.clamp(max=window) if window else seen
        rows = (self._on(device).places[:, None] * key_heads + torch.arange(key_heads, device=device)).flatten()
        return FlashCall(
            query_starts=torch.arange(0, (len(rows) + 1) * group, group, dtype=torch.int32, device=device),
            key_starts=_with_end(rows * capacity + (seen - in_sight), self._cache.blocks[-1] * key_heads * capacity),
            key_counts=in_sight.int().repeat(len(rows)),
            most_queries=group,
            most_keys=capacity,
        )

    def _on(self, device: torch.device) -> Indices:
        if device not in self._indices:
            starts = [self._cache.prompts.starts[number] for number in self._live]
            counts = [self._cache.counts[number] for number in self._live]
            tensors = (self._cache.places(), *map(torch.tensor, (starts, self._lengths, counts)))
            self._indices[device] = Indices(*(upload(tensor, device) for tensor in tensors))
        return self._indices[device]


def _with_end(starts: Tensor, end: int) -> Tensor:
    return torch.nn.functional.pad(starts, (0, 1), value=end).int()
