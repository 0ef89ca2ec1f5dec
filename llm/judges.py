"""An LLM that answers questions: at a server, in this process, or in pretence for a dry run."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.context import current_context
from ..data.turns import as_text
from .asking import VERDICT, Judge, JudgeSettings, Question, Reply
from .background import result_of
from .endpoint import Endpoint
from .local_judge import LocalJudge
from .spending import Forecast, Usage, forecast_usage, rough_tokens
from .vllm.frozen import judges_engine

__all__ = ["VERDICT", "Judge", "JudgeConfig", "Question", "Reply", "filler"]

NO_KEY = "PREFLOOP_NO_KEY"  # A variable that nobody sets. The user's key is for another server.


class JudgeConfig(JudgeSettings):
    def check(self, key: str) -> None:
        """Stop now if the judge's server cannot be used. `key` is this config's place in the recipe, for messages."""
        if self.url:
            Endpoint(self, self.model, key).check()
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
    def __init__(self, config: JudgeConfig, key: str) -> None:
        super().__init__(config, key)
        if config.starts_vllm:
            engine = judges_engine(config.model, config.vllm, key)
            at_engine = config.model_copy(update={"url": f"{engine.process.url}/v1", "api_key_env": NO_KEY})
            start = None if engine.process.was_started else engine.start_in_background
            self._endpoint = Endpoint(at_engine, engine.name, key, start)
        else:
            self._endpoint = Endpoint(config, config.model, key)
        self.meter = self._endpoint.meter

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        requests = [
            {
                "messages": question.messages,
                "temperature": temperature,
                "top_p": 1.0,
                "max_tokens": self.config.token_limit(question),
                "seed": question.seed(attempt),
            }
            for question in questions
        ]
        completions = await self._endpoint.complete(requests, attempt)
        return [Reply(as_text(reply.text), reply.finished, reply.error, reply.key) for reply in completions]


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
            replies.append(Reply(text, finished=True))
        return replies
