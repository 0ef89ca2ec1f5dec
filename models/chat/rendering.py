"""Applying a chat template: messages are brought into the form that it reads, and it may leave none of them out."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ...core.errors import first_line
from ...data.turns import END_THINK, REASONING_FIELDS, THINK, Message, Turn
from .skeleton import Skeleton, Tools
from .text_encoder import SEAM

CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OTHER_TEMPLATE = "Set chat_template to one that writes it, or to `plain`"

# A small conversation, whose rendering shows how a template works.
QUESTION, REASONING, ANSWER, ARGUMENT = "QUESTIONTEXT", "REASONINGTEXT", "ANSWERTEXT", "ARGUMENTTEXT"
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": ARGUMENT}}}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}


class TemplateFault(Exception):
    """A template cannot write a conversation. The text continues "the chat template of MODEL", and names a remedy."""


class TemplateFailure(TemplateFault):
    """The template itself raised an error."""


class Renderer:
    def __init__(self, tokenizer: Any, variables: dict[str, Any], now: datetime, kept_tokens: Collection[str]) -> None:
        """`now` is the date for templates that write one. `kept_tokens` stay special tokens within a message."""
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self.source = str(tokenizer.chat_template)
        self.knows_think_tags = "think>" in self.source
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.quoted_tokens = _any_of([token for token in special if len(token) > 1 and token not in kept_tokens])
        self._checked: set[tuple[int, bool]] = set()

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """The conversation, ending with the opening of the assistant's turn."""
        text = self.apply(self.prepared(messages), tools, opens_turn=True)
        self._check(Skeleton.of(messages, tools), opens_turn=True)
        return text

    def conversation(self, messages: list[Message], tools: Tools) -> str:
        """A finished conversation, as a reward model reads it. Of its reasoning, that of the last turn must show."""
        *earlier, last = messages
        if not self.reasoning_field and (turn := Turn.of(last)).answer == last["content"]:
            last = last | {"content": turn.inline()}
        text = self.apply(self.prepared([*earlier, last]), tools, opens_turn=False)
        self._check(Skeleton.of(messages, tools, last_reasoning=True), opens_turn=False)
        return text

    def apply(self, prepared: list[Message], tools: Tools, opens_turn: bool) -> str:
        """Run the template on messages that are `prepared` already, without any check."""
        template = self.dated(self._tokenizer.get_chat_template(tools=tools))
        settings = {"tools": self.literal(tools), "add_generation_prompt": opens_turn, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(prepared, chat_template=template, **self._variables | settings)
        except (TemplateError, TypeError, ValueError) as error:
            remedy = "Change the row, or set chat_template to one that takes it"
            raise TemplateFailure(f"failed: {first_line(error).rstrip('.')}. {remedy}") from error

    def probe(self, *replies: Message) -> str:
        """What the template writes after the text of ASKED for these further messages, or nothing if it fails."""
        with suppress(TemplateFailure):
            return self.apply([ASKED, *replies], None, opens_turn=not replies).partition(QUESTION)[2]
        return ""

    def prepared(self, messages: list[Message]) -> list[Message]:
        """The messages as this template reads them, with all that users and models wrote kept as text."""
        return [self._assistants(m) if m["role"] == "assistant" else self.literal(m) for m in messages]

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field from which the template takes a message's reasoning. Some show it only before a tool call."""
        # transformers passes one field on under the others' names, so the template's own name comes first.
        for field in sorted(REASONING_FIELDS, key=lambda name: name not in self.source):
            if any(REASONING in self.probe(reply | {field: REASONING}) for reply in (ANSWERED, CALLED)):
                return field
        return None

    def dated(self, template: str) -> str:
        """The template with `now` in place of its readings of the clock."""
        return CLOCK.sub(lambda call: repr(self._now.strftime(call[2])), template)

    def literal(self, value: Any) -> Any:
        """The value with its special tokens broken up, so that a message which quotes one cannot end a turn."""
        if isinstance(value, str):
            return self.quoted_tokens.sub(lambda found: _broken(found[0]), value)
        if isinstance(value, dict):
            return {self.literal(key): self.literal(item) for key, item in value.items()}
        return [self.literal(item) for item in value] if isinstance(value, list) else value

    def with_think_block(self, text: str) -> str:
        """A text that opens with a think block, as `literal` in all but the tags of that block."""
        text = self._without_tags(text)
        return text.replace(_broken(THINK), THINK, 1).replace(_broken(END_THINK), END_THINK, 1)

    def _assistants(self, message: Message) -> Message:
        turn, field = Turn.of(message), self.reasoning_field
        prepared = self.literal({key: value for key, value in message.items() if key not in REASONING_FIELDS})
        if field and turn.reasoning:
            prepared[field] = self._without_tags(turn.reasoning)
        stays_inline = not field and turn.answer != message["content"]
        prepared["content"] = (
            self.with_think_block(message["content"]) if stays_inline else self._without_tags(turn.answer)
        )
        return _as_in_openais_api(prepared) if turn.tool_calls and self._reads_calls_as_in_openais_api else prepared

    def _without_tags(self, text: str) -> str:
        """As `literal`. A template that knows think tags would also cut the text at one that is only quoted."""
        text = self.literal(text)
        if self.knows_think_tags:
            text = text.replace(THINK, _broken(THINK)).replace(END_THINK, _broken(END_THINK))
        return text

    @cached_property
    def _reads_calls_as_in_openais_api(self) -> bool:
        return ARGUMENT not in self.probe(CALLED) and ARGUMENT in self.probe(_as_in_openais_api(CALLED))

    def _check(self, skeleton: Skeleton, opens_turn: bool) -> None:
        """Raise TemplateFault if the template leaves out a part of conversations of this shape."""
        if (key := (skeleton.shape, opens_turn)) in self._checked:
            return
        messages, tools = self.prepared(skeleton.messages), skeleton.tools
        with suppress(TemplateFailure):  # It took the real conversation, and so has read what the marks replace.
            for part in skeleton.missing_from(self.apply(messages, tools, opens_turn)):
                # What an assistant says beside a tool call is reasoning to gpt-oss, and goes once it has answered.
                if not (part.is_aside and part.mark in self.apply(messages[: part.message + 1], tools, False)):
                    raise TemplateFault(f"leaves out {part.name}. {OTHER_TEMPLATE}")
        self._checked.add(key)


def _as_in_openais_api(message: Message) -> Message:
    """A message with tool calls as DeepSeek's templates want it: arguments as JSON text, and None for no content."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _broken(token: str) -> str:
    return token[0] + SEAM + token[1:]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or r"(?!)")
