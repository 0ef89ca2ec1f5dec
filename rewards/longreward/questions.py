"""LongReward's six questions to the judge, and how their answers are read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...data.records import Message
from ..judges import VERDICT, Judge, Question, Reply

PROMPTS = yaml.safe_load(Path(__file__).with_name("prompts.yaml").read_bytes())
RATINGS = {str(rating): float(rating) for rating in range(11)}
SUPPORT = {"Fully supported": 1.0, "Partially supported": 0.5, "No support": 0.0}
VERDICTS = {"helpfulness": RATINGS, "logicality": RATINGS, "completeness": RATINGS, "support": SUPPORT}
TEMPERATURES = (0.01, 0.95, 0.95, 0.95, 0.95)  # One for each try.

STATEMENT = re.compile(r"<statement>((?:(?!<statement>).)*?)</statement>", re.DOTALL)
NOTHING = re.compile(r"<none\s*/?>")
OUR_TAG = re.compile(
    r"<(?=\s*/?\s*(?:query|response|evidence|statement|passage|notes|none|think)\s*/?>)", re.IGNORECASE
)
LIKE_A_VERDICT = re.compile(r"\[(?=\[\s*(?:[\d.]+|[a-z ]*support[a-z]*)\s*\]\])", re.IGNORECASE)


@dataclass(frozen=True)
class Ask:
    """One question, by its name in prompts.yaml and its fields. Equal ones are put to the judge once."""

    name: str
    fields: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, name: str, **fields: str) -> "Ask":
        return cls(name, tuple(fields.items()))

    def question(self) -> Question:
        prompt = PROMPTS[self.name]
        messages: list[Message] = []
        for example in prompt["examples"]:
            messages.append({"role": "user", "content": _tagged([(key, example[key]) for key, _ in self.fields])})
            messages.append({"role": "assistant", "content": example["reply"]})
        messages.append({"role": "user", "content": _tagged(self.fields)})
        messages[0]["content"] = f"{prompt['instructions']}\n\n{messages[0]['content']}"
        # Both <statement> and <none/> begin so.
        return Question(messages, VERDICTS.get(self.name), "<" if self.name == "statements" else "")


@dataclass(frozen=True)
class Answer:
    """A number, a list of statements or an extract; or the reason why the judge gave none."""

    value: Any = None
    reply: Reply = Reply()  # noqa: RUF009
    error: str | None = None


def answer_all(judge: Judge, asks: Sequence[Ask]) -> dict[Ask, Answer]:
    """Ask again, at a higher temperature, where a reply cannot be read."""
    answers: dict[Ask, Answer] = {}
    pending = list(dict.fromkeys(asks))
    for attempt, temperature in enumerate(TEMPERATURES):
        replies = judge.ask([ask.question() for ask in pending], temperature, attempt)
        answers |= {ask: read(ask.name, reply) for ask, reply in zip(pending, replies, strict=True)}
        if not (pending := [ask for ask in pending if answers[ask].error]):
            break
    return answers


def read(name: str, reply: Reply) -> Answer:
    try:
        return Answer(_value(name, reply), reply)
    except ValueError as error:
        return Answer(reply=reply, error=f"{name}: {error}")


def _value(name: str, reply: Reply) -> Any:
    if reply.error:
        raise ValueError(reply.error)
    if reply.value is not None:
        return reply.value
    if not reply.finished and not reply.guided:
        raise ValueError("the judge's reply was cut off at `max_new_tokens`")
    if name in VERDICTS:
        return _verdict(name, reply.text)
    if name == "extract":
        if not reply.text.strip():
            raise ValueError("the judge's reply is empty")
        return NOTHING.sub("", reply.text).strip()
    statements = [text.strip() for text in STATEMENT.findall(reply.text) if text.strip()]
    if not statements and not NOTHING.search(reply.text):
        raise ValueError("the judge's reply holds no statement in tags")
    return statements


def _verdict(name: str, text: str) -> float:
    if not (found := VERDICT.findall(text)):
        raise ValueError("the judge's reply holds no [[verdict]]")
    verdict = " ".join(found[-1].split()).capitalize()
    if name == "support" and verdict in SUPPORT:
        return SUPPORT[verdict]
    if name != "support" and re.fullmatch(r"\d+(\.\d+)?", verdict) and float(verdict) <= 10:
        return float(verdict)
    raise ValueError(f"[[{found[-1]:.40}]] is not an allowed verdict")


def _tagged(fields: Sequence[tuple[str, str]]) -> str:
    """Each field between its tags, where it can neither close them nor offer the judge a verdict to quote."""
    inert = [(key, LIKE_A_VERDICT.sub("[ ", OUR_TAG.sub("&lt;", text))) for key, text in fields]
    return "\n".join(f"<{key}>{text}</{key}>" for key, text in inert)
