"""What every judge has in common: its settings, the questions that it is asked, and its replies."""

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ..core.caching.cache import ReplyCache, cache_key
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk
from ..data.turns import Message
from ..models.loading.locations import local_or_served
from .endpoint import Completion, EndpointConfig
from .failures import unless_failing
from .spending import Meter
from .vllm.config import EngineChoice

VERDICT = re.compile(r"\[\[([^\[\]]*)\]\]")
VERDICT_CUE = "\nVerdict: [["


class JudgeSettings(EndpointConfig, EngineChoice):  # In this order, `extra` is validated after `engine`.
    model: str
    """Its name at `url`, or else a folder or hub id."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """Token limit of one reply."""
    reasoning_tokens: int = Field(default=0, ge=0)
    """Further tokens that a reasoning model may spend before each reply."""
    guided: bool | Literal["always"] = True
    """Force a verdict, and take its mean by the judge's probabilities: in process, or `always` at a server too."""

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        self.check_engine(self.url)
        return self

    @property
    def is_served(self) -> bool:
        return bool(self.url) or self.starts_vllm

    def identity(self) -> dict[str, Any]:
        engine = {"engine": self.engine, "vllm.args": self.vllm.args} if self.starts_vllm else {}
        return super().identity() | local_or_served(self.model, self.url) | engine

    def token_limit(self, question: "Question") -> int:
        return self.max_new_tokens * question.room + self.reasoning_tokens

    @property
    def window(self) -> int:
        """How many responses to have at work so that the judge never waits."""
        return 2 * self.concurrency if self.is_served else 1


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    verdicts: Mapping[str, float] | None = None
    """Where the reply ends in `[[label]]`: each allowed label with its value."""
    reply_start: str = ""
    """How a guided judge's reply begins."""
    room: int = 1
    """How many times `max_new_tokens` the reply may take."""
    typical_reply: Callable[[], str] | None = None
    """For a dry run. By default an analysis and the first verdict."""
    vote: int = 0
    """Questions that differ only in this number get independent replies."""

    def draw(self, attempt: int) -> list[int]:
        """What tells one reply to these messages from another, in seeds and the cache's keys."""
        return [attempt, self.vote] if self.vote else [attempt]

    def seed(self, attempt: int) -> int:
        return int(cache_key(self.messages, *self.draw(attempt)), 16) % 2**31


@dataclass(frozen=True)
class Reply(Completion):
    guided: bool = False
    value: float | None = None
    """A guided judge's verdict."""


class Judge:
    """An LLM that answers questions. `key` is the recipe key of `config`, for messages."""

    def __init__(self, config: JudgeSettings, key: str) -> None:
        self.config, self._key = config, key
        self.meter, self.cache = Meter(config, key), ReplyCache(config.cache)
        self.dead_ends: set[str] = set()
        """The cache's keys for the replies to questions that no try has answered so far."""
        self.unconfirmed: set[str] = set()
        """Those for the replies without a format, such as notes, since the judge last showed that it works."""

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        """A reply to each question, without any reasoning block."""
        raise NotImplementedError

    def hold_run_to_weights(self, run: RunFolder) -> None:
        """Stop if the run has results from other weights. Those of a judge in process are in the run's identity."""

    def while_answering(
        self, chunks: Generator[Chunk[Any]], errors_of: Callable[[Any], Sequence[str | None]], run: RunFolder
    ) -> Iterator[Chunk[Any]]:
        """Pass on the results as `unless_failing` does, and record the judge's usage in the run.

        When it stops the run, the unreadable replies leave the cache, so that a mended judge is asked anew. So do the
        `unconfirmed` ones that came with them, which are probably no better.
        """

        def forget() -> None:
            for key in self.dead_ends | self.unconfirmed if self.dead_ends else ():
                self.cache.delete(key)
            self.dead_ends.clear()

        is_held = False
        with self.meter.recorded(run):
            for chunk in unless_failing(chunks, errors_of, self.config.patience, self._key, forget):
                if not all(error for result in chunk.results for error in errors_of(result)):
                    self.unconfirmed.clear()
                    if not is_held:
                        self.hold_run_to_weights(run)
                        is_held = True
                yield chunk


def up_to_verdict(text: str) -> str:
    """The text up to the `[[` of its last verdict. If it has none, a cue for one is added."""
    starts = [found.start(1) for found in VERDICT.finditer(text)]
    return text[: starts[-1]] if starts else text.rstrip() + VERDICT_CUE
