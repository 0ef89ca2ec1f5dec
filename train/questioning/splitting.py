"""Splitting a document into the parts that the writer is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, final

from tokenizers import Tokenizer

from ...data.readers.documents import Document, Unreadable
from ...data.text.segmentation import chunks
from ...models.chat.tokens import token_starts
from .window import Window

AIM = 0.95  # The share of the room that a part is cut to fill, since tokens are not spread evenly over a text.


@final
class SplitDocument(TypedDict):
    name: str
    parts: list[str]
    """Empty for a document that is too short."""
    split_for_window: NotRequired[bool]


@dataclass(frozen=True)
class Splitter:
    tokenizer: Tokenizer
    fewest: int
    most: int
    """With `fewest`, the limits on a document in the tokens of `tokenizer`."""
    room: Window | None
    """What is left for a part of the writer's window, in the writer's tokens."""

    def split(self, document: Document | Unreadable) -> SplitDocument | Unreadable:
        """Split a document into as few parts as `most` allows, and then again any part that has no room."""
        if "error" in document:
            return document
        starts = token_starts(self.tokenizer, document["text"])
        if len(starts) < self.fewest:
            return {"name": document["name"], "parts": []}
        parts = _even_parts(document["text"], starts, self.most)
        fitting = [piece for part in parts for piece in self._fitted(part)]
        if len(fitting) > len(parts):
            return {"name": document["name"], "parts": fitting, "split_for_window": True}
        return {"name": document["name"], "parts": parts}

    def _fitted(self, text: str) -> list[str]:
        # No token is shorter than a byte, so a short text need not be counted.
        if not self.room or len(text.encode()) <= self.room.tokens:
            return [text]
        if (needed := self.room.tokens_in(text)) <= self.room.tokens:
            return [text]
        starts = token_starts(self.tokenizer, text)
        most = max(1, int(AIM * len(starts) * self.room.tokens / needed))
        if len(starts) < 2 or len(parts := _even_parts(text, starts, most)) < 2:
            return [text]  # It cannot be cut. The writer's refusal will be listed.
        return [piece for part in parts for piece in self._fitted(part)]


def _even_parts(text: str, starts: Sequence[int], most: int) -> list[str]:
    """As few parts of at most `most` tokens as there can be, of about equal length."""
    # Parts end early, with a sentence. The margin keeps what they leave over from becoming a tiny part of its own.
    planned = -(-len(starts) // most)
    while True:
        even = len(starts) // planned
        if len(parts := chunks(text, starts, min(most, even + even // 16 + 8))) <= planned:
            return parts
        planned += 1
