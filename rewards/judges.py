"""An LLM that answers questions: at a server, in this process, or in pretence for a dry run."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from pydantic import Field

from ..data.cache import ReplyCache, cache_key
from ..data.records import Message
from ..models.background import result_of
from ..models.chat import Chat
from ..models.endpoint import Completion, Endpoint, EndpointConfig
from ..models.generation import cache_batches
from ..models.loading import default_device, load_policy
from ..models.locations import local_or_served
from ..models.passes import TokenGroup
from ..models.sampler import Sampler, SampleRequest
from ..models.spending import Meter, Usage, forecast_usage, rough_tokens

VERDICT = re.compile(r"\[\[([^\[\]]*)\]\]")
VERDICT_CUE = "\nVerdict: [["
VERDICT_ROOM = 32  # Tokens for the cue and a verdict.
CACHE_TOKENS = 16_384  # Of the questions that are answered side by side.


class JudgeConfig(EndpointConfig):
    model: str
    """Its name at `url`, or else a folder or hub id."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """Token limit of one reply."""
    reasoning_tokens: int = Field(default=0, ge=0)
    """Further tokens that a reasoning model may spend before each reply."""
    guided: bool = True
    """In process only: read verdicts from the judge's probabilities, so that a small model cannot miss the format."""

    def identity(self) -> dict[str, Any]:
        return super().identity() | local_or_served(self.model, self.url)

    def check(self, key: str) -> None:
        """`key` is this config's place in the recipe, for messages."""
        if self.url:
            Endpoint(self, self.model, key).check()

    def load(self, key: str = "reward.judge") -> "Judge":
        return ServedJudge(self, key) if self.url else LocalJudge(self, key)

    def forecast(self, items: Sequence[Any], work: Callable[["Judge", Any], Any]) -> dict[str, Any]:
        """What the coroutine `work(judge, item)` would spend on all the items."""

        def usage(item: Any) -> Usage:
            judge = PretendJudge(self)
            result_of(work(judge, item))
            return judge.meter.usage

        return forecast_usage(items, usage, self)

    def token_limit(self, question: "Question") -> int:
        return self.max_new_tokens * question.room + self.reasoning_tokens

    @property
    def window(self) -> int:
        """How many responses to have at work so that the judge never waits."""
        return 2 * self.concurrency if self.url else 1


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


@dataclass(frozen=True)
class Reply(Completion):
    guided: bool = False
    value: float | None = None
    """A guided judge's verdict."""


class Judge(Protocol):
    meter: Meter

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        """A reply to each question, without any reasoning block."""
        ...


