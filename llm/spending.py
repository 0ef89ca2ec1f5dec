"""What calls to an LLM cost: counted as they are made, held to a budget, and forecast for a dry run."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass
from random import Random
from typing import Annotated, TypeVar

from pydantic import Field

from ..core import ranks
from ..core.config import OPERATIONAL, Config
from ..core.context import current_context
from ..core.errors import BudgetError, UserError
from ..core.run_folder import RunFolder
from ..data.records import Group
from ..data.turns import Message, as_text
from ..stats.intervals import Estimate, total
from ..stats.wording import counted

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4
TYPICAL_ANSWER_TOKENS = 300
FORECAST_SAMPLE = 100

Item = TypeVar("Item")
Forecast = dict[str, Estimate]
"""The `calls`, `prompt_tokens`, `completion_tokens` and, where prices are set, the `price` to expect of one LLM."""


class SpendingConfig(Config):
    token_budget: Annotated[int | None, OPERATIONAL] = Field(default=None, ge=1)
    """Pause the run before this LLM has used more tokens than this since the job was last started."""
    input_price: Annotated[float, OPERATIONAL] = Field(default=0, ge=0)
    """What a million prompt tokens cost."""
    output_price: Annotated[float, OPERATIONAL] = Field(default=0, ge=0)
    """What a million written tokens cost."""

    def priced(self, usage: "Usage") -> dict[str, float]:
        price = (usage.prompt_tokens * self.input_price + usage.completion_tokens * self.output_price) / 1e6
        return asdict(usage) | ({"price": price} if self.input_price or self.output_price else {})


@dataclass
class Usage:
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.calls += 1
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def rough_tokens(text: str | Sequence[Message]) -> int:
    """Estimate tokens without the model's tokenizer. Bytes follow tokens across scripts far better than characters."""
    if isinstance(text, str):
        return -(-len(text.encode()) // BYTES_PER_TOKEN)
    return rough_tokens("".join([message["content"] for message in text])) + TOKENS_PER_MESSAGE * len(text)


def tokens_of(group: Group) -> int:
    """Estimate the tokens of a prompt and all its responses."""
    return rough_tokens(group.prompt) + sum(rough_tokens(as_text(response)) for response in group.responses)


class Meter:
    """Counts what one LLM is asked, and holds it to its `token_budget`."""

    def __init__(self, config: SpendingConfig, key: str) -> None:
        self._config, self._key = config, key
        self.usage, self.cached = Usage(), 0
        self._reserved, self._paused = 0, False
        self._settled = asyncio.Event()

    @asynccontextmanager
    async def reserving(self, tokens: int) -> AsyncGenerator[None]:
        """Hold room in the budget for the most that a call can take. The run pauses only once no call is in flight."""
        budget = self._config.token_budget and ranks.share_of(self._config.token_budget)
        if budget and tokens > budget and not self._reserved and not self.usage.calls:
            raise UserError(
                f"is less than the {tokens:,} tokens that one call may take", key=f"{self._key}.token_budget"
            )
        while budget and (self._paused or self.usage.tokens + self._reserved + tokens > budget):
            if not self._reserved:
                self._paused = True
                raise BudgetError(
                    f"paused at {self.usage.tokens:,} of {budget:,} tokens, as the next call may take {tokens:,}. "
                    "The same command goes on from here, with the whole budget again.",
                    key=f"{self._key}.token_budget",
                )
            self._settled.clear()
            await self._settled.wait()
        self._reserved += tokens
        try:
            yield
        finally:
            self._reserved -= tokens
            self._settled.set()

    @contextmanager
    def recorded(self, run: RunFolder) -> Generator[None]:
        """Logs what the block spent, and adds it to the run's usage.jsonl, however the block ends."""
        before, cached, spending = asdict(self.usage), self.cached, current_context().activity.spending
        spending.append(self._so_far)
        try:
            yield
        finally:
            spending.remove(self._so_far)
            spent = Usage(*(now - before[name] for name, now in asdict(self.usage).items()))
            row = self._config.priced(spent) | {"cached_calls": self.cached - cached}
            figures = (f"{name.replace('_', ' ')} {round(value, 4):,}" for name, value in row.items())
            log.info("%s: %s", self._key, ", ".join(figures))
            run.append("usage.jsonl", [{"key": self._key} | row])

    def _so_far(self) -> str:
        from_cache = f" and {self.cached:,} from the cache" if self.cached else ""
        return f"{self._key} {counted(self.usage.calls, 'calls')}{from_cache}"


def forecast_usage(items: Sequence[Item], usage_of: Callable[[Item], Usage], config: SpendingConfig) -> Forecast:
    """Estimate the totals over all items from a random sample of them."""
    sample = Random(0).sample(range(len(items)), min(len(items), FORECAST_SAMPLE))
    rows = [config.priced(usage_of(items[index])) for index in sorted(sample)]
    return {name: total([row[name] for row in rows], len(items)) for name in config.priced(Usage())}
