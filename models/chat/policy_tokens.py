"""A group as a policy trains on it: each response as the ids that were sampled, or else as the model would write it."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ...data.records import Group
from ...data.turns import Response, as_messages, as_text
from ..passes import Branch, TokenGroup
from .branching import Brancher, Fork, as_group
from .endings import Endings
from .parsing import PROMPT_TOKENS, ResponseParser
from .rendering import Renderer
from .text_encoder import TextEncoder

log = logging.getLogger(__name__)


class PolicyEncoder:
    def __init__(
        self, tokenizer: Any, renderer: Renderer, endings: Endings, parser: ResponseParser, text: TextEncoder
    ) -> None:
        self._tokenizer, self._renderer, self._parser, self._text = tokenizer, renderer, parser, text
        self._brancher = Brancher(renderer, endings, text)
        self._never_last = endings.special_ids - endings.stop_ids
        self._has_warned = False

    def tokens(self, group: Group, spaced: bool) -> TokenGroup:
        """With `spaced`, a line break that the template puts after an end of turn counts as the assistant's."""
        prompt = self._renderer.prompt(group.prompt, group.tools)
        prompt_ids, replies = self._text.prompt(prompt), []
        sampled = self._sampled(group, prompt_ids)
        for response in group.responses:
            _check_weights(group, response)
            if (ids := next((ids for parsed, ids in sampled if parsed == response), None)) is not None:
                replies.append([Fork(len(prompt_ids), Branch(torch.tensor(ids, dtype=torch.int32)))])
                continue
            self._warn_of_quoted_token(group, response)
            replies.append(self._brancher.forks(group.prompt, prompt, as_messages(response), group.tools, spaced))
            if not replies[-1]:
                cause = "its turns, or all that fit `max_length`, have the weight 0"
                raise UserError(f"row {group.id}: a response has nothing to learn, since {cause}")
        return as_group(prompt_ids, replies)

    def _sampled(self, group: Group, prompt: Tensor) -> list[tuple[Response, list[int]]]:
        """The row's `sampled_ids` that this model could have written, each with the response that they are.

        The ids of another tokenizer, or of a response that was edited or shortened since, match none of the row's.
        """
        sampled = []
        for ids in map(list, group.sampled_ids if group.responses else ()):
            if ids and max(ids) < len(self._tokenizer) and ids[-1] not in self._never_last:
                sampled.append((self._parser.parse(prompt[-PROMPT_TOKENS:].tolist(), ids, group.tools), ids))
        return sampled

    def _warn_of_quoted_token(self, group: Group, response: Response) -> None:
        """Warn once of a special token that is neither the template's nor the tokenizer's, and so may be the user's."""
        for token in self._renderer.quoted_tokens.findall(as_text(response)):
            is_known = token in self._renderer.source or token in self._tokenizer.special_tokens_map.values()
            if not (is_known or self._has_warned):
                self._has_warned = True
                message = "Row %s: the special token %s is spelt out as text. To keep it, list it in keep_tokens."
                log.warning(message, group.id, token)


def _check_weights(group: Group, response: Response) -> None:
    for message in (*group.prompt, *as_messages(response)):
        if weight := message.get("weight"):  # The readers keep only a weight that is not the usual one.
            raise UserError(
                f"row {group.id} has a message of the {message['role']} whose weight is {weight!r:.20}. An assistant's "
                "message is learnt (1) or not (0), and no other is learnt"
            )


def from_first_turn(group: Group) -> Group:
    """The group with its prompt ending before the assistant's first answer, and all after that in each response."""
    roles = [message["role"] for message in group.prompt]
    first_question = roles.index("user") if "user" in roles else len(roles)
    if "assistant" not in roles[first_question:]:
        return group
    start = roles.index("assistant", first_question)
    responses = [[*group.prompt[start:], *as_messages(response)] for response in group.responses]
    return replace(group, prompt=group.prompt[:start], responses=responses)
