"""A policy's responses as tokens, in which each assistant turn follows the prompt that the model would have had.

Where a template only adds to a conversation, all turns of a response are one branch, with a mask. Where it rewrites
earlier turns, as by dropping their reasoning, the next turn starts a new branch from the rewritten conversation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.turns import Message, is_learnt
from ..passes import Branch, TokenGroup
from ..sampling.branch_cache import common_prefix
from .endings import Endings
from .rendering import Renderer
from .skeleton import Tools
from .text_encoder import TextEncoder
from .writing import Writer

# How much of the text before a piece is tokenised again with it. No token reaches further back.
CONTEXT_CHARACTERS = 256


class Piece(NamedTuple):
    text: str
    is_written: bool
    """Whether the assistant writes it."""


class Fork(NamedTuple):
    """A branch that leaves the group's prompt after `start` tokens."""

    start: int
    branch: Branch


class Brancher:
    def __init__(self, renderer: Renderer, endings: Endings, encoder: TextEncoder) -> None:
        self._renderer, self._endings, self._encoder = renderer, endings, encoder
        self._writer = Writer(renderer)

    def forks(self, before: list[Message], prompt: str, reply: list[Message], tools: Tools, spaced: bool) -> list[Fork]:
        """The branches of one response to `prompt`, which is the rendering of the messages `before` it.

        With `spaced`, a line break that the template puts after an end of turn counts as the assistant's.
        """
        return [self._tokenised(prompt, pieces) for pieces in self._texts(before, prompt, reply, tools, spaced)]

    def _texts(
        self, before: list[Message], prompt: str, reply: list[Message], tools: Tools, spaced: bool
    ) -> list[list[Piece]]:
        """Each branch as its prompt, and then in turn what the assistant writes and what it is told."""
        branches: list[list[Piece]] = []
        for index, message in enumerate(reply):
            if not is_learnt(message):
                continue
            earlier = [*before, *reply[:index]]
            context = self._renderer.prompt(earlier, tools) if index else prompt
            if not (branches and self._extend(branches[-1], context)):
                branches.append([Piece(context, False)])
            text = self._endings.ended(self._writer.turn(earlier, context, message, tools), "tool_calls" in message)
            branches[-1].append(Piece(text if spaced else text.rstrip(), True))
        return branches

    def _extend(self, pieces: list[Piece], context: str) -> bool:
        """Continue a branch up to the next turn's prompt, and say whether that is a continuation of it."""
        start, last = "".join(piece.text for piece in pieces[:-1]), pieces[-1].text
        # Phi's templates end the last turn with two stop tokens, and any other with the first of them.
        for written in (last, self._endings.ended(last, calls_tools=False, first_stop=True)):
            if context.startswith(start + written):
                pieces[-1:] = [Piece(written, True), Piece(context[len(start + written) :], False)]
                return True
        return False

    def _tokenised(self, prompt: str, pieces: list[Piece]) -> Fork:
        (before, _), *rest = pieces
        prompt_ids = self._encoder.prompt(prompt)
        context = prompt_ids if before == prompt else self._encoder.conversations(prompt, [before])[0]
        start = max(1, common_prefix(prompt_ids, context))
        parts = [(context[start:], False)]
        for text, is_written in rest:
            encode = self._written if is_written else self._encoder.continuation
            parts.append((encode(before[-CONTEXT_CHARACTERS:], text), is_written))
            before = before[-CONTEXT_CHARACTERS:] + text
        return Fork(start, _joined(parts))

    def _written(self, before: str, text: str) -> Tensor:
        """A turn's ids, with its stop token even where an older SentencePiece tokenizer would spell that out."""
        ids = self._encoder.continuation(before, text)
        if self._endings.stop_ids.isdisjoint(ids.tolist()) and (found := self._endings.at_last_stop(text)):
            body, stop_id = found
            return torch.cat([self._encoder.continuation(before, body), ids.new_tensor([stop_id])])
        return ids


def as_group(prompt: Tensor, replies: Sequence[list[Fork]]) -> TokenGroup:
    """The replies as one group, whose prompt is the start that all their branches share."""
    forks = [fork for reply in replies for fork in reply]
    shared = min([len(prompt), *(fork.start for fork in forks)])
    branches = []
    for start, (ids, mask) in forks:
        rest = [(ids, True if mask is None else mask)]
        branches.append(_joined([(prompt[shared:start], False), *rest]) if start > shared else Branch(ids, mask))
    return TokenGroup.of(prompt[:shared], branches, list(map(len, replies)))


def _joined(parts: Sequence[tuple[Tensor, bool | Tensor]]) -> Branch:
    """One branch of several runs of ids, each with its mask or with whether it counts."""
    mask = torch.cat([torch.as_tensor(counts).expand(len(ids)) for ids, counts in parts])
    return Branch(torch.cat([ids for ids, _ in parts]), None if mask.all() else mask)
