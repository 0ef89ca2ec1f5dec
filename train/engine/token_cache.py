"""Tokens that outlive a run, so that a resume or a sweep does not tokenise its rows again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ...core import ranks
from ...core.caching.disk_cache import DiskCache
from ...data.records import Group
from ...models.chat.template import Encoder
from ...models.passes import Branch, TokenGroup

FOLDER, FOLDER_BYTES = "tokens-v1", 10 * 2**30
INTEGER = np.dtype("<i4")
SAME_PROMPT = -1

Ids = NDArray[np.int32]


class TokenCache:
    """The tokens of a chunk of groups, under a hash of those groups and of all that their encoder depends on.

    Nothing is kept of an encoder that cannot say what it depends on.
    """

    def __init__(self, encode: Callable[[Group], TokenGroup]) -> None:
        self._encode = encode.quietly if isinstance(encode, Encoder) else encode
        self._fingerprint = encode.fingerprint() if isinstance(encode, Encoder) else None
        self.allows_threads = self._fingerprint is not None
        self._disk = DiskCache(FOLDER, FOLDER_BYTES)
        # Of a data set that is larger than the folder, the start stays. Its end would push out what is read first.
        self._room = ranks.share_of(FOLDER_BYTES * 9 // 10)

    def packed(self, groups: Sequence[Group]) -> bytes:
        """The groups' tokens, for `unpacked` to read."""
        if self._fingerprint is None:
            return pack(map(self._encode, groups))
        content = xxhash.xxh3_128(self._fingerprint.encode())
        for group in groups:
            content.update(repr(group).encode())  # Unlike `digest`, it keeps the order of keys, as templates do.
        key = content.hexdigest()
        if (chunk := self._disk.get(key)) is None:
            chunk = pack(map(self._encode, groups))
            if len(chunk) <= self._room:
                self._disk.put(key, chunk)
        self._room -= len(chunk)
        return chunk


def pack(groups: Iterable[TokenGroup]) -> bytes:
    """Write the groups as 32-bit integers.

    For each group: whether it is truncated, its numbers of branches and of branch counts, the lengths of its prompt and
    branches, the counts, and the ids. A prompt that equals the one before has the length SAME_PROMPT, and no ids. An id
    that is masked has its bits inverted, which makes it negative.
    """
    parts, previous = [], None
    for group in groups:
        repeats = previous is not None and torch.equal(group.prompt, previous)
        prompt_length, *response_lengths = group.lengths()
        parts.append([group.truncated, len(response_lengths), len(group.branch_counts)])
        parts.append([SAME_PROMPT if repeats else prompt_length, *response_lengths, *group.branch_counts])
        parts += [] if repeats else [group.prompt.numpy()]
        parts += [np.frombuffer(branch.as_bytes(), np.int32) for branch in group.branches()]
        previous = group.prompt
    return b"".join(np.asarray(part, INTEGER).tobytes() for part in parts)


class Stored(NamedTuple):
    """A group apart from its prompt, as `pack` writes it."""

    branches: list[Ids]
    branch_counts: list[int]
    truncated: bool

    def after(self, prompt: Ids) -> TokenGroup:
        branches = []
        for ids in map(torch.tensor, self.branches):
            mask = ids >= 0
            branches.append(Branch(ids) if mask.all() else Branch(torch.where(mask, ids, ~ids), mask))
        return replace(TokenGroup.of(torch.tensor(prompt), branches, self.branch_counts), truncated=self.truncated)


def unpacked(chunk: bytes) -> Iterator[tuple[Ids, Stored]]:
    """Each group's prompt, and the rest of it."""
    numbers, position = np.frombuffer(chunk, INTEGER), 0

    def take(count: int) -> Ids:
        nonlocal position
        position += count
        return numbers[position - count : position]

    prompt = take(0)
    while position < len(numbers):
        truncated, branches, counts, prompt_length = take(4).tolist()
        lengths, branch_counts = take(branches).tolist(), take(counts).tolist()
        prompt = prompt if prompt_length == SAME_PROMPT else take(prompt_length)
        yield prompt, Stored([take(length) for length in lengths], branch_counts, bool(truncated))
