"""The text that a model itself writes for a turn, after the prompt that its template gives it.

A template's rendering of a finished turn is not always that. Its prompt may open a think block which the rendering
lacks, and it may strip the reasoning that the model has to learn.
"""

from contextlib import suppress
from functools import cached_property
from os.path import commonprefix

from ...data.turns import END_THINK, THINK, Message, Turn
from .rendering import (
    ANSWER,
    ANSWERED,
    CALLED,
    OTHER_TEMPLATE,
    QUESTION,
    REASONING,
    Renderer,
    TemplateFailure,
    TemplateFault,
)
from .skeleton import Skeleton, Tools
from .text_encoder import SEAM

PLACEHOLDER = "\ufdd1"  # A Unicode noncharacter.
ANSWERS_ALONE = "To train on the answers alone, set reasoning=false"


class Writer:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._checked: set[int] = set()

    def turn(self, before: list[Message], prompt: str, message: Message, tools: Tools) -> str:
        """What the assistant writes for a message, after `prompt`, which is the rendering of those `before` it."""
        turn, renderer = Turn.of(message), self._renderer
        is_in_field = turn.reasoning and turn.answer == message["content"]
        if is_in_field and not (renderer.reasoning_field or renderer.knows_think_tags):
            remedy = f"Set chat_template to one that has, or put it first in the content, as {THINK}…{END_THINK}"
            raise TemplateFault(f"has no place for reasoning. {remedy}. {ANSWERS_ALONE}")
        text = self._turn(before, prompt, message, tools)
        self._check(before, message, tools)
        if not turn.tool_calls and turn.answer.strip() not in text.replace(SEAM, ""):
            # The template has cut the answer at a mark of its own, as EXAONE Deep's does at </thought>.
            stand_in = ANSWERED | {"content": Turn(PLACEHOLDER, turn.reasoning).inline()}
            return self._turn(before, prompt, stand_in, tools).replace(PLACEHOLDER, renderer.literal(turn.answer))
        return text

    def _turn(self, before: list[Message], prompt: str, message: Message, tools: Tools) -> str:
        renderer, turn = self._renderer, Turn.of(message)
        (prepared,) = renderer.prepared([message])
        has_block = turn.reasoning or turn.answer != message["content"]
        if renderer.knows_think_tags and not renderer.reasoning_field and (has_block or _opening(prompt)):
            return self._with_think_block(before, prompt, message, tools)
        if (text := self._added(before, prompt, prepared, tools)) is not None:
            return self._missing_reasoning(before, prompt, prepared, tools) + text
        if turn.reasoning and renderer.reasoning_field:
            raise self._thinking_is_off()
        # The prompt may have opened the reasoning, which the model must then close.
        if renderer.reasoning_field:
            text = self._added(before, prompt, prepared | {renderer.reasoning_field: PLACEHOLDER}, tools)
            if text is not None:
                return text.replace(PLACEHOLDER, "")
        if (text := self._added(before, prompt, prepared, tools, prefill=self._prefill)) is not None:
            return text
        # A template may put instructions of its own after the last message, as Command R's does with tools.
        if not turn.tool_calls and ANSWER in (answered := renderer.probe(ANSWERED)):
            return prepared["content"] + answered.partition(ANSWER)[2]
        raise TemplateFault(
            "does not write a response as a continuation of its own prompt. "
            "Set chat_template_kwargs or chat_template so that it only adds to it"
        )

    def _with_think_block(self, before: list[Message], prompt: str, message: Message, tools: Tools) -> str:
        """The turn under a template that takes reasoning in the content, and may strip it, as DeepSeek-R1's does."""
        renderer, turn, opening = self._renderer, Turn.of(message), _opening(prompt)
        if prompt.rstrip().endswith(END_THINK):
            if turn.reasoning:
                raise self._thinking_is_off()
            return self._turn(before, prompt, message | {"content": turn.answer}, tools)
        content = message["content"].lstrip()
        if not (content.startswith(THINK) and END_THINK in content) or turn.answer == message["content"]:
            content = f"{THINK}\n{turn.reasoning}\n{END_THINK}\n\n{turn.answer}"
        content = renderer.with_think_block(content)
        (stand_in,) = renderer.prepared([message | {"content": PLACEHOLDER}])
        if not opening:
            return (self._added(before, prompt, stand_in, tools) or "").replace(PLACEHOLDER, content)
        whole = renderer.apply([*renderer.prepared(before), stand_in], tools, opens_turn=False)
        _, found, after = whole.rpartition(PLACEHOLDER)
        return content.removeprefix(opening).removeprefix(THINK) + after if found else ""

    def _missing_reasoning(self, before: list[Message], prompt: str, reply: Message, tools: Tools) -> str:
        """An answer's reasoning as the template writes it before a tool call. Gemma 4's shows it only there."""
        field = self._renderer.reasoning_field
        if not field or field not in reply or "tool_calls" in reply or self._shows_an_answers_reasoning:
            return ""
        call = self._added(before, prompt, CALLED, tools) or ""
        with_reasoning = self._added(before, prompt, CALLED | {field: reply[field]}, tools) or ""
        return with_reasoning.removesuffix(call) if call and with_reasoning.endswith(call) else ""

    @cached_property
    def _shows_an_answers_reasoning(self) -> bool:
        return REASONING in self._renderer.probe(ANSWERED | {str(self._renderer.reasoning_field): REASONING})

    def _added(self, before: list[Message], prompt: str, reply: Message, tools: Tools, prefill: str = "") -> str | None:
        """What a prepared reply adds to the prompt without its `prefill`, or None if it does not continue that."""
        renderer, earlier = self._renderer, self._renderer.prepared(before)
        whole, prompt = renderer.apply([*earlier, reply], tools, opens_turn=False), prompt.removesuffix(prefill)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # A reply may change how earlier messages are written, as it does Mistral Nemo's system prompt.
        earlier[-1] = earlier[-1] | {"content": PLACEHOLDER + QUESTION}
        prompt = renderer.apply(earlier, tools, opens_turn=True).partition(PLACEHOLDER)[2].removesuffix(prefill)
        whole = renderer.apply([*earlier, reply], tools, opens_turn=False).partition(PLACEHOLDER)[2]
        return whole[len(prompt) :] if prompt and whole.startswith(prompt) else None

    @cached_property
    def _prefill(self) -> str:
        """The end of a prompt that a finished turn lacks, such as the empty thought with which Gemma 4 answers."""
        prompt = self._renderer.probe()
        return prompt[len(commonprefix([prompt, self._renderer.probe(ANSWERED)])) :]  # noqa: RUF071

    def _thinking_is_off(self) -> TemplateFault:
        switch = "enable_thinking" if "enable_thinking" in self._renderer.source else "thinking"
        return TemplateFault(
            "turns thinking off, and this response has reasoning. "
            f"Set chat_template_kwargs.{switch}=true. {ANSWERS_ALONE}"
        )

    def _check(self, before: list[Message], message: Message, tools: Tools) -> None:
        """Raise TemplateFault if a part of a turn of this shape is missing from what is written for it."""
        if (shape := Skeleton.of([before[-1], message], tools, last_reasoning=True).shape) in self._checked:
            return
        renderer, skeleton = self._renderer, Skeleton.of([*before, message], tools, last_reasoning=True)
        *before, message = skeleton.messages
        with suppress(TemplateFailure):
            prompt = renderer.apply(renderer.prepared(before), skeleton.tools, opens_turn=True)
            for part in skeleton.missing_from(self._turn(before, prompt, message, skeleton.tools)):
                if part.message == len(before):
                    remedy = f"{OTHER_TEMPLATE}. {ANSWERS_ALONE}" if "reasoning" in part.name else OTHER_TEMPLATE
                    raise TemplateFault(f"leaves out {part.name}. {remedy}")
        self._checked.add(shape)


def _opening(prompt: str) -> str:
    """The think tag with which a prompt ends, and the space after it."""
    return prompt[prompt.rfind(THINK) :] if prompt.rstrip().endswith(THINK) else ""
