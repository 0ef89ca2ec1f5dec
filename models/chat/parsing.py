"""From the tokens that a model sampled to its turn: reasoning, answer and tool calls."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...data.turns import END_THINK, THINK, Response, Turn, reasoning_field
from .rendering import ANSWER, ANSWERED, CALLED, REASONING, Renderer
from .skeleton import Tools

PROMPT_TOKENS = 64  # The end of a prompt, which holds the opening of the assistant's turn.
SAVED_VARIABLES = re.compile(r"\A(?:\{% set \w+ = \w+ \| default\(.*?\) %\})+")


class _Channels(NamedTuple):
    """What a template writes around the reasoning, if it does not use think tags."""

    before_reasoning: str
    after_reasoning: str
    before_answer: str


class ResponseParser:
    def __init__(
        self, tokenizer: Any, renderer: Renderer, stop_ids: Collection[int], kept_tokens: Collection[str]
    ) -> None:
        self._tokenizer, self._renderer, self._stop_ids = tokenizer, renderer, stop_ids
        added = tokenizer.added_tokens_decoder.items()
        shown = {THINK, END_THINK, *kept_tokens}
        self._hidden = {index for index, token in added if token.special and token.content not in shown}

    def parse(self, prompt_end: list[int], ids: list[int], tools: Tools) -> Response:
        """The response as text, with any reasoning in a think block, or as a message if it calls tools."""
        body = ids[:-1] if ids[-1] in self._stop_ids else ids
        if self._renderer.reasoning_field and not self._renderer.knows_think_tags:
            turn = self._by_response_template(prompt_end, ids, tools) or self._by_channels(prompt_end, body)
            return turn.as_response(finished=len(body) < len(ids))
        # Here the text is kept as it was written, since a reward may ask whether its tags are in order.
        prompt = self._decode(prompt_end)
        opening = prompt[prompt.rfind(THINK) :] if prompt.rstrip().endswith(THINK) else ""
        text = opening + self._decode([token for token in body if token not in self._hidden])
        written = Turn.of({"content": text})
        is_still_thinking = written.reasoning and END_THINK not in text
        turn = self._by_response_template(prompt_end, ids, tools) if tools and not is_still_thinking else None
        if turn and turn.tool_calls:
            return Turn(turn.answer, written.reasoning, turn.tool_calls).as_response()
        return text

    def _by_response_template(self, prompt_end: list[int], ids: list[int], tools: Tools) -> Turn | None:
        """The turn as transformers parses it. None if the format is unknown, or gives no answer and no whole call."""
        if self._response_template is None:
            return None
        try:
            message = self._tokenizer.parse_response(ids, self._response_template, prefix=prompt_end, tools=tools)
        except (ValueError, TypeError, LookupError):  # Such as a tool call that is no JSON.
            return None
        functions = [call.get("function") for call in message.get("tool_calls", ())]
        if not all(map(_is_function_call, functions)) or not (functions or message.get("content")):
            return None
        calls = [
            {"type": "function", "function": {"name": function["name"], "arguments": function.get("arguments") or {}}}
            for function in functions
        ]
        return Turn(self._visible(message.get("content") or ""), self._visible(reasoning_field(message)), calls)

    def _by_channels(self, prompt_end: list[int], ids: list[int]) -> Turn:
        """The turn by the marks that the chat template puts around reasoning. A tool call stays in the answer."""
        before_reasoning, after_reasoning, before_answer = self._channels
        text, reasoning = self._decode(ids).lstrip(), ""
        is_open = self._decode(prompt_end).rstrip().endswith(before_reasoning)
        if before_reasoning and after_reasoning and (is_open or text.startswith(before_reasoning)):
            closing = self._renderer.quoted_tokens.match(after_reasoning)
            closing = closing[0] if closing else after_reasoning
            reasoning, _, text = text.removeprefix(before_reasoning).partition(closing)
            text = text.removeprefix(after_reasoning.removeprefix(closing))
        return Turn(self._visible(text.removeprefix(before_answer)), self._visible(reasoning))

    @cached_property
    def _channels(self) -> _Channels:
        renderer, thought = self._renderer, {str(self._renderer.reasoning_field): REASONING}
        before_answer = renderer.probe(ANSWERED).partition(ANSWER)[0]
        header = min(renderer.probe(), before_answer, key=len)  # A prompt may go on into the reasoning.
        block = renderer.probe(ANSWERED | thought).partition(ANSWER)[0]
        if REASONING not in block:  # The template shows it only before a tool call.
            block = renderer.probe(CALLED | thought).removesuffix(renderer.probe(CALLED).removeprefix(header))
        before_reasoning, _, after_reasoning = block.removeprefix(header).partition(REASONING)
        return _Channels(before_reasoning.strip(), after_reasoning.strip(), before_answer.removeprefix(header).strip())

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The format of responses that comes with the model, or else the one that TRL has for its chat template."""
        if own_format := getattr(self._tokenizer, "response_template", None):
            return own_format
        from trl import add_response_schema

        known: Any = SimpleNamespace(chat_template=SAVED_VARIABLES.sub("", self._renderer.source))
        with suppress(ValueError):
            return add_response_schema(known).response_template
        return None

    def _visible(self, text: str) -> str:
        return self._renderer.quoted_tokens.sub("", text).strip()

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _is_function_call(function: Any) -> bool:
    if not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("arguments") or {}, dict)
