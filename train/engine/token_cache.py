"""Tokens that outlive a run, so that a resume or a sweep does not tokenise its rows again."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ...core import ranks
from ...core.caching.disk_cache import DiskCache
from ...data.records import Group
from ...models.chat.template import Encoder
from ...models.passes import TokenGroup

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

    For each group: whether it is truncated, its number of responses, the lengths of its prompt and responses, and their
    ids. A prompt that equals the one before has the length SAME_PROMPT, and no ids.
    """
    parts, previous = [], None
    for group in groups:
        repeats = previous is not None and torch.equal(group.prompt, previous)
        prompt_length, *response_lengths = group.lengths()
        parts.append([group.truncated, len(response_lengths), SAME_PROMPT if repeats else prompt_length])
        parts.append(response_lengths)
        parts += [ids.numpy() for ids in (group.responses if repeats else (group.prompt, *group.responses))]
        previous = group.prompt
    return b"".join(np.asarray(part, INTEGER).tobytes() for part in parts)


def unpacked(chunk: bytes) -> Iterator[tuple[Ids, list[Ids], bool]]:
    """Each group's prompt, its responses, and whether it is truncated."""
    numbers, position = np.frombuffer(chunk, INTEGER), 0

    def take(count: int) -> Ids:
        nonlocal position
        position += count
        return numbers[position - count : position]

    prompt = take(0)
    while position < len(numbers):
        truncated, responses, prompt_length = take(3).tolist()
        response_lengths = take(responses).tolist()
        prompt = prompt if prompt_length == SAME_PROMPT else take(prompt_length)
        yield prompt, [take(length) for length in response_lengths], bool(truncated)
