"""The sampler's keys and values: each prompt's once, and beside them those of every branch that grows from it.

Imports only torch and transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .attention import Rule, causal_attention

KeysAndValues = dict[int, tuple[Tensor, Tensor]]  # By layer.


@dataclass
class PromptCache:
    """The layout of a prefill, chunk after chunk. `length` tokens are in it so far."""

    ids: Tensor
    length: int = 0
    layers: KeysAndValues = field(default_factory=dict)  # [1, key heads, the prompt's tokens, head size]

    @classmethod
    def after(cls, ids: Tensor, others: Sequence["PromptCache"]) -> "PromptCache":
        """A cache that already holds what an earlier prompt's start has in common with this one."""
        # The last token is always run, for its logits.
        matches = [(common_prefix(ids[:-1], other.ids), other) for other in others]
        reused, best = max(matches, key=lambda match: match[0], default=(0, None))
        cache = cls(ids)
        # The rest then needs a mask, which some kernels build in full: that only pays when much is saved.
        if best and 8 * reused >= len(ids):
            for layer, (k, v) in best.layers.items():
                cache._extend(layer, k[:, :, :reused], v[:, :, :reused])
            cache.length = reused
        return cache

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return causal_attention(q, *self._extend(layer, k, v), rule)

    def _extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Write the next tokens' keys and values in place, and return all up to them."""
        if layer not in self.layers:
            shape = (1, k.shape[1], len(self.ids))
            self.layers[layer] = (k.new_empty(*shape, k.shape[3]), v.new_empty(*shape, v.shape[3]))
        keys, values = (whole[:, :, : self.length + k.shape[2]] for whole in self.layers[layer])
        keys[:, :, self.length :], values[:, :, self.length :] = k, v
        return keys, values


@dataclass
class Branches:
    """The live continuations of one prompt, which all have the same length."""

    prompt: PromptCache
    count: int
    capacity: int
    length: int = 0  # Tokens in each, without the one that is being run.
    layers: KeysAndValues = field(default_factory=dict)  # [key heads, branches, capacity, head size]

    def keep(self, branches: list[int]) -> None:
        if len(branches) < self.count:
            self.count = len(branches)
            self.layers = {layer: (k[:, branches], v[:, branches]) for layer, (k, v) in self.layers.items()}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """One new token for each branch, which sees the prompt and its own branch."""
        heads, seen = k.shape[1], self.length + 1
        if layer not in self.layers:
            shape = (heads, self.count, self.capacity)
            self.layers[layer] = (k.new_empty(*shape, k.shape[3]), v.new_empty(*shape, v.shape[3]))
        k_own, v_own = self.layers[layer]
        k_own[:, :, self.length], v_own[:, :, self.length] = k[0], v[0]
        k_prompt, v_prompt = self.prompt.layers[layer]

        total = k_prompt.shape[2] + seen
        first = max(0, total - (rule.window or total))
        own = slice(max(0, first - k_prompt.shape[2]), seen)
        k_prompt, v_prompt = k_prompt[0, :, first:], v_prompt[0, :, first:]

        q = q[0].unflatten(0, (heads, -1)) * rule.scale  # [key heads, query heads for each, branches, head size]
        to_prompt = (q.flatten(1, 2) @ k_prompt.mT).unflatten(1, q.shape[1:3])
        to_own = (q.transpose(1, 2) @ k_own[:, :, own].mT).transpose(1, 2)
        weights = rule.softmax(rule.cap(torch.cat([to_prompt, to_own], -1))).to(v.dtype)
        to_prompt, to_own = weights.split([to_prompt.shape[-1], to_own.shape[-1]], -1)
        output = (to_prompt.flatten(1, 2) @ v_prompt).unflatten(1, q.shape[1:3])
        output += (to_own.transpose(1, 2) @ v_own[:, :, own]).transpose(1, 2)
        return output.flatten(0, 1)[None]


@dataclass(frozen=True)
class DecodingRow:
    """The layout of one step: the newest token of each live branch, prompt after prompt."""

    prompts: Sequence[Branches]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        counts = [branches.count for branches in self.prompts]
        pieces = zip(self.prompts, q.split(counts, 2), k.split(counts, 2), v.split(counts, 2), strict=True)
        return torch.cat([branches.attend(layer, q, k, v, rule) for branches, q, k, v in pieces], 2)


def common_prefix(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())
