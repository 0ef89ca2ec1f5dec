"""Every text template that TRL ships, with each form of a conversation.

What is trained is held against the template's own rendering, and against the mask of TRL's training template.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import groupby

import pytest
import templates
from jinja2 import TemplateError
from transformers import AutoTokenizer
from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.models.chat.template import ChatConfig, ChatTemplate

THOUGHT, ANSWER = "Six sevens make 42.", "It is 42."
CALL = {"id": "call12345", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A town"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide table", "parameters": PARAMETERS}}]
THINKING = {"enable_thinking": True, "thinking": True}
REMEDY = re.compile(r"Set chat_template|set chat_template")


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


ASKED = said("user", "What is 6 times 7?")
INLINE = said("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")
IN_FIELD = said("assistant", ANSWER, reasoning_content=THOUGHT)
FORMS = {
    "plain answer": [ASKED, said("assistant", ANSWER)],
    "inline reasoning": [ASKED, INLINE],
    "reasoning field": [ASKED, IN_FIELD],
    "system prompt": [said("system", "Be brief."), ASKED, said("assistant", ANSWER)],
    "tool call": [
        said("user", "When is high water?"),
        said("assistant", "", tool_calls=[CALL]),
        said("tool", "high 14:05", name="tide", tool_call_id=CALL["id"]),
        said("assistant", "Soon after two."),
    ],
    "three turns": [said(role, f"{role.title()} {n}.") for n in range(3) for role in ("user", "assistant")],
}
TEXTS = {
    "inline reasoning": [THOUGHT, ANSWER],
    "reasoning field": [THOUGHT, ANSWER],
    "tool call": ["Brest", "Tide table"],
}


class Oracle:
    """A template through transformers alone, given each message in whichever spelling it takes."""

    def __init__(self, tokenizer, source, variables, tools):
        self._tokenizer, self._settings = tokenizer, variables | {"chat_template": source, "tools": tools}

    def text(self, messages, opens_turn=False):
        return self._first(messages, tokenize=False, add_generation_prompt=opens_turn)

    def last_masked(self, messages):
        """The last run of tokens that the template's generation marks cover, with the text before it."""
        if encoded := self._first(messages, return_assistant_tokens_mask=True):
            pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
            runs = [(mask, [token for token, _ in run]) for mask, run in groupby(pairs, lambda pair: pair[1])]
            last = max(index for index, (mask, _) in enumerate(runs) if mask)
            before = [token for _, run in runs[:last] for token in run]
            return self._tokenizer.decode(before), self._tokenizer.decode(runs[last][1])

    def _first(self, messages, **settings):
        """The result for the first spelling of which the template loses nothing, if there is one."""
        needed = [part for part in (THOUGHT, "Brest") if part in str(messages)]
        for spelling in _spellings(messages):
            with suppress(TemplateError, TypeError):
                text = self._tokenizer.apply_chat_template(spelling, tokenize=False, **self._settings)
                if all(part in text for part in needed):
                    return self._tokenizer.apply_chat_template(spelling, **self._settings | settings)


def _spellings(messages):
    if messages[-1] in (INLINE, IN_FIELD):
        fields = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
        return [[*messages[:-1], said("assistant", ANSWER, **fields)], [*messages[:-1], INLINE]]
    quoted = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    return [messages, [said("assistant", None, tool_calls=[quoted]) if "tool_calls" in m else m for m in messages]]


def bare(text):
    """The text without the marks of an empty think block, and without spaces."""
    return re.sub(r"</?think>|\s", "", text)


def supports(form, source, oracles):
    """Whether the template, or TRL's version of it for training, writes all of the form."""
    messages = FORMS[form]
    needed = TEXTS.get(form, []) + [m["content"] for m in messages if m is not INLINE]
    texts = [oracle.text(messages) or "" for oracle in oracles[: 2 if "reasoning" in form else 1]]
    has_place = form != "reasoning field" or re.search("<think>|reasoning_content|message.thinking", source)
    return bool(has_place) and any(all(part in text for part in needed) for text in texts)


