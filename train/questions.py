"""The `questions` job: documents become long-context prompts, with questions and answers that an LLM writes."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import PurePath
from typing import Any, NamedTuple, NotRequired, TypedDict, final

from pydantic import Field
from tokenizers import Tokenizer

from ..core.config import PaidJobConfig, QuantizationConfig
from ..core.errors import RunError, UserError
from ..core.files import digest, write_jsonl
from ..core.job import Job
from ..core.progress import progress
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk
from ..core.store import Lazy
from ..data.readers.documents import Document, Documents, DocumentsConfig, Unreadable
from ..data.text.segmentation import chunks
from ..llm.background import as_completed
from ..llm.judges import Judge, JudgeConfig, Question, filler
from ..llm.spending import TYPICAL_ANSWER_TOKENS, Forecast
from ..llm.verdicts import Answer, answer_all, tagged, whole_text
from ..models.chat.tokens import MULTILINGUAL_MODEL, load_tokenizer, token_starts
from ..models.loading.locations import ModelName

log = logging.getLogger(__name__)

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
IF_TOO_LONG = "If documents are too long for the writer, a lower max_document_tokens splits them"


class QuestionsConfig(QuantizationConfig, PaidJobConfig):
    data: DocumentsConfig
    """The documents."""
    writer: JudgeConfig
    """The LLM that writes the questions and answers. Its window must hold `max_document_tokens` and a reply."""
    per_document: int = Field(default=1, ge=1)
    """Questions for each document, or for each part of one that is split."""
    tasks: dict[str, str] = Field(default=TASKS, min_length=1)
    """The kinds of question, which take turns. Each ends the sentence "Write one question about this document that"."""
    max_document_tokens: int = Field(default=64_000, ge=16)
    """A longer document is split into parts of about equal length."""
    min_document_tokens: int = Field(default=1, ge=1)
    """A shorter document is skipped."""
    tokenizer: ModelName = MULTILINGUAL_MODEL
    """The model whose tokens measure the documents."""


class QuestionsSummary(TypedDict):
    documents: int
    parts: int
    prompts: int
    tasks: dict[str, int]
    """The number of prompts of each task."""
    skipped: dict[str, int]
    """The number of rows of skipped.jsonl for each reason."""
    note: NotRequired[str]


@final
class SplitDocument(TypedDict):
    name: str
    parts: list[str]
    """Empty for a document that is too short."""


class Part(NamedTuple):
    """A piece of a document, which the writer is shown whole."""

    document: str
    number: int
    text: str
    turn: int  # Of its first question, among the tasks.


Row = dict[str, Any]
"""A line of prompts.jsonl or skipped.jsonl."""


def questions(config: QuestionsConfig, run: RunFolder) -> QuestionsSummary:
    config.writer.check("writer")
    documents, tokenizer = Documents(config.data), load_tokenizer(config.tokenizer)

    def split_all(remaining: Sequence[Document | Unreadable]) -> Iterator[list[SplitDocument | Unreadable]]:
        return ([_split(document, config, tokenizer)] for document in remaining)

    read = run.resumable("reading", documents.texts, split_all)
    if refusal := _refusal(read, config):
        run.forget("reading")
        raise refusal
    places, skipped = _select(read, documents.other_files)
    if not places:
        run.forget("reading")
        raise UserError(f"no document is left: {dict(Counter(row['reason'] for row in skipped))}", key="data")

    def part_at(index: int) -> Part:
        document_index, number = places[index]
        document = read[document_index]
        return Part(document["name"], number, document["parts"][number], index * config.per_document)

    parts = Lazy(part_at, range(len(places)))
    written = run.resumable("writing", parts, partial(_write_all, config, run))
    if all("error" in row for row in chain.from_iterable(written)):
        cause = written[0][0]["error"]
        run.forget("reading")
        run.forget("writing")
        raise RunError(f"no question could be written: {cause}\n{IF_TOO_LONG}", key="writer")

    tasks: Counter[str] = Counter()
    numbers = count()

    def prompt_rows() -> Iterator[Row]:
        for part, rows in zip(parts, written, strict=True):
            origin = {"document": part.document, "part": part.number}
            for row in rows:
                if "error" in row:
                    skipped.append(origin | {"reason": "unwritten", "cause": row["error"]})
                else:
                    tasks[row["task"]] += 1
                    yield {"idx": next(numbers), "context": part.text} | row | origin

    write_jsonl(run.path / "prompts.jsonl", prompt_rows())
    write_jsonl(run.path / "skipped.jsonl", skipped)
    reasons = Counter(row["reason"] for row in skipped)
    summary = QuestionsSummary(
        documents=len(read), parts=len(parts), prompts=tasks.total(), tasks=dict(tasks), skipped=dict(reasons)
    )
    if reasons:
        summary["note"] = _note(reasons, documents)
    return summary


def forecast(config: QuestionsConfig) -> dict[str, Forecast]:
    documents, tokenizer = Documents(config.data), load_tokenizer(config.tokenizer)

    async def rehearse(judge: Judge, document: Document | Unreadable) -> None:
        for text in _split(document, config, tokenizer).get("parts", ()):
            await _write(judge, config, Part("", 0, text, 0))

    def read_with_progress() -> Iterator[Document | Unreadable]:
        with progress("reading", len(documents.texts)) as advance:
            for document in documents.texts:
                advance(1)
                yield document

    if refusal := _refusal(read_with_progress(), config):
        raise refusal
    if others := _other_types(documents):
        log.warning("%s.", others)
    spent = config.writer.forecast(documents.texts, rehearse)
    if not spent["calls"]["value"]:
        raise UserError("every document that was looked at is unreadable or too short", key="data")
    return {"writer": spent}


def _refusal(read: Iterable[Document | SplitDocument | Unreadable], config: QuestionsConfig) -> UserError | None:
    """The error that lists the unreadable documents, if there are any and they may not be skipped."""
    if config.data.skip_unreadable:
        return None
    bad = [f"{document['name']}: {document['error']}" for document in read if "error" in document]
    if not bad:
        return None
    listed = "\n  ".join(bad[:20])
    return UserError(f"{len(bad)} unreadable. Mend them, or set data.skip_unreadable=true:\n  {listed}", key="data")


def _note(reasons: Counter[str], documents: Documents) -> str:
    """Say what was skipped, and what to do about it."""
    left_out = ", ".join(f"{number} {reason.replace('_', ' ')}" for reason, number in reasons.items())
    notes = [f"left out: {left_out}. See skipped.jsonl", _other_types(documents)]
    if reasons["unwritten"]:
        notes.append(IF_TOO_LONG)
    return ". ".join(filter(None, notes))


def _other_types(documents: Documents) -> str:
    """Advice on the files that are of no readable type, or "" if there are none."""
    kinds = sorted({PurePath(name).suffix.lower() or "no ending" for name in documents.other_files})
    return f"Files with {', '.join(kinds[:10])} are not read: convert reports to text, Markdown or PDF" if kinds else ""


def _split(
    document: Document | Unreadable, config: QuestionsConfig, tokenizer: Tokenizer
) -> SplitDocument | Unreadable:
    """Split a document into as few parts as `max_document_tokens` allows, of about equal length."""
    if "error" in document:
        return document
    starts, most = token_starts(tokenizer, document["text"]), config.max_document_tokens
    if len(starts) < config.min_document_tokens:
        return {"name": document["name"], "parts": []}
    # Parts end early, with a sentence. The margin keeps what they leave over from becoming a tiny part of its own.
    planned = -(-len(starts) // most)
    while True:
        even = len(starts) // planned
        if len(parts := chunks(document["text"], starts, min(most, even + even // 16 + 8))) <= planned:
            return {"name": document["name"], "parts": parts}
        planned += 1


def _select(
    read: Sequence[SplitDocument | Unreadable], other_files: list[str]
) -> tuple[list[tuple[int, int]], list[Row]]:
    """Each part to ask about, as its document's index and its number, and skipped.jsonl's rows for the rest."""
    places, first = [], {}
    skipped: list[Row] = [{"document": name, "reason": "of_another_type"} for name in other_files]
    for index, document in enumerate(read):
        row = {"document": document["name"]}
        if "error" in document:
            skipped.append(row | {"reason": "unreadable", "cause": document["error"]})
        elif not document["parts"]:
            skipped.append(row | {"reason": "too_short"})
        elif (original := first.setdefault(digest(document["parts"]), document["name"])) != document["name"]:
            skipped.append(row | {"reason": "duplicate", "cause": f"the same text as {original}"})
        else:
            places += [(index, part) for part in range(len(document["parts"]))]
    return places, skipped


def _write_all(config: QuestionsConfig, run: RunFolder, parts: Sequence[Part]) -> Iterator[Chunk[list[Row]]]:
    """Each part's rows, one part at a time, for `run.resumable` to save."""
    # Unguided, a reply that was cut off is no answer.
    writer = config.writer.model_copy(update={"guided": False}).load("writer")
    written = as_completed(partial(_write, writer, config), parts, config.writer.window)
    return writer.while_answering(written, lambda rows: [row.get("error") for row in rows], run)


