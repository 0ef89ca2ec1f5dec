"""Training examples as tokens, memory-mapped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..data.progress import progress
from ..data.records import Group
from ..data.store import Lazy, stored
from ..models.passes import TokenGroup


@dataclass(frozen=True)
class Tokenised:
    id: int | str
    index: int  # Of its group, among those that were tokenised.
    tokens: TokenGroup


def tokenise(key: str, groups: Sequence[Group], encode: Callable[[Group], TokenGroup]) -> Sequence[Tokenised]:
    """A prompt's tokens are stored once, however many groups have it."""

    def halves() -> Iterator[tuple[Any, Any]]:
        with progress(f"tokenising {key}", len(groups)) as advance:
            for index, group in enumerate(groups):
                tokens = encode(group)
                responses = [ids.numpy() for ids in tokens.responses]
                yield tokens.prompt.numpy(), (group.id, index, responses, tokens.truncated)
                advance(1)

    def whole(item: tuple[Any, Any]) -> Tokenised:
        prompt, (row_id, index, responses, truncated) = item
        tokens = TokenGroup(torch.tensor(prompt), list(map(torch.tensor, responses)), truncated)
        return Tokenised(row_id, index, tokens)

    return Lazy(whole, stored(halves()))
