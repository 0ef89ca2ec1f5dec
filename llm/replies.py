"""Reading a server's chat completion, and telling when it cannot be the answer to what was sent."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite, log2
from typing import Any

from ..data.turns import Message, reasoning_field
from .failures import BadReply
from .spending import rough_tokens

ENDED_EARLY = ("length", "content_filter", "model_length")
# A model whose logits have overflowed writes one token over and over. For many, token 0 is "!".
GARBAGE = re.compile(r"([^\w\s])\1{3,}|(\S{1,16}?)\2{15,}+\S{0,16}")
SMALLEST_WINDOW = 256
# No tokenizer puts much more than one of these into a token: three Chinese or Japanese characters, or a word.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]{1,3}|[^\W_\u3040-\u30ff\u4e00-\u9fff]{1,16}")


@dataclass(frozen=True)
class ChatReply:
    text: str
    reasoning: str
    finished: bool
    has_content: bool
    """False for `content: null`."""
    first_tokens: dict[str, float]
    """The log-probability of each token that the reply could have begun with, if they were asked for."""
    prompt_tokens: int
    """As the server counts them, or 0."""
    completion_tokens: int
    cached_tokens: int
    """Those of the prompt that the server had in its cache. Some servers leave them out of `prompt_tokens`."""


def read_reply(body: Any) -> ChatReply:
    """Read a server's reply, whose reasoning may be in a field or among the parts of its content."""
    try:
        choice = body["choices"][0]
        content, reason = choice["message"].get("content"), choice.get("finish_reason")
        thoughts = reasoning_field(choice["message"]) or _text_in(content or "", "thinking")
        text, reasoning = _encodable(_text_in(content or "")), _encodable(thoughts)
    except (LookupError, TypeError, AttributeError) as error:
        raise BadReply("holds no message") from error
    if reason in ("abort", "error"):
        raise BadReply(f"ends with `{reason}`")
    return ChatReply(
        text,
        reasoning,
        finished=reason not in ENDED_EARLY,
        has_content=content is not None,
        first_tokens=_first_tokens(choice),
        prompt_tokens=_count(body, "prompt_tokens"),
        completion_tokens=_count(body, "completion_tokens"),
        cached_tokens=_count(body, "prompt_tokens_details", "cached_tokens"),
    )


def is_garbage(text: str) -> bool:
    """Whether the text is nothing but one sign or token, repeated."""
    return bool(GARBAGE.fullmatch(text.strip()))


def words_if_cut(messages: Sequence[Message], reply: ChatReply) -> int:
    """The number of words that were sent, if the server has counted too few tokens to have read them. Otherwise 0."""
    counted = reply.prompt_tokens
    if counted < SMALLEST_WINDOW or counted >= rough_tokens(messages):
        return 0
    # A template may leave out the reasoning of earlier turns.
    words = sum(len(WORD.findall(message["content"])) for message in messages if message["role"] != "assistant")
    fills_a_window = abs(counted - 2 ** round(log2(counted))) <= 4 and counted > 2000
    least = words * 0.9 if fills_a_window else words / 2  # A few tokenizers have tokens of several words.
    return words if counted + reply.cached_tokens < least else 0


def _text_in(content: str | list[dict[str, Any]], kind: str = "text") -> str:
    """The text in a content's parts of one kind. Mistral's `thinking` parts hold parts of their own."""
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(_text_in(part.get(kind) or "") for part in content if part["type"] == kind)


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no file can."""
    return text.encode(errors="replace").decode()


def _count(body: dict[str, Any], *path: str) -> int:
    """A count of `usage`, which may be written as a string. One that is absent or unreadable is 0."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        value = body["usage"]
        for name in path:
            value = value[name]
        return max(0, int(float(value)))
    return 0


def _first_tokens(choice: dict[str, Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    with suppress(LookupError, TypeError, AttributeError):
        written = choice["logprobs"]["content"][0]
        for token in [written, *(written.get("top_logprobs") or ())]:
            if isinstance(logprob := token["logprob"], int | float) and isfinite(logprob):
                found.setdefault(_encodable(token["token"]), logprob)
    return found