def without_reasoning(text: str) -> str:
    """What follows a think block. The template may have opened the block, and a cut-off reply never closes it."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def filler(tokens: int) -> str:
    """Text of about this many tokens."""
    return "and " * tokens


def _seed(question: Question, attempt: int) -> int:
    return int(cache_key(question.messages, attempt), 16) % 2**31


class ServedJudge:
    def __init__(self, config: JudgeConfig, key: str) -> None:
        self._config, self._endpoint = config, Endpoint(config, config.model, key)
        self.meter = self._endpoint.meter

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        requests = [
            {
                "messages": question.messages,
                "temperature": temperature,
                "top_p": 1.0,
                "max_tokens": self._config.token_limit(question),
                "seed": _seed(question, attempt),
            }
            for question in questions
        ]
        completions = await self._endpoint.complete(requests, attempt)
        return [Reply(without_reasoning(c.text), c.finished, c.error) for c in completions]


class PretendJudge:
    """Counts what it is asked, and gives each question its typical reply."""

    ANALYSIS_TOKENS = 80

    def __init__(self, config: JudgeConfig) -> None:
        self._config, self.meter = config, Meter(config, "")

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        replies = []
        for question in questions:
            verdict = next(iter(question.verdicts or [""]))
            text = (
                question.typical_reply() if question.typical_reply else f"{filler(self.ANALYSIS_TOKENS)}[[{verdict}]]"
            )
            written = min(rough_tokens(text) + self._config.reasoning_tokens, self._config.token_limit(question))
            self.meter.usage.add(rough_tokens(question.messages), written)
            replies.append(Reply(text, finished=True))
        return replies


class LocalJudge:
    """Its weights load with the first question that the cache cannot answer."""

    def __init__(self, config: JudgeConfig, key: str) -> None:
        self._config, self._chat = config, Chat(config.model)
        self._cache, self._identity = ReplyCache(config.cache), [config.identity(), default_device().type]
        self._turn = asyncio.Lock()
        self.meter = Meter(config, key)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(load_policy(self._config.model), self._chat.stop_ids)

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        if not self._config.guided:
            questions = [replace(question, verdicts=None, reply_start="") for question in questions]
        keys = [
            cache_key(self._identity, q.messages, q.verdicts, q.reply_start, q.room, temperature, attempt)
            for q in questions
        ]
        async with self._turn:
            replies = {key: Reply(**saved) for key in keys if (saved := self._cache.get(key))}
            self.meter.cached += len(replies)
            missing = {key: question for key, question in zip(keys, questions, strict=True) if key not in replies}
            replies |= await self._answer(missing, temperature, attempt)
        return [replace(replies[key], text=without_reasoning(replies[key].text)) for key in keys]

    async def _answer(self, questions: dict[str, Question], temperature: float, attempt: int) -> dict[str, Reply]:
        too_long = Reply(error=f"the request and `max_new_tokens` exceed the model's {self._chat.max_length} tokens")
        replies = dict.fromkeys(questions, too_long)
        requests = {
            key: SampleRequest(
                self._chat.prompt_ids(question.messages, question.reply_start),
                1,
                self._config.token_limit(question),
                temperature,
                seed=_seed(question, attempt),
            )
            for key, question in questions.items()
        }
        sizes = {key: len(request.prompt) + request.max_new_tokens for key, request in requests.items()}
        fitting = [key for key, size in sizes.items() if size + VERDICT_ROOM <= self._chat.max_length]
        # In this order, questions that start alike are neighbours, and their common start is computed once.
        fitting.sort(key=lambda key: requests[key].prompt.tolist())
        for batch in cache_batches([sizes[key] for key in fitting], CACHE_TOKENS):
            keys = fitting[batch]
            await asyncio.sleep(0)  # Where an interruption takes effect.
            async with self.meter.reserving(sum(sizes[key] for key in keys)):
                for key, (response,) in zip(keys, self._sampler.sample([requests[key] for key in keys]), strict=True):
                    text, finished = self._chat.decode(response)
                    replies[key] = Reply(questions[key].reply_start + text, finished, guided=self._config.guided)
                    self.meter.usage.add(len(requests[key].prompt), len(response))
            rated = [key for key in keys if questions[key].verdicts]
            for key, value in zip(rated, self._weigh([(questions[key], replies[key]) for key in rated]), strict=True):
                replies[key] = replace(replies[key], value=value)
            for key in keys:
                self._cache.put(key, vars(replies[key]))
        return replies

    def _weigh(self, answers: Sequence[tuple[Question, Reply]]) -> list[float]:
        """The mean of the allowed verdicts, weighted by their probability at the place where the verdict stands."""
        groups = []
        for question, reply in answers:
            written = [found.start(1) for found in VERDICT.finditer(reply.text)]
            analysis = reply.text[: written[-1]] if written else reply.text.rstrip() + VERDICT_CUE
            labels = [self._chat.continuation("[[", f"{label}]]") for label in question.verdicts or ()]
            groups.append(TokenGroup(self._chat.prompt_ids(question.messages, analysis), labels))
        likelihoods = self._sampler.likelihoods(groups) if groups else []
        return [
            float(likelihood.softmax(0) @ torch.tensor([*map(float, (question.verdicts or {}).values())]))
            for (question, _), likelihood in zip(answers, likelihoods, strict=True)
        ]
