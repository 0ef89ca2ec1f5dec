"""Token ids as a person can read them: decoded, with the trained tokens told apart from the rest."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, TypedDict

from ..passes import Branch, TokenGroup

# Control characters but the line feed, other line breaks, and the marks that reorder the text after them.
UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
HALF_A_CHARACTER = "\ufffd"
SHORTEST_GAP = 16  # Fewer tokens than this are not worth leaving out.
TRAINED, UNTRAINED = "  trained > ", "          | "


class Piece(TypedDict):
    kind: Literal["text", "token", "gap"]
    """A `token` is one of the tokenizer's added tokens, such as an end of turn. A `gap` says what was left out."""
    text: str


class Stretch(TypedDict):
    """Consecutive tokens that are all trained, or of which none is."""

    trained: bool
    pieces: list[Piece]


class Part(TypedDict):
    """A prompt, or one branch of a response, which directly follows it."""

    title: str
    stretches: list[Stretch]


class Display:
    def __init__(self, tokenizer: Any, kept: int) -> None:
        """`kept` is about how many tokens are shown at each end of a long stretch."""
        self._tokenizer, self._kept = tokenizer, kept
        added = tokenizer.added_tokens_decoder
        self._added = {index: token.content for index, token in added.items() if token.content.strip()}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def parts(self, tokens: TokenGroup, trains: bool, names: Sequence[str] = ()) -> list[Part]:
        """A group's prompt and each of its branches. Without `trains`, as for a scorer, no token is marked."""
        prompt = tokens.prompt.tolist()
        parts = [self._part("prompt", prompt, [False] * len(prompt))]
        replies = tokens.by_reply(tokens.branches())
        for place, branches in enumerate(replies):
            name = names[place] if names else "response" if len(replies) == 1 else f"response {place + 1}"
            for number, branch in enumerate(branches, 1):
                title = name if len(branches) == 1 else f"{name}, branch {number} of {len(branches)}"
                parts.append(self._part(title, branch.ids.tolist(), _mask(branch, trains)))
        return parts

    def _part(self, name: str, ids: list[int], mask: list[bool]) -> Part:
        stretches: list[Stretch] = []
        for trained, run in groupby(zip(ids, mask, strict=True), key=lambda token: token[1]):
            stretches.append({"trained": trained, "pieces": self._elided([index for index, _ in run])})
        title = f"{name}: {len(ids):,} token{'s' * (len(ids) != 1)}"
        return {"title": f"{title}, {sum(mask):,} trained" if any(mask) else title, "stretches": stretches}

    def _elided(self, ids: list[int]) -> list[Piece]:
        """A stretch without its middle, if it is long. A character of several tokens is shown whole or not at all."""
        if len(ids) < 2 * self._kept + SHORTEST_GAP:
            return self._pieces(ids)
        head, tail = ids[: self._kept], ids[-self._kept :]
        while head and self._decoded(head).endswith(HALF_A_CHARACTER):
            head = head[:-1]
        while tail and self._decoded(tail).startswith(HALF_A_CHARACTER):
            tail = tail[1:]
        gap: Piece = {"kind": "gap", "text": f"[... {len(ids) - len(head) - len(tail):,} tokens left out ...]"}
        return [*self._pieces(head), gap, *self._pieces(tail)]

    def _pieces(self, ids: list[int]) -> list[Piece]:
        pieces: list[Piece] = []
        for is_added, run in groupby(ids, key=lambda index: index in self._added):
            if is_added:
                pieces += [Piece(kind="token", text=self._added[index]) for index in run]
            else:
                pieces.append({"kind": "text", "text": self._decoded(list(run))})
        return pieces

    def _decoded(self, ids: list[int]) -> str:
        """The text of ids in the middle of a row. Decoded alone, SentencePiece's would lose their first space."""
        anchor, whole = self._tokenizer.decode([self._anchor, self._anchor + ids], clean_up_tokenization_spaces=False)
        return whole[len(anchor) :]


def _mask(branch: Branch, trains: bool) -> list[bool]:
    return branch.mask.tolist() if trains and branch.mask is not None else [trains] * len(branch.ids)


def visible(text: str) -> str:
    """The text with each character that could act on a terminal written as its escape. Line feeds stay."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def on_one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def as_lines(parts: Sequence[Part], breaks: bool = True) -> Iterator[str]:
    r"""The parts as plain text. The mark is in the margin, where no row's text can imitate it.

    Each stretch starts a line, so a line feed of the text is written as \n. With `breaks`, the line ends there too.
    """
    for part in parts:
        yield f"  {part['title']}"
        for stretch in part["stretches"]:
            text = "".join(piece["text"] for piece in stretch["pieces"])
            for line in re.findall(r"[^\n]*\n+|[^\n]+", text) if breaks else [text]:
                yield (TRAINED if stretch["trained"] else UNTRAINED) + on_one_line(line)
