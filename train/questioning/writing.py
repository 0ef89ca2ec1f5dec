"""What the writer is asked about a part of a document, and what becomes of its replies."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from ...core.config import Config
from ...core.errors import UserError
from ...llm.judges import Judge, JudgeConfig, Question, Reply, filler
from ...llm.spending import TYPICAL_ANSWER_TOKENS
from ...llm.verdicts import Answer, answer_all, last_verdict, tagged, whole_text
from .screening import not_a_question, not_an_answer
from .window import Window

TASKS = {
    "detail": "asks for specific facts that one place in the document gives",
    "summary": "asks for a summary of the document, or of one of its main themes",
    "reasoning": "can only be answered by combining facts from places that are far apart in the document",
    "list": "asks for all the cases of something that the document mentions in several places",
    "comparison": "asks how two things in the document are alike and how they differ",
    "explanation": "asks why or how something in the document came about",
}
ASK = (
    "Write one question about this document that {task}. A reader must be able to answer it from the document, and "
    "not without it. Write it in the document's language, and reply with the question alone."
)
ASKED_BEFORE = "\n\nIt must differ from these:\n{questions}"
ANSWER = "Answer this question from the document, accurately, completely and in the question's language."
QUESTION_TEMPERATURES, ANSWER_TEMPERATURES = (1.0, 1.0, 1.0), (0.3, 0.95, 0.95)
TYPICAL_QUESTION_TOKENS = 40
VERIFY = (
    "Check this query and its response. End with [[no question]] if the query neither asks nor requests anything, with "
    "[[no answer]] if the document does not answer it or the response gives no answer, and otherwise with [[good]]."
)
VERDICTS = {"good": 0.0, "no question": 1.0, "no answer": 2.0}
# What a request needs beside its document, instruction and reply: the chat template, and each question that it quotes.
TEMPLATE_TOKENS, QUOTED_QUESTION_TOKENS = 128, 96
SMALLEST_ROOM = 64

Row = dict[str, Any]
"""A line of prompts.jsonl or skipped.jsonl."""


class WritingConfig(Config):
    per_document: int = Field(default=1, ge=1)
    """Questions for each document, or for each part of one that is split."""
    tasks: dict[str, str] = Field(default=TASKS, min_length=1)
    """The kinds of question, which take turns. Each ends the sentence "Write one question about this document that"."""
    screen: Literal["none", "rules", "writer"] = "rules"
    """Set aside what is no question or has no answer: by `rules`, or also by asking the `writer` once more."""


class Part(NamedTuple):
    """A piece of a document, which the writer is shown whole."""

    document: str
    number: int
    text: str
    turn: int  # Of its first question, among the tasks.


def room_for_part(window: Window, writer: JudgeConfig, config: WritingConfig) -> Window:
    """What the longest request and its reply leave of the window."""
    requests = [ASK.format(task=task) + ASKED_BEFORE for task in config.tasks.values()]
    reserved = window.tokens_in(max([*requests, VERIFY], key=len)) + TEMPLATE_TOKENS
    reserved += config.per_document * QUOTED_QUESTION_TOKENS + writer.max_new_tokens + writer.reasoning_tokens
    reserved += writer.max_new_tokens if config.screen == "writer" else 0  # That request quotes the answer.
    if window.tokens - reserved < SMALLEST_ROOM:
        raise UserError(
            f"the writer reads {window.tokens:,} tokens, and a request with its reply takes {reserved:,} without any "
            "document. Lower this, or give the writer a longer window",
            key="writer.max_new_tokens",
        )
    return window._replace(tokens=window.tokens - reserved)


async def write_questions(writer: Judge, config: WritingConfig, seed: int, part: Part) -> list[Row]:
    """Write a part's questions. Each row has a `query`, its `answer` and its `task`, or an `error`.

    An `error` with a `reason` is a reply that was set aside, and one without is a failure of the writer.
    """
    names, rows = list(config.tasks), []
    for turn in range(part.turn, part.turn + config.per_document):
        before = [row["query"] for row in rows if "query" in row and row.get("reason") != "no_question"]
        rows.append(await _write_one(writer, config, part.text, names[(seed + turn) % len(names)], before, turn))
    return rows


async def _write_one(writer: Judge, config: WritingConfig, text: str, task: str, before: list[str], turn: int) -> Row:
    document, screens = tagged([("document", text)]), config.screen != "none"

    async def ask(request: str, read: Callable[..., Any], temperatures: Sequence[float], **keys: Any) -> Answer:
        """Every request starts with the document, so a server's prefix cache computes it once."""
        question = Question([{"role": "user", "content": f"{document}\n\n{request}"}], **keys)
        return (await answer_all(writer, [question], read, temperatures))[0]

    def read_question(question: Question, reply: Reply) -> str:
        if cause := screens and not_a_question(whole_text(question, reply), text, instruction):
            raise ValueError(cause)  # So that it is asked for again.
        return whole_text(question, reply)

    instruction = ASK.format(task=config.tasks[task])
    earlier = ASKED_BEFORE.format(questions=tagged(("query", query) for query in before)) if before else ""
    typical_question = f"{turn} {filler(TYPICAL_QUESTION_TOKENS)}?"
    query = await ask(
        instruction + earlier, read_question, QUESTION_TEMPERATURES, typical_reply=lambda: typical_question
    )
    if query.error and query.reply.finished and query.reply.text.strip():
        return {"error": query.error, "reason": "no_question", "query": query.reply.text.strip()}
    if query.error or query.value in before:
        return {"error": f"question: {query.error or 'it repeats an earlier one'}"}

    request = f"{ANSWER}\n{tagged([('query', query.value)])}"
    answer = await ask(request, whole_text, ANSWER_TEMPERATURES, typical_reply=lambda: filler(TYPICAL_ANSWER_TOKENS))
    if answer.error:
        return {"error": f"answer: {answer.error}"}
    written = {"query": query.value, "answer": answer.value}
    # This is not asked again: a writer that is pressed for an answer would make one up.
    if cause := screens and not_an_answer(answer.value, query.value):
        return {"error": cause, "reason": "no_answer"} | written

    if config.screen == "writer":
        request = f"{VERIFY}\n{tagged([('query', query.value), ('response', answer.value)])}"
        verdict = await ask(request, last_verdict, ANSWER_TEMPERATURES, verdicts=VERDICTS)
        if verdict.error:
            return {"error": f"check: {verdict.error}"} | written
        label = next(label for label, value in VERDICTS.items() if value == verdict.value)
        if label != "good":
            return {"error": f"the writer found {label}", "reason": label.replace(" ", "_")} | written
    return written | {"task": task}
