"""Running a batch's prompts into their cache: short ones together, long ones in pieces, and a common start once.

Imports only torch and transformers.
"""

from bisect import bisect, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attention import Convolution, Recurrence, Rule, causal_attention, split_inputs
from ..kernels.chosen import DECODING, Kernels
from ..kernels.flash import FlashCall, starts_of
from ..uploads import upload
from .branch_cache import PromptCache, common_prefix


@dataclass(frozen=True)
class Piece:
    """The tokens `start` to `end` of a prompt."""

    prompt: int
    start: int
    end: int
    copied_from: Tensor | None = None
    """The slots from which the tokens before `start` are still to be copied."""


def prefill_rows(
    cache: PromptCache, earlier: PromptCache | None, budget: int, is_recurrent: bool = False
) -> Iterator[list[Piece]]:
    """What is left to run of each prompt, in rows of at most `budget` tokens.

    A recurrent model runs each prompt whole, since its state in the middle of another prompt is not kept.
    """
    wholes = [Piece(number, 0, len(ids)) for number, ids in enumerate(cache.prompts)]
    row: list[Piece] = []
    room = budget
    for rest in wholes if is_recurrent else _after_known_starts(cache, earlier):
        for start in range(rest.start, rest.end, budget):
            end = min(start + budget, rest.end)
            if end - start > room:
                yield row
                row, room = [], budget
            row.append(Piece(rest.prompt, start, end, rest.copied_from if start == rest.start else None))
            room -= end - start
    yield row


def _after_known_starts(cache: PromptCache, earlier: PromptCache | None) -> list[Piece]:
    """The rest of each prompt, after what it has in common with one before it or with one of the `earlier` batch."""
    rests: list[Piece] = []
    origins: list[Tensor] = []  # For each prompt: the slot in which each token's keys and values first appear.
    old_slots, new_slots = [], []
    this_batch, last_batch = _KnownPrompts([]), _KnownPrompts(earlier.prompts if earlier else [])
    for number, ids in enumerate(cache.prompts):
        slots = cache.slots(number)
        (common_now, other), (common_before, old) = this_batch.best_match(ids), last_batch.best_match(ids)
        this_batch.add(ids)
        if common_now > common_before:
            rests.append(Piece(number, common_now, len(ids), origins[other][:common_now]))
            origins.append(torch.cat([origins[other][:common_now], slots[common_now:]]))
            continue
        rests.append(Piece(number, common_before, len(ids)))
        origins.append(slots)
        if earlier and common_before:
            old_slots.append(earlier.slots(old)[:common_before])
            new_slots.append(slots[:common_before])
    if earlier and old_slots:
        cache.take_from(earlier, torch.cat(old_slots), torch.cat(new_slots))
    return rests


class _KnownPrompts:
    """Finds the prompt that starts most like a new one. They are kept sorted, so it is one of two neighbours."""

    def __init__(self, prompts: Sequence[Tensor]) -> None:
        self._prompts: list[Tensor] = []
        self._sorted: list[tuple[bytes, int]] = []
        for ids in prompts:
            self.add(ids)

    def add(self, ids: Tensor) -> None:
        insort(self._sorted, (ids.int().numpy().tobytes(), len(self._prompts)))
        self._prompts.append(ids)

    def best_match(self, ids: Tensor) -> tuple[int, int]:
        """The longest common start's length, and its prompt's number. The last token is left, for its logits."""
        place = bisect(self._sorted, (ids.int().numpy().tobytes(), 0))
        neighbours = [number for _, number in self._sorted[max(0, place - 1) : place + 1]]
        length, number = max(((common_prefix(ids[:-1], self._prompts[n]), n) for n in neighbours), default=(0, 0))
        # The rest then needs a mask, which some kernels build in full: that only pays when much is saved.
        return (length, number) if 8 * length >= len(ids) else (0, 0)


class PrefillRow:
    """The layout of one forward pass over pieces of prompts."""

    def __init__(self, cache: PromptCache, pieces: Sequence[Piece], kernels: Kernels, device: torch.device) -> None:
        self._cache, self._pieces, self._kernels = cache, pieces, kernels
        self._lengths = [piece.end - piece.start for piece in pieces]
        self._slots = upload(torch.cat([cache.slots(p.prompt)[p.start : p.end] for p in pieces]), device)
        self._copies: tuple[Tensor, Tensor] | None = None
        if copying := [piece for piece in pieces if piece.copied_from is not None]:
            sources = torch.cat([piece.copied_from for piece in pieces if piece.copied_from is not None])
            targets = torch.cat([cache.slots(piece.prompt)[: piece.start] for piece in copying])
            self._copies = upload(sources, device), upload(targets, device)
        self._calls: dict[torch.device, FlashCall] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        keys, values = self._cache.buffers(layer, k[0], v[0])
        for buffer, new in ((keys, k[0]), (values, v[0])):
            buffer.index_copy_(1, self._slots.to(q.device), new)
            if self._copies:  # Their sources may be in this very row.
                sources, targets = (slots.to(q.device) for slots in self._copies)
                buffer.index_copy_(1, targets, buffer[:, sources])
        if rule.is_fusable and self._kernels.can_attend(DECODING, q, v):
            call = replace(self._call(q.device), window=rule.window)
            result = call.forward(q[0].transpose(0, 1), keys.transpose(0, 1), values.transpose(0, 1), rule.scale)
            output = result.output.transpose(0, 1)
            if rule.sinks is not None:
                output.mul_(torch.sigmoid(result.lse - rule.sinks[:, None])[..., None])
            return output[None]
        outputs = []
        for piece, queries in zip(self._pieces, q.split(self._lengths, 2), strict=True):
            seen = slice(start := self._cache.starts[piece.prompt], start + piece.end)
            outputs.append(causal_attention(queries, keys[None, :, seen], values[None, :, seen], rule))
        return torch.cat(outputs, 2)

    def convolve(self, layer: int, x: Tensor, convolution: Convolution) -> Tensor:
        key, parts, histories = (layer, "history"), x.split(self._lengths, 1), []
        for piece, part in zip(self._pieces, parts, strict=True):
            before = self._state_before(key, piece)
            histories.append(convolution.no_history(x) if before is None else before)
            self._cache.put_state(key, piece.prompt, convolution.history(histories[-1], part))
        return convolution.after(histories, parts)

    def recur(self, layer: int, inputs: Sequence[Tensor], recurrence: Recurrence) -> Tensor:
        key, outputs = (layer, "state"), []
        for piece, part in zip(self._pieces, split_inputs(inputs, self._lengths), strict=True):
            output, state = recurrence(part, self._state_before(key, piece))
            self._cache.put_state(key, piece.prompt, state)
            outputs.append(output)
        return torch.cat(outputs, 1)

    def _state_before(self, key: tuple[int, str], piece: Piece) -> Tensor | None:
        return self._cache.states[key][piece.prompt][None].clone() if piece.start else None

    def _call(self, device: torch.device) -> FlashCall:
        if device not in self._calls:
            starts = [*(self._cache.starts[piece.prompt] for piece in self._pieces), self._cache.starts[-1]]
            counts = [piece.end for piece in self._pieces]
            self._calls[device] = FlashCall(
                query_starts=starts_of(self._lengths, device),
                key_starts=upload(torch.tensor(starts, dtype=torch.int32), device),
                key_counts=upload(torch.tensor(counts, dtype=torch.int32), device),
                most_queries=max(self._lengths),
                most_keys=max(counts),
                causal=True,
            )
        return self._calls[device]
