"""The sampler's keys and values: each prompt's once, and beside them those of every branch that grows from it.

Both are in buffers that are made once for a batch, and written in place. Imports only torch.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..uploads import upload

KeysAndValues = dict[int, tuple[Tensor, Tensor]]  # By layer.
States = dict[tuple[int, str], Tensor]  # By recurrent layer and the state's name.


class PromptCache:
    """The prompts of a batch, one after another. A token's place among them is its slot."""

    def __init__(self, prompts: Sequence[Tensor]) -> None:
        self.prompts = [ids.cpu() for ids in prompts]
        self.starts = [0, *accumulate(map(len, prompts))]
        self.layers: KeysAndValues = {}  # [key heads, slots, head size]
        self.states: States = {}  # [prompts, ...], each after as many tokens as have been run.

    def buffers(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. `k` and `v` are like them, for any number of tokens."""
        if layer not in self.layers:
            shape = (len(k), self.starts[-1])
            self.layers[layer] = (k.new_empty(*shape, k.shape[-1]), v.new_empty(*shape, v.shape[-1]))
        return self.layers[layer]

    def put_state(self, key: tuple[int, str], prompt: int, state: Tensor) -> None:
        """Keep one prompt's state [1, ...]."""
        if key not in self.states:
            self.states[key] = state.new_empty(len(self.prompts), *state.shape[1:])
        self.states[key][prompt] = state[0]

    def slots(self, prompt: int) -> Tensor:
        return torch.arange(self.starts[prompt], self.starts[prompt + 1])

    def take_from(self, earlier: "PromptCache", sources: Tensor, slots: Tensor) -> None:
        """Fill these slots from the cache of an earlier batch, which is freed layer by layer to make room."""
        while earlier.layers:
            layer, old = earlier.layers.popitem()
            there, here = (upload(places, old[0].device) for places in (sources, slots))
            for buffer, old_buffer in zip(self.buffers(layer, *old), old, strict=True):
                buffer.index_copy_(1, here, old_buffer[:, there])


class BranchCache:
    """The branches that are being decoded, which all have the same length.

    Each prompt has a block of places, and its live branches fill the start of that block in their order.
    """

    def __init__(self, prompts: PromptCache, counts: Sequence[int], capacity: int) -> None:
        self.prompts, self.capacity = prompts, capacity
        self.counts = list(counts)
        """How many live branches each prompt has."""
        self.blocks = [0, *accumulate(counts)]
        self.layers: KeysAndValues = {}  # [places, key heads, capacity, head size]
        self.states: States = {}  # [live branches, ...]

    def buffers(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. `k` and `v` are [key heads, any number of tokens, head size]."""
        if layer not in self.layers:
            shape = (self.blocks[-1], len(k), self.capacity)
            self.layers[layer] = (k.new_empty(*shape, k.shape[-1]), v.new_empty(*shape, v.shape[-1]))
        return self.layers[layer]

    def allocate(self) -> None:
        """Make all buffers now, after the prefill. On a graph's own stream they could not reuse freed memory."""
        for layer, (k, v) in self.prompts.layers.items():
            self.buffers(layer, k, v)
        while self.prompts.states:
            key, states = self.prompts.states.popitem()
            self.states[key] = states[upload(self.owners(), states.device)]

    def owners(self) -> Tensor:
        """[live branches]: the number of each one's prompt."""
        return torch.repeat_interleave(torch.tensor(self.counts))

    def places(self) -> Tensor:
        """[live branches]: the place of each one in the buffers."""
        blocks = zip(self.blocks, self.counts, strict=False)
        return torch.cat([torch.arange(start, start + count) for start, count in blocks])

    def keep(self, kept: Tensor, length: int) -> None:
        """Drop the live branches that are false in `kept`. Later ones of a block move up, with `length` tokens."""
        before = self.places()[kept]
        self.counts = self.owners()[kept].bincount(minlength=len(self.counts)).tolist()
        after = self.places()
        for key, states in self.states.items():
            self.states[key] = states[upload(kept.nonzero()[:, 0], states.device)]
        if (moves := before != after).any():
            for buffers in self.layers.values():
                old, new = (upload(places[moves], buffers[0].device) for places in (before, after))
                for buffer in buffers:
                    buffer[new, :, :length] = buffer[old, :, :length]


def common_prefix(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())
