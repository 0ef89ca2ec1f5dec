"""`reward=http`: a reward that `prefloop serve` or vLLM serves."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ...core.config import OPERATIONAL
from ...core.errors import MissingKeyError, UserError
from ...core.run_folder import RunFolder
from ...data.messages import openai_messages
from ...data.records import Group
from ...data.turns import Response, as_messages, without_reasoning
from ...llm.background import in_order, result_of, together
from ...llm.server import VARIABLE_NAME, ConnectionConfig, RequestError, Server, unless_failing
from ...models.chat.template import PROBE
from ..interface import RewardKind, Score

KEY_VARIABLE = "PREFLOOP_API_KEY"


class HttpRewardConfig(ConnectionConfig, RewardKind):
    kind: Literal["http"] = "http"
    api: Literal["prefloop", "vllm"] = "prefloop"
    """Who serves at `url`, which is the server's root: `prefloop serve`, or vLLM with a one-label classifier."""
    model: str | None = None
    """For vLLM: the name under which it serves the model."""
    reasoning: bool = False
    """For vLLM: send each response's reasoning too. Under `prefloop serve`, the served reward's own key decides."""
    api_key_env: Annotated[str, OPERATIONAL] = Field(default=KEY_VARIABLE, pattern=VARIABLE_NAME)
    """The environment variable that holds the server's key, if it needs one."""
    patience: Annotated[int, OPERATIONAL] = Field(default=20, ge=1)
    """Stop, to be resumed, when this many prompts in a row get no result."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.url:
            raise MissingKeyError("`url` is required")
        if self.reasoning and self.api != "vllm":
            raise ValueError("`reasoning` is for api=vllm. Set it on the reward that `prefloop serve` serves")
        if (self.api == "vllm") != bool(self.model):
            raise MissingKeyError("`model` is required with api=vllm, and has no effect without")
        return self

    @property
    def is_served(self) -> bool:
        return True

    def identity(self) -> dict[str, Any]:
        """Add the served reward's fingerprint, so that another reward behind the same URL makes another run."""
        try:
            return super().identity() | ({"served": self.load().health()["reward"]} if self.api == "prefloop" else {})
        except UserError as error:  # Its key is such as `reward.url`, and the caller puts this config's key in front.
            sub_key = (error.key or "").partition(".")[2]
            raise UserError(error.message, key=sub_key or None) from error

    def check(self, groups: Sequence[Group]) -> None:
        if self.api == "vllm":
            if with_tools := next((group for group in groups if group.tools), None):
                raise UserError(f"row {with_tools.id} has `tools`, which are not sent to vLLM", key="reward.api")
            if error := self.load().score([PROBE])[0][0].error:
                raise UserError(str(error), key="reward.url")
        elif not self.load().health()["authorised"]:
            raise UserError(f"the server wants its key in {self.api_key_env}", key="reward.url")

    def load(self) -> "HttpReward":
        return HttpReward(self)

    def stream(self, reward: "HttpReward", groups: Sequence[Group], run: RunFolder) -> Iterator[list[list[Score]]]:
        results = unless_failing(reward.stream(groups), _errors, self.patience, "reward")
        return ([scores] for scores in results)


class HttpReward:
    def __init__(self, config: HttpRewardConfig) -> None:
        self._config = config
        root = str(config.url).rstrip("/").removesuffix("/v1").removesuffix("/score").removesuffix("/classify")
        self._server = Server(config.model_copy(update={"url": root}), config.model or "", "reward")

    def health(self) -> dict[str, Any]:
        reply = result_of(self._server.get("/health"))
        if not isinstance(reply, dict) or not reply.keys() >= {"reward", "authorised"}:
            raise UserError(
                f"{self._config.url} is no `prefloop serve`. For vLLM, set reward.api=vllm", key="reward.url"
            )
        return reply

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return list(self.stream(groups))

    def stream(self, groups: Iterable[Group]) -> Generator[list[Score]]:
        return in_order(self._score, groups, 2 * self._config.concurrency)

    async def _score(self, group: Group) -> list[Score]:
        try:
            if self._config.api == "vllm":
                return await together(self._classify(group, response) for response in group.responses)
            reply = await self._post("/score", group.with_responses(group.responses).to_row())
            columns = zip(group.responses, reply["scores"], reply["errors"], reply["details"], strict=True)
            return [Score(value, error, reply["truncated"], detail) for _, value, error, detail in columns]
        except RequestError as error:
            return [Score(None, str(error))] * len(group.responses)
        except (LookupError, TypeError, ValueError):
            return [Score(None, "the server's reply does not hold a score for each response")] * len(group.responses)

    async def _classify(self, group: Group, response: Response) -> Score:
        shown = response if self._config.reasoning else without_reasoning(response)
        messages = openai_messages([*group.prompt, *as_messages(shown)])
        # With its activation, vLLM would return a sigmoid, in which large scores tie.
        logits = (await self._post("/classify", {"messages": messages, "use_activation": False}))["data"][0]["probs"]
        if len(logits) != 1:
            raise UserError(
                f"{self._config.model} has {len(logits)} labels, and a reward model has one", key="reward.model"
            )
        return Score.of(float(logits[0]))

    async def _post(self, route: str, fields: dict[str, Any]) -> Any:
        async def attempt() -> Any:
            try:
                return await self._server.post(route, fields)
            except RequestError as error:  # Raised in a worker, it would fail every waiting request.
                return error

        reply = await self._server.workers.submit(attempt)
        if isinstance(reply, RequestError):
            raise reply
        return reply


def _errors(scores: list[Score]) -> list[str | None]:
    return [score.error for score in scores]
