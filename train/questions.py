"""The `questions` job: documents become long-context prompts, with questions and answers that an LLM writes."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path, PurePath
from typing import Any, NotRequired, TypedDict

from pydantic import Field

from ..core.config import PaidJobConfig, QuantizationConfig
from ..core.errors import RunError, UserError
from ..core.files import digest, read_jsonl, write_jsonl
from ..core.job import Job
from ..core.progress import progress
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk
from ..core.store import Lazy
from ..data.readers.conversion import WORD_AND_HTML
from ..data.readers.documents import Document, Documents, DocumentsConfig, Unreadable
from ..llm.background import as_completed
from ..llm.judges import Judge, JudgeConfig
from ..llm.spending import Forecast
from ..models.chat.tokens import MULTILINGUAL_MODEL, load_tokenizer
from ..models.loading.locations import ModelName
from .questioning.splitting import SplitDocument, Splitter
from .questioning.window import Window, writers_window
from .questioning.writing import Part, Row, WritingConfig, room_for_part, write_questions

log = logging.getLogger(__name__)

IF_TOO_LONG = "If documents are too long for the writer, writer_window or a lower max_document_tokens splits them"
IF_SET_ASIDE = "A stronger writer helps, and screen=none keeps all"


class QuestionsConfig(QuantizationConfig, WritingConfig, PaidJobConfig):
    data: DocumentsConfig
    """The documents."""
    writer: JudgeConfig
    """The LLM that writes the questions and answers."""
    writer_window: int | None = Field(default=None, ge=16)
    """The writer's window in tokens, which every part is made to fit; by default what its server or model says."""
    max_document_tokens: int = Field(default=64_000, ge=16)
    """A longer document is split into parts of about equal length."""
    min_document_tokens: int = Field(default=1, ge=1)
    """A shorter document is skipped."""
    tokenizer: ModelName = MULTILINGUAL_MODEL
    """The model whose tokens measure the documents."""

    def identity(self) -> dict[str, Any]:
        return super(QuestionsConfig, self.as_begun()).identity()

    def as_begun(self) -> "QuestionsConfig":
        """This config, or the one without Word and HTML files if its run exists and began without them.

        Earlier releases left those files out. Their runs are thus still recognised, and go on with the same documents.
        """
        is_new = [name.lower().endswith(WORD_AND_HTML) for name in self.data.names()]
        if all(is_new) or not any(is_new):
            return self
        former = self.model_copy(update={"data": self.data.model_copy(update={"word_and_html": False})})
        identity = former.identity()
        folders = [Path(self.out)] if self.out else Path("runs").glob("*")
        return former if any(_left_out_word_and_html(RunFolder(folder), identity) for folder in folders) else self


def _left_out_word_and_html(run: RunFolder, identity: dict[str, Any]) -> bool:
    """Whether this is the run with that identity, unless it finished before the documents had such a file."""
    with suppress(UserError):  # The folder may be another program's.
        if run.holds(JOB.name, identity, finished=True):
            skipped = read_jsonl(run.path / "skipped.jsonl")
            return any(row["document"].lower().endswith(WORD_AND_HTML) for row in skipped)
        return run.holds(JOB.name, identity) and run.has_saved("reading")
    return False


class QuestionsSummary(TypedDict):
    documents: int
    parts: int
    writer_window: NotRequired[int]
    split_for_window: NotRequired[int]
    """The documents that were split further than `max_document_tokens` asks, to fit that window."""
    prompts: int
    tasks: dict[str, int]
    """The number of prompts of each task."""
    skipped: dict[str, int]
    """The number of rows of skipped.jsonl for each reason."""
    note: NotRequired[str]


def questions(config: QuestionsConfig, run: RunFolder) -> QuestionsSummary:
    config.writer.check("writer")
    documents, window = Documents(config.as_begun().data), writers_window(config.writer, config.writer_window)
    splitter = _splitter(config, window)

    def split_all(remaining: Sequence[Document | Unreadable]) -> Iterator[list[SplitDocument | Unreadable]]:
        return ([splitter.split(document)] for document in remaining)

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
        failure = _nothing_written(chain.from_iterable(written))
        run.forget("reading")
        run.forget("writing")
        raise failure

    tasks: Counter[str] = Counter()
    numbers = count()

    def prompt_rows() -> Iterator[Row]:
        for part, rows in zip(parts, written, strict=True):
            origin = {"document": part.document, "part": part.number}
            for row in rows:
                if "error" in row:
                    texts = {key: row[key] for key in ("query", "answer") if key in row}
                    skipped.append(origin | {"reason": row.get("reason", "unwritten"), "cause": row["error"]} | texts)
                else:
                    tasks[row["task"]] += 1
                    yield {"idx": next(numbers), "context": part.text} | row | origin

    write_jsonl(run.path / "prompts.jsonl", prompt_rows())
    write_jsonl(run.path / "skipped.jsonl", skipped)
    reasons = Counter(row["reason"] for row in skipped)
    summary = QuestionsSummary(
        documents=len(read), parts=len(parts), prompts=tasks.total(), tasks=dict(tasks), skipped=dict(reasons)
    )
    if window:
        summary["writer_window"] = window.tokens
        summary["split_for_window"] = sum("split_for_window" in document for document in read)
    if reasons:
        summary["note"] = _note(reasons, documents)
    return summary


def forecast(config: QuestionsConfig) -> dict[str, Forecast]:
    documents = Documents(config.as_begun().data)
    splitter = _splitter(config, writers_window(config.writer, config.writer_window, ask_server=False))

    async def rehearse(judge: Judge, document: Document | Unreadable) -> None:
        for text in splitter.split(document).get("parts", ()):
            await write_questions(judge, config, config.seed, Part("", 0, text, 0))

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


def _splitter(config: QuestionsConfig, window: Window | None) -> Splitter:
    room = room_for_part(window, config.writer, config) if window else None
    return Splitter(load_tokenizer(config.tokenizer), config.min_document_tokens, config.max_document_tokens, room)


def _nothing_written(rows: Iterable[Row]) -> RunError:
    """The error for a run in which every row failed or was set aside, with an example of the commonest reason."""
    by_reason: dict[str, list[Row]] = {}
    for row in rows:
        by_reason.setdefault(row.get("reason", "unwritten"), []).append(row)
    example = max(by_reason.values(), key=len)[0]
    if "reason" not in example:
        return RunError(f"no question could be written: {example['error']}\n{IF_TOO_LONG}", key="writer")
    counts = {reason: len(listed) for reason, listed in by_reason.items()}
    reply = example["query" if example["reason"] == "no_question" else "answer"]
    return RunError(
        f"no question is left: {counts}. Of {reply!r:.200}, {example['error']}\n{IF_SET_ASIDE}", key="writer"
    )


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
    advice = "convert reports to text, Markdown, PDF, .docx or HTML"
    if set(kinds) & set(WORD_AND_HTML):
        advice = "a run in a new `out` reads Word and HTML, unless data.word_and_html=false"
    return f"Files with {', '.join(kinds[:10])} are not read: {advice}" if kinds else ""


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
    written = as_completed(partial(write_questions, writer, config, config.seed), parts, config.writer.window)
    return writer.while_answering(written, _failures, run)


def _failures(rows: list[Row]) -> list[str | None]:
    """The errors that count against the writer's `patience`. A reply that was set aside is no failure."""
    return [None if "reason" in row else row.get("error") for row in rows]


INTRODUCTION = "Questions and answers that an LLM wrote on each document."
JOB = Job("questions", QuestionsConfig, questions, forecast=forecast, introduction=INTRODUCTION)
