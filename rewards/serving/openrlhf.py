"""OpenRLHF's requests, whose text has been through the policy's chat template, as groups again."""

import logging
import re
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError

from ...core.errors import UserError, explain
from ...data.messages import TextField
from ...data.records import Group
from ...data.turns import THINK, Message, Response
from ...models.chat.template import PROBE, ChatTemplate
from .dates import DatedText
from .queries import UnclearQuery, response_in, spellings_of

log = logging.getLogger(__name__)

MARK = "\ue000"  # Stands for a message's content.


class Request(BaseModel):
    query: list[TextField]
    """Each prompt with its response."""
    prompts: list[TextField]
    labels: list[Any] | None = None


class Template:
    """Reads text that a chat template wrote back into messages, by what it writes around their contents."""

    def __init__(self, chat: ChatTemplate) -> None:
        self._chat = chat
        tokenizer = chat.tokenizer
        self._start, self._before_answer, self._before_question, self._end = self._around("user", "assistant", "user")
        try:
            self._system = self._around("system", "user")[:2]
        except UserError:  # Some templates take no system prompt.
            self._system = None
        ends = [*tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids)), tokenizer.pad_token]
        self.ending = re.compile("|".join(re.escape(token) for token in ends if token) or "(?!)")
        source = tokenizer.chat_template
        sources = list(source.values()) if isinstance(source, dict) else [source]
        self._dated = [DatedText(text, sources) for text in (self._start, *(self._system or ()), self._end)]

    def messages(self, prompt: str) -> list[Message] | None:
        """The messages from which the template writes exactly this prompt on some day, or None if there are none."""
        for text in self._dated:
            prompt = text.redated(prompt)
        readings = [([], prompt.removeprefix(self._start))]
        if self._system:
            system, _, rest = prompt.removeprefix(self._system[0]).partition(self._system[1])
            readings.append(([{"role": "system", "content": system}], rest))
        for messages, rest in readings:
            for turn in rest.removesuffix(self._end).split(self._before_question):
                contents = turn.split(self._before_answer, 1)
                for role, content in zip(("user", "assistant"), contents, strict=False):
                    messages.append({"role": role, "content": content})
            if messages[-1]["role"] == "user" and self._writes(messages) == prompt:
                return messages
        return None

    def decoded(self, prompt: str) -> str:
        """The prompt as the tokenizer gives it back, which may change its Unicode form or its spaces."""
        return self._chat.tokenizer.decode(self._chat.encode(prompt).tolist(), skip_special_tokens=False)

    def response(self, text: str) -> str:
        """The response's text without its end-of-turn token and the padding that follows."""
        found = self.ending.search(text)
        return text[: found.start()] if found and not self.ending.sub("", text[found.start() :]).strip() else text

    def turn(self, prompt: str, text: str) -> Response:
        """A response to a prompt that the template wrote, with its reasoning told apart as when it is sampled here."""
        if not text or not (self._chat.reasoning_field or prompt.rstrip().endswith(THINK)):
            return text
        return self._chat.decode(self._chat.encode(text), self._chat.encode(prompt))[0]

    def _around(self, *roles: str) -> list[str]:
        """What the template writes before, between and after the contents of messages with these roles."""
        parts = self._chat.prompt_text(replace(PROBE, prompt=[{"role": r, "content": MARK} for r in roles])).split(MARK)
        if len(parts) != len(roles) + 1 or not all(parts[1:-1]):
            raise UserError(f"the chat template of {self._chat.name} does not mark where each message ends")
        return parts

    def _writes(self, messages: list[Message]) -> str | None:
        try:
            return self._chat.prompt_text(replace(PROBE, prompt=messages))
        except UserError:
            return None


def groups_of(body: Any, template: Template | None, strict: bool) -> list[Group]:
    """Make a group of each query.

    A prompt that the template did not write is a user's message, or if `strict` refused.
    """
    try:
        request = Request.model_validate(body)
    except ValidationError as error:
        raise UserError(explain(error).splitlines()[0]) from error
    labels = request.labels or [None] * len(request.query)
    if not len(request.query) == len(request.prompts) == len(labels):
        raise UserError("`query`, `prompts` and any `labels` must be equally long")
    read = cache(template.messages) if template else lambda _: None
    groups = []
    for index, (query, prompt, label) in enumerate(zip(request.query, request.prompts, labels, strict=True)):
        try:
            response = _response(query, prompt, template)
        except UnclearQuery as error:
            message = f"does not hold prompts.{index}, followed by a response: {error}"
            raise UserError(message, key=f"query.{index}") from error
        messages = read(prompt)
        if messages is None and strict:
            raise UserError("was not written by the chat template of the server's `policy`", key=f"prompts.{index}")
        if messages is None:
            _warn_once()
        if template:
            response = template.response(response)
            response = template.turn(prompt, response) if messages else response
        prompt_messages = messages or [{"role": "user", "content": prompt}]
        meta = {} if label is None else {"label": label}
        groups.append(Group(index, prompt_messages, [response], meta=meta))
    return groups


def _response(query: str, prompt: str, template: Template | None) -> str:
    """The part of the query that the policy wrote."""
    if not prompt.strip():
        raise UnclearQuery("the prompt is empty")
    if query.startswith(prompt):  # The usual case needs no tokenising.
        return query[len(prompt) :]
    if template:
        return response_in(query, spellings_of(prompt, template.decoded(prompt)), template.ending)
    return response_in(query, spellings_of(prompt))


@cache
def _warn_once() -> None:
    log.warning("/get_reward scores some prompts as plain text. If a chat template wrote them, set `policy`.")