async def _write(writer: Judge, config: QuestionsConfig, part: Part) -> list[Row]:
    """Write a part's questions. Each row has a `query`, its `answer` and its `task`, or an `error`.

    Every request starts with the document, so a server's prefix cache computes it once.
    """
    document, names = tagged([("document", part.text)]), list(config.tasks)

    async def ask(request: str, temperatures: Sequence[float], typical: str) -> Answer:
        question = Question([{"role": "user", "content": f"{document}\n\n{request}"}], typical_reply=lambda: typical)
        return (await answer_all(writer, [question], whole_text, temperatures))[0]

    rows: list[Row] = []
    for turn in range(part.turn, part.turn + config.per_document):
        task = names[(config.seed + turn) % len(names)]
        before = [row["query"] for row in rows if "query" in row]
        request = ASK.format(task=config.tasks[task])
        request += ASKED_BEFORE.format(questions=tagged(("query", query) for query in before)) if before else ""
        query = await ask(request, QUESTION_TEMPERATURES, f"{turn} {filler(TYPICAL_QUESTION_TOKENS)}")
        if query.error or query.value in before:
            rows.append({"error": f"question: {query.error or 'it repeats an earlier one'}"})
            continue
        request = f"{ANSWER}\n{tagged([('query', query.value)])}"
        answer = await ask(request, ANSWER_TEMPERATURES, filler(TYPICAL_ANSWER_TOKENS))
        row = {"query": query.value, "answer": answer.value, "task": task}
        rows.append({"error": f"answer: {answer.error}"} if answer.error else row)
    return rows


INTRODUCTION = "Questions and answers that an LLM wrote on each document."
JOB = Job("questions", QuestionsConfig, questions, forecast=forecast, introduction=INTRODUCTION)
