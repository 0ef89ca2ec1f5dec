"""An LLM that answers questions: at a server, in this process, or in pretence for a dry run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.context import current_context
from ..core.run_folder import RunFolder
from ..data.turns import Turn, as_text
from .asking import VERDICT, Judge, JudgeSettings, Question, Reply, up_to_verdict
from .background import result_of, together
from .endpoint import PROBE_MESSAGES, Completion, Endpoint, before_sampling
from .failures import BadReply, RequestError, may_pass
from .guidance import CONSTRAINTS, NoLabel, continuing, mean_verdict, next_token_fields
from .listing import Listing
from .local_judge import LocalJudge
from .replies import ChatReply, is_garbage
from .spending import Forecast, Usage, forecast_usage, rough_tokens
from .verdicts import TEMPERATURES
from .vllm.frozen import judges_engine

log = logging.getLogger(__name__)

__all__ = ["VERDICT", "Judge", "JudgeConfig", "Question", "Reply", "filler"]

NO_KEY = "PREFLOOP_NO_KEY"  # A variable that nobody sets. The user's key is for another server.


class JudgeConfig(JudgeSettings):
    def check(self, key: str) -> None:
        """Stop now if the judge's server cannot be used. `key` is this config's place in the recipe, for messages."""
        if self.url:
            endpoint = Endpoint(self, self.model, key)
            endpoint.check()
            before_sampling(partial(endpoint.probe, _request(self, Question(PROBE_MESSAGES), TEMPERATURES[0], 0)))
        elif self.starts_vllm:
            engine = judges_engine(self.model, self.vllm, key)
            if current_context().engines.training_gpus:  # vLLM fails if a GPU's free memory changes as it starts.
                engine.start()

    def load(self, key: str = "reward.judge") -> Judge:
        return ServedJudge(self, key) if self.is_served else LocalJudge(self, key)

    def forecast(self, items: Sequence[Any], work: Callable[[Judge, Any], Any]) -> Forecast:
        """What the coroutine `work(judge, item)` would spend on all the items."""

        def usage(item: Any) -> Usage:
            judge = PretendJudge(self, "")
            result_of(work(judge, item))
            return judge.meter.usage

        return forecast_usage(items, usage, self)


def filler(tokens: int) -> str:
    """Text of about this many tokens."""
    return "and " * tokens


class ServedJudge(Judge):
    """A judge at a server. Guided, it is first asked just as it is unguided, so that both share the cached analyses."""

    def __init__(self, config: JudgeConfig, key: str) -> None:
        super().__init__(config, key)
        if config.starts_vllm:
            engine = judges_engine(config.model, config.vllm, key)
            at_engine = config.model_copy(update={"url": f"{engine.process.url}/v1", "api_key_env": NO_KEY})
            start = None if engine.process.was_started else engine.start_in_background
            self._endpoint = Endpoint(at_engine, engine.name, key, start, _refuse_garbage, Listing("vllm"))
        else:
            self._endpoint = Endpoint(config, config.model, key, vet=_refuse_garbage)
        self.meter = self._endpoint.meter
        self._has_warned = False

    def hold_run_to_weights(self, run: RunFolder) -> None:
        self._endpoint.hold_run_to_weights(run)

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        if self.config.guided == "always":
            if (owner := (await self._endpoint.listing()).owner) in CONSTRAINTS:
                return await together(self._guided(question, temperature, attempt, owner) for question in questions)
            self._warn_unguided("it is neither vLLM nor llama.cpp")
        requests = [_request(self.config, question, temperature, attempt) for question in questions]
        return list(map(_as_reply, await self._endpoint.complete(requests, attempt)))

    async def _guided(self, question: Question, temperature: float, attempt: int, owner: str) -> Reply:
        request = _request(self.config, question, temperature, attempt)
        start = question.reply_start if attempt else ""  # The first try is free, so that a reasoning model can think.
        if start:
            request |= continuing(question.messages, start)
        (completion,) = await self._endpoint.complete([request], attempt)
        if not completion.text.startswith(start):  # llama.cpp sends the start back, and vLLM does not.
            completion = replace(completion, text=start + completion.text)
        reply = _as_reply(completion)
        if reply.error or is_garbage(reply.text):
            return reply
        if not question.verdicts:
            return replace(reply, guided=True)
        try:
            value = await self._weigh(question, _before_verdict(completion), owner)
        except RequestError as error:
            if may_pass(str(error)):
                return replace(reply, error=str(error))
            self._warn_unguided(str(error))
        except NoLabel:
            self._warn_unguided("the server has not kept to the labels")
        else:
            return replace(reply, guided=True, value=value)
        return reply

    async def _weigh(self, question: Question, analysis: str, owner: str) -> float:
        """The mean verdict after an analysis that ends in `[[`."""

        async def next_tokens(written: str, choices: Sequence[str]) -> Mapping[str, float]:
            start = analysis + written
            request = continuing(question.messages, start) | next_token_fields(owner, choices)
            (completion,) = await self._endpoint.complete([request])
            if completion.error:
                raise RequestError(completion.error)
            return completion.first_tokens or {completion.text.removeprefix(start): 0.0}

        return await mean_verdict(question.verdicts or {}, next_tokens)

    def _warn_unguided(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("%s: where the server cannot be guided, its written verdict counts: %s", self._key, cause)
        self._has_warned = True


def _request(config: JudgeSettings, question: Question, temperature: float, attempt: int) -> dict[str, Any]:
    return {
        "messages": question.messages,
        "temperature": temperature,
        "top_p": 1.0,
        "max_tokens": config.token_limit(question),
        "seed": question.seed(attempt),
    }


def _as_reply(completion: Completion) -> Reply:
    return Reply(as_text(completion.text), completion.finished, completion.error, completion.key)


def _refuse_garbage(reply: ChatReply) -> None:
    if is_garbage(text := as_text(reply.text, reasoning=True) or reply.reasoning):
        raise BadReply(f"is one token, repeated: {text:.16}")


def _before_verdict(completion: Completion) -> str:
    """A reply up to the `[[` of its answer's verdict. The reasoning has no tags, since templates would leave it out."""
    turn = Turn.of({"role": "assistant", "content": completion.text})
    return f"{(completion.reasoning or turn.reasoning).strip()}\n\n{up_to_verdict(turn.answer).lstrip()}".lstrip()


class PretendJudge(Judge):
    """Counts what it is asked, and gives each question its typical reply."""

    ANALYSIS_TOKENS = 80

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        replies = []
        for question in questions:
            verdict = next(iter(question.verdicts or [""]))
            text = (
                question.typical_reply() if question.typical_reply else f"{filler(self.ANALYSIS_TOKENS)}[[{verdict}]]"
            )
            written = min(rough_tokens(text) + self.config.reasoning_tokens, self.config.token_limit(question))
            self.meter.usage.add(rough_tokens(question.messages), written)
            if question.verdicts and self.config.is_served and self.config.guided == "always":
                self.meter.usage.add(rough_tokens(question.messages) + written, 1)
            replies.append(Reply(text, finished=True))
        return replies
