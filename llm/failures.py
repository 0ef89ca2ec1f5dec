"""Failures at a server: which may pass, how they are counted, and when there are too many to go on."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

from ..core.errors import RunError, UserError
from ..core.saved_work import Chunk

# A server that is being restarted behind a proxy gives 404 and 405. Before its first reply, they mean a wrong URL.
PASSING_STATUSES = (404, 405, 408, 409, 429, *range(500, 600))
# A failure reaches a score, and the progress file, as text. These are the beginnings of those that may pass.
NO_ANSWER, BROKEN, BAD_REPLY = "the server did not answer in time", "the connection broke", "the server's reply"
STATUS = re.compile(r"\bHTTP (\d{3}): ")
VARYING = re.compile(r"\[\[.*?\]\]|(?<!HTTP )\b[\w-]*\d[\w.,-]*")  # Quoted verdicts, counts and the ids of requests.
CAUSES_SHOWN = 10

Result = TypeVar("Result")


class RequestError(Exception):
    """One request failed, and others may not."""


class BadReply(RequestError):
    """A reply with status 200 that is of no use, and that is asked for again. `fault` completes BAD_REPLY."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{BAD_REPLY} {fault}")


class ServerError(UserError):
    """A URL, key, model or field with which no request can succeed."""


class OutOfPatience(RunError):
    """Too many prompts in a row got no result. The advice follows `key`, which a caller may still change."""

    def __str__(self) -> str:
        advice = f"Run the command again once that is mended, or raise {self.key}.patience to go past them."
        return f"{super().__str__()}\n{advice}"


def may_pass(error: str | None) -> bool:
    """Whether a failure came from the state of a server, so that the same request may succeed later."""
    if status := STATUS.search(error or ""):
        return int(status[1]) in PASSING_STATUSES
    return any(cause in (error or "") for cause in (NO_ANSWER, BROKEN, BAD_REPLY))


def is_servers_fault(error: str | None) -> bool:
    """Whether a failure says nothing about what was sent. A 403 in mid-run is a key that has lost its rights."""
    return may_pass(error) or "HTTP 403: " in (error or "")


def by_cause(errors: Iterable[str | None]) -> str:
    """Describe failures: by their one cause, or else in a line for each cause, with its count.

    Messages that differ only in their numbers have the same cause.
    """
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for error in map(str, errors):
        status = STATUS.search(error)
        cause = VARYING.sub("", error[status.start() :] if status else error)
        counts[cause] += 1
        examples.setdefault(cause, error)
    if len(counts) == 1:
        return next(iter(examples.values()))
    shown = counts.most_common(CAUSES_SHOWN)
    lines = [f"  {count} × {examples[cause]}" for cause, count in shown]
    if others := counts.total() - sum(count for _, count in shown):
        lines.append(f"  {others} × other causes")
    return "\n".join([f"{len(counts)} causes", *lines])


def unless_failing(
    chunks: Generator[Chunk[Result]],
    errors_of: Callable[[Result], Sequence[str | None]],
    patience: int,
    key: str,
    forget: Callable[[], None] = lambda: None,
) -> Iterator[Chunk[Result]]:
    """Pass on each prompt's chunk. One whose parts have all failed is held back until a later prompt has a result.

    When `patience` in a row have failed, the run stops without saving them, and a rerun tries them again. `forget` is
    called then, and also if no prompt had a result. "Later" and "in a row" go by the order of the prompts, since
    failures take long and so arrive together.
    """

    def errors_in(chunk: Chunk[Result]) -> list[str | None]:
        return [error for result in chunk.results for error in errors_of(result)]

    early: dict[int, tuple[int, Chunk[Result] | None]] = {}  # By their start: the length, and the chunk if it failed.
    held: list[Chunk[Result]] = []
    turn, went_on = 0, False
    for chunk in chunks:
        has_failed = bool(errors := errors_in(chunk)) and all(errors)
        early[chunk.start] = len(chunk.results), chunk if has_failed else None
        if not has_failed:
            yield chunk
        while turn in early:
            length, failed = early.pop(turn)
            turn += length
            if failed is None:
                yield from held
                held, went_on = [], True
                continue
            held.append(failed)
            if len(held) >= patience:
                chunks.close()  # Or the prompts at work would go on being paid for.
                forget()
                causes = by_cause(error for chunk in held for error in errors_in(chunk))
                raise OutOfPatience(f"{patience} prompts in a row got no result: {causes}", key=key)
    if not went_on:
        forget()
    yield from held
