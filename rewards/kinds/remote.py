"""`reward=http`: a reward that `prefloop serve` or vLLM serves."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator
from pyreqwest.response import Response as HttpResponse

from ...core.config import OPERATIONAL
from ...core.errors import MissingKeyError, RunError, UserError
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk, in_item_order
from ...data.messages import openai_messages
from ...data.records import Group
from ...data.turns import Response, as_messages, without_reasoning
from ...llm.background import as_completed, result_of, together
from ...llm.failures import BadReply, RequestError, ServerError, unless_failing
from ...llm.listing import WeightsWatch
from ...llm.server import VARIABLE_NAME, ConnectionConfig, Server
from ...models.chat.template import PROBE
from ..interface import RewardKind, Score

KEY_VARIABLE = "PREFLOOP_API_KEY"
REWARD_HEADER = "Prefloop-Reward"  # With each reply of `serve`: the fingerprint that /health gives.


@dataclass
class _Expected:
    """The fingerprint in the run's identity. The reward may load hours after that was read."""

    fingerprint: str | None = field(default=None, compare=False)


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
    _expected: _Expected = PrivateAttr(default_factory=_Expected)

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
        if self.api == "vllm":
            return super().identity()
        try:
            self._expected.fingerprint = self.load().health()["reward"]
            return super().identity() | {"served": self._expected.fingerprint}
        except UserError as error:  # Its key is such as `reward.url`, and the caller puts this config's key in front.
            sub_key = (error.key or "").partition(".")[2]
            raise UserError(error.message, key=sub_key or None) from error

    def check(self, groups: Sequence[Group]) -> None:
        if self.api == "vllm":
            if with_tools := next((group for group in groups if group.tools), None):
                raise UserError(f"row {with_tools.id} has `tools`, which are not sent to vLLM", key="reward.api")
            if error := self.load().score([PROBE])[0][0].error:
                raise UserError(str(error), key="reward.url")
            return
        health = self.load().health()
        if not health["authorised"]:
            raise UserError(f"the server wants its key in {self.api_key_env}", key="reward.url")
        self._expected.fingerprint = self._expected.fingerprint or health["reward"]  # A rank is given its identity.

    def load(self) -> "HttpReward":
        return HttpReward(self, self._expected.fingerprint)

    def stream(self, reward: "HttpReward", groups: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Score]]]:
        return unless_failing(reward.stream(groups), _errors, self.patience, "reward")


class HttpReward:
    """`fingerprint` is that of the reward that `prefloop serve` must have; by default that of its first reply."""

    def __init__(self, config: HttpRewardConfig, fingerprint: str | None = None) -> None:
        self._config, self._fingerprint = config, fingerprint
        root = str(config.url).rstrip("/").removesuffix("/v1").removesuffix("/score").removesuffix("/classify")
        self._server = Server(config.model_copy(update={"url": root}), config.model or "", "reward", self._same_reward)
        self._watch = WeightsWatch(self._server, config.model or "", "reward", "/v1/models")

    def _same_reward(self, response: HttpResponse) -> None:
        served = response.get_header(REWARD_HEADER)
        self._fingerprint = self._fingerprint or served
        if served and served != self._fingerprint:
            raise self._another_reward()

    async def _same_weights(self) -> None:
        if (await self._watch.listing(any_weights=True)).weights not in ("", self._watch.weights):
            raise self._another_reward()

    def _another_reward(self) -> RunError:
        advice = "Serve the earlier one, and the same command goes on"
        return RunError(f"{self._config.url} now serves another reward than this run's. {advice}", key="reward.url")

    def health(self) -> dict[str, Any]:
        reply = result_of(self._server.get("/health"))
        if not isinstance(reply, dict) or not reply.keys() >= {"reward", "authorised"}:
            raise UserError(
                f"{self._config.url} is no `prefloop serve`. For vLLM, set reward.api=vllm", key="reward.url"
            )
        return reply

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return list(in_item_order(self.stream(groups)))

    def stream(self, groups: Iterable[Group]) -> Generator[Chunk[list[Score]]]:
        return as_completed(self._score, groups, 2 * self._config.concurrency)

    async def _score(self, group: Group) -> list[Score]:
        try:
            if self._config.api == "vllm":
                await self._same_weights()
                scores = await together(self._classify(group, response) for response in group.responses)
                await self._same_weights()  # A restarted server may have answered.
                return scores
            row = group.with_responses(group.responses).to_row()
            return await self._post("/score", row, partial(_scores_in, group))
        except RequestError as error:
            return [Score(None, str(error))] * len(group.responses)

    async def _classify(self, group: Group, response: Response) -> Score:
        shown = response if self._config.reasoning else without_reasoning(response)
        messages = openai_messages([*group.prompt, *as_messages(shown)])
        # With its activation, vLLM would return a sigmoid, in which large scores tie.
        logits = await self._post("/classify", {"messages": messages, "use_activation": False}, _logits_in)
        if len(logits) != 1:
            raise ServerError(
                f"{self._config.model} has {len(logits)} labels, and a reward model has one", key="reward.model"
            )
        return Score.of(logits[0])

    async def _post(self, route: str, fields: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        def checked(reply: Any) -> Any:
            try:
                return read(reply)
            except (LookupError, TypeError, ValueError) as error:
                raise BadReply("does not hold a score for each response") from error

        async def attempt() -> Any:
            try:
                return await self._server.post(route, fields, checked)
            except RequestError as error:  # Raised in a worker, it would fail every waiting request.
                return error

        reply = await self._server.workers.submit(attempt)
        if isinstance(reply, RequestError):
            raise reply
        return reply


def _scores_in(group: Group, reply: Any) -> list[Score]:
    columns = zip(group.responses, reply["scores"], reply["errors"], reply["details"], strict=True)
    return [Score(value, error, reply["truncated"], detail) for _, value, error, detail in columns]


def _logits_in(reply: Any) -> list[float]:
    return list(map(float, reply["data"][0]["probs"]))


def _errors(scores: list[Score]) -> list[str | None]:
    return [score.error for score in scores]