def disagreements(messages, runs, stock, trl):
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(runs) != len(turns):
        yield f"{len(runs)} runs of trained tokens"
    for index, (context, trained) in zip(turns, runs, strict=False):
        prompt, whole = stock.text(messages[:index], opens_turn=True), stock.text(messages[: index + 1])
        if context != prompt:
            yield f"turn {index} follows {context[-80:]!r}"
        this_turn = (context + trained).rpartition(messages[index - 1]["content"])[2]
        if "<think>" in this_turn and (this_turn.count("<think>"), this_turn.count("</think>")) != (1, 1):
            yield f"turn {index} does not have one whole think block: {this_turn!r}"
        if whole and whole.startswith(prompt):
            written = without_second_opening(prompt, whole[len(prompt) :])
            if written != trained and not differs_at_the_end(written, trained):
                yield f"turn {index} is {trained!r}, and the template writes {written!r}"
        if trl and (masked := trl.last_masked(messages[: index + 1])):
            before, marked = masked
            if before == prompt:
                is_equal = without_second_opening(prompt, marked) in (trained, trained + "</s>")
            else:  # TRL's mask covers a part of the prompt, or its turn has another think block than the prompt opens.
                is_equal = before + marked == prompt + trained or bare(marked) == bare(trained)
            # OLMo 3's templates end the last turn with the end of the sequence, and TRL's with an end of turn.
            if not is_equal and marked != trained.replace("</s>", "<|im_end|>\n"):
                yield f"turn {index} is {trained!r}, and TRL trains {marked!r}"


def without_second_opening(prompt, text):
    """DeepSeek-V3.1's templates for training write inline reasoning whole, after their own <think>."""
    return text.removeprefix("<think>") if prompt.endswith("<think>") else text


def differs_at_the_end(written, trained):
    """GLM leaves the end of a turn to the next message. Phi adds a second end, and one Llama template a next header."""
    is_longer = trained in (written + "<|user|>", written + "<|observation|>")
    return is_longer or re.fullmatch(r"</s>|<\|start_header_id.*", written.removeprefix(trained), re.DOTALL)


def training_source(tokenizer, name):
    """TRL's version of the template with generation marks, if it has one."""
    if f"{name}_training" in templates.NAMES:
        return templates.source(f"{name}_training")
    tokenizer.chat_template = templates.source(name)
    if has_generation_markers(tokenizer.chat_template):
        return tokenizer.chat_template
    with suppress(ValueError, TemplateError, TypeError):
        return get_training_chat_template(tokenizer)


def test_each_form_is_trained_as_the_template_writes_it_or_refused_with_a_remedy(tmp_path):
    folder = templates.save(tmp_path / "model", *templates.NAMES, max_position_embeddings=8192)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    wrong, supported, taken, masked, refused = [], Counter(), Counter(), Counter(), []
    for name in templates.NAMES:
        source = templates.source(name)
        if ASKED["content"] not in (Oracle(tokenizer, source, {}, None).text([ASKED]) or ""):
            continue  # It takes content only as a list of images and texts.
        for_training = training_source(tokenizer, name)
        config = ChatConfig(chat_template=source, stop_tokens=templates.stop_tokens(name))
        chats = [
            ChatTemplate(folder, config.model_copy(update={"chat_template_kwargs": variables}), now=datetime.now())
            for variables in ({}, THINKING)
        ]
        for form, messages in FORMS.items():
            chat, tools = chats["reasoning" in form], TOOLS if form == "tool call" else None
            stock, trl = (
                text and Oracle(tokenizer, text, chat.template_kwargs, tools) for text in (source, for_training)
            )
            is_supported = supports(form, source, [stock, trl or stock])
            supported[form] += is_supported
            if "reasoning" in form and name.startswith("gemma4") and "reasoning_content" in source:
                # Only the newest of Gemma 4's templates write the reasoning before an answer, as the model does.
                stock = trl = Oracle(tokenizer, templates.source("gemma4_v10_training"), THINKING, None)
            last_question = max(index for index, message in enumerate(messages) if message["role"] == "user") + 1
            group = Group(form, messages[:last_question], [messages[last_question:]], tools=tools)
            try:
                runs = templates.runs(chat, chat.for_all_turns(group))
            except UserError as error:
                refused += [f"{name}, {error}"] * is_supported
                wrong += [] if REMEDY.search(str(error)) else [f"{name}, {error}"]
                continue
            taken[form] += is_supported
            masked[form] += bool(trl)
            wrong += [f"{name}, {form}: {problem}" for problem in disagreements(messages, runs, stock, trl)]

    print(
        *(f"{form}: {taken[form]} of {supported[form]}; {masked[form]} beside TRL's mask" for form in FORMS), sep="\n"
    )
    print(*refused, sep="\n")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
    for form in FORMS:
        assert taken[form] >= 0.9 * supported[form] > 50
        assert masked[form] >= 0.7 * taken[form]
