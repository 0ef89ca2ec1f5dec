"""An LLM that answers a judge's questions, at a server or in this process."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from pydantic import Field

from ..data.errors import UserError
from ..data.records import Message
from ..models.chat import Chat
from ..models.endpoint import Completion, Endpoint, EndpointConfig
from ..models.generation import cache_batches, derived_seed
from ..models.loading import load_policy
from ..models.locations import model_fingerprint
from ..models.passes import TokenGroup
from ..models.sampler import Sampler, SampleRequest

VERDICT = re.compile(r"\[\[([^\[\]]*)\]\]")
VERDICT_CUE = "\nVerdict: [["
VERDICT_ROOM = 32  # Tokens for the cue and a verdict.
CACHE_TOKENS = 16_384  # Of the questions that are answered side by side.


class JudgeConfig(EndpointConfig):
    model: str
    """The judge: its name at `url`, or else a folder or hub id."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """Token limit of one reply."""
    guided: bool = True
    """In process only: read verdicts from the judge's probabilities, so that a small model cannot miss the format."""

    def identity(self) -> dict[str, Any]:
        try:
            return super().identity() | ({} if self.url else {"model": model_fingerprint(self.model)})
        except UserError as error:
            raise UserError(f"model: {error}") from error

    def load(self) -> "Judge":
        return ServedJudge(self) if self.url else LocalJudge(self)


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    verdicts: Mapping[str, float] | None = None
    """Where the reply ends in `[[label]]`: each allowed label with its value."""
    reply_start: str = ""
    """How a guided judge's reply begins."""


@dataclass(frozen=True)
class Reply(Completion):
    guided: bool = False
    value: float | None = None
    """A guided judge's verdict."""


class Judge(Protocol):
    def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        """A reply to each question, without any reasoning block."""
        ...


def without_reasoning(text: str) -> str:
    """What follows a think block. The template may have opened the block, and a cut-off reply never closes it."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


class ServedJudge:
    def __init__(self, config: JudgeConfig) -> None:
        self._endpoint = Endpoint(config, config.model, "reward.judge")
        self._fields = {"max_tokens": config.max_new_tokens, "top_p": 1.0}

    def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        requests = [
            {"messages": q.messages, "temperature": temperature, "seed": derived_seed(q.messages, attempt)}
            | self._fields
            for q in questions
        ]
        return [Reply(without_reasoning(c.text), c.finished, c.error) for c in self._endpoint.complete(requests)]


class LocalJudge:
    def __init__(self, config: JudgeConfig) -> None:
        self._config = config
        self._chat = Chat(config.model)
        self._sampler = Sampler(load_policy(config.model), self._chat.stop_ids)

    def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        if not self._config.guided:
            questions = [Question(question.messages) for question in questions]
        new_tokens = self._config.max_new_tokens
        prompts = [self._chat.prompt_ids(question.messages, question.reply_start) for question in questions]
        too_long = Reply(error=f"the request and `max_new_tokens` exceed the judge's {self._chat.max_length} tokens")
        replies = [too_long] * len(questions)
        fitting = [i for i, ids in enumerate(prompts) if len(ids) + new_tokens + VERDICT_ROOM <= self._chat.max_length]
        # In this order, questions that start alike are neighbours, and their common start is computed once.
        fitting.sort(key=lambda index: prompts[index].tolist())
        for batch in cache_batches([len(prompts[index]) + new_tokens for index in fitting], CACHE_TOKENS):
            indices = fitting[batch]
            requests = [
                SampleRequest(prompts[i], 1, new_tokens, temperature, seed=derived_seed(questions[i].messages, attempt))
                for i in indices
            ]
            for index, (response,) in zip(indices, self._sampler.sample(requests), strict=True):
                text, finished = self._chat.decode(response)
                replies[index] = Reply(questions[index].reply_start + text, finished, guided=self._config.guided)
            rated = [index for index in indices if questions[index].verdicts]
            for index, value in zip(rated, self._weigh([(questions[i], replies[i]) for i in rated]), strict=True):
                replies[index] = replace(replies[index], value=value)
        return [replace(reply, text=without_reasoning(reply.text)) for reply in replies]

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
