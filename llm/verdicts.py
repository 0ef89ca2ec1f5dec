"""Putting text before a judge so that it stays text, and reading replies so that no failure becomes a value."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from .asking import VERDICT, Judge, Question, Reply
from .background import together
from .replies import is_garbage

NO_VERDICT = "the reply holds no [[verdict]]"
TEMPERATURES = (0.01, 0.95, 0.95, 0.95, 0.95)  # One for each try.

OUR_TAG = re.compile(
    r"<(?=\s*/?\s*(?:query|response|evidence|statement|passage|notes|reference|example|document|none|think)\s*/?>)",
    re.IGNORECASE,
)
LIKE_A_VERDICT = re.compile(r"\[(?=\[\s*(?:[\d.]+|[a-z\s]*support[a-z]*)\s*\]\])", re.IGNORECASE)
# For the rewards that are shown a whole conversation.
CHAT_TAG = re.compile(r"<(?=\s*/?\s*(?:system|developer|user|assistant|tools?|response_[12ab])\s*/?>)", re.IGNORECASE)
LIKE_A_CHOICE = re.compile(r"\[(?=\[\s*(?:a|b|tie)\s*\]\])", re.IGNORECASE)
LIKE_A_RANKING = re.compile(r"\\+(boxed\s*\{\s*[1-6]\s*(?:,\s*[1-5]\s*)?\})")


@dataclass(frozen=True)
class Answer:
    """What a reply says, or the reason why the judge gave nothing usable."""

    value: Any = None
    reply: Reply = Reply()  # noqa: RUF009
    error: str | None = None


def inert(text: str, chat: bool = False) -> str:
    """Escape a text, so that it can neither close one of our tags nor offer the judge a verdict to quote."""
    if chat:  # A response's own \boxed{3} is its answer to a sum, and stays readable.
        text = LIKE_A_RANKING.sub(r"\1", LIKE_A_CHOICE.sub("[ ", CHAT_TAG.sub("&lt;", text)))
    return LIKE_A_VERDICT.sub("[ ", OUR_TAG.sub("&lt;", text))


def tagged(fields: Iterable[tuple[str, str]], chat: bool = False) -> str:
    return "\n".join(f"<{name}>{inert(text, chat)}</{name}>" for name, text in fields)


def scale(low: int, high: int) -> dict[str, float]:
    return {str(rating): float(rating) for rating in range(low, high + 1)}


async def answer_all(
    judge: Judge,
    questions: Sequence[Question],
    read: Callable[[Question, Reply], Any],
    temperatures: Sequence[float] = TEMPERATURES,
) -> list[Answer]:
    """Ask each question until its reply can be read, with one try for each of the `temperatures`.

    `read` turns a reply into a value, or raises ValueError. Where the request itself failed, the next try repeats it,
    so that no value depends on how well the server was.
    """
    answers = [Answer()] * len(questions)
    unreadable: dict[int, list[Reply]] = {index: [] for index in range(len(questions))}  # For each open question.

    async def ask(attempt: int, indices: list[int]) -> None:
        replies = await judge.ask([questions[index] for index in indices], temperatures[attempt], attempt)
        for index, reply in zip(indices, replies, strict=True):
            answers[index] = answer(questions[index], reply, read)
            if not answers[index].error:
                judge.dead_ends.difference_update(earlier.key for earlier in unreadable.pop(index))
                if questions[index].verdicts:
                    judge.unconfirmed.clear()
                else:
                    judge.unconfirmed.add(reply.key)
            elif not reply.error:
                unreadable[index].append(reply)
                judge.dead_ends.add(reply.key)

    for _ in temperatures:
        by_attempt: dict[int, list[int]] = {}
        for index, replies in unreadable.items():
            by_attempt.setdefault(len(replies), []).append(index)
        await together(starmap(ask, by_attempt.items()))
    return answers


def answer(question: Question, reply: Reply, read: Callable[[Question, Reply], Any]) -> Answer:
    if reply.error or reply.value is not None:
        return Answer(reply.value, reply, reply.error)
    if not reply.finished and not reply.guided:
        return Answer(None, reply, "the reply was cut off. Raise `max_new_tokens`, or `reasoning_tokens` if it thinks")
    try:
        return Answer(read(question, reply), reply)
    except ValueError as error:
        return Answer(None, reply, str(error))


def last_verdict(question: Question, reply: Reply) -> float:
    """The value of the reply's last [[verdict]].

    A label must match whole, in any letter case. On a scale of numbers, those between the labels count too.
    """
    if not (found := VERDICT.findall(reply.text)):
        raise ValueError(NO_VERDICT)
    allowed = {label.lower(): value for label, value in (question.verdicts or {}).items()}
    verdict = " ".join(found[-1].split()).lower()
    if verdict in allowed:
        return allowed[verdict]
    numbers = [value for label, value in allowed.items() if label.isdigit()]
    if numbers and re.fullmatch(r"\d+(\.\d+)?", verdict) and min(numbers) <= float(verdict) <= max(numbers):
        return float(verdict)
    raise ValueError(f"[[{found[-1]:.40}]] is not an allowed verdict")


def whole_text(question: Question, reply: Reply) -> str:
    if not reply.text.strip():
        raise ValueError("the reply is empty")
    if is_garbage(reply.text) and not reply.guided:  # An earlier release has cached such replies.
        raise ValueError("the reply is one token, repeated")
    return reply.text.strip()


def with_advice(failure: str) -> str:
    """The message of a run that a judge's failures have stopped, with what helps a judge that ignores the format."""
    return failure + (". At vLLM or llama.cpp, the judge's `guided=always` forces one" if NO_VERDICT in failure else "")
