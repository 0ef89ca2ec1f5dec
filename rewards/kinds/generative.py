"""`reward=genrm`: a generative reward model, asked in both orders and several times."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from ...core.errors import UserError
from ...data.records import Group
from ...llm.judges import Judge, JudgeConfig, Question, filler
from ...llm.local_judge import VERDICT_ROOM
from ...llm.spending import Forecast
from ...llm.verdicts import TEMPERATURES, answer_all
from ...models.chat.template import ChatTemplate
from ...models.loading.locations import ModelMetadata, read_metadata
from ..interface import Score
from .judged import JudgedReward, JudgedRewardConfig, Match, round_robin
from .ranking import Verdict, requests, shortened

TYPICAL_REASONING_TOKENS = 400


class GenrmJudgeConfig(JudgeConfig):
    model: str
    """A `genrm` run's folder, a folder or hub id, or its name at `url`."""
    max_new_tokens: int = Field(default=0, ge=0)
    """Token limit of one reply. 0 is the one that it was trained with, or else 1024."""
    guided: Literal[False] = False  # pyright: ignore[reportIncompatibleVariableOverride]
    """A generative reward model writes its verdict, so this stays false."""


class GenrmRewardConfig(JudgedRewardConfig):
    short_keys: ClassVar[dict[str, str]] = {"path": "judge.model"}

    kind: Literal["genrm"] = "genrm"
    judge: GenrmJudgeConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    votes: int = Field(default=1, ge=1, le=1024)
    """Replies in each of the two orders. A single one is greedy."""
    voting: Literal["mean", "majority"] = "mean"
    """`mean` averages the rankings, so a firm vote counts more. `majority` counts only the side that each is on."""
    temperature: float = Field(default=1, gt=0)
    """With which several votes are sampled."""
    helpfulness: bool | None = None
    """Ask for each response's helpfulness too; by default if it was trained so, which a server does not tell."""

    @model_validator(mode="before")
    @classmethod
    def _path_is_the_judge(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or "path" not in keys or not isinstance(judge := keys.get("judge", {}), dict):
            return keys
        if "model" in judge:
            raise ValueError("set `path` or `judge.model`, which are the same key")
        return {key: value for key, value in keys.items() if key != "path"} | {"judge": judge | {"model": keys["path"]}}

    @property
    def compares(self) -> bool:
        return True

    def load(self) -> JudgedReward:
        config, chat = self._as_trained(), None if self.judge.url else ChatTemplate(self.judge.model)
        return JudgedReward(config.judge.load(), partial(config.score_group, chat=chat))

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        return JudgedRewardConfig.forecast(self._as_trained(), groups)

    async def score_group(self, judge: Judge, group: Group, chat: ChatTemplate | None = None) -> list[Score]:
        """Compare all pairs of responses. With `chat`, a pair that is too long is shortened as in training."""

        async def play(i: int, j: int) -> Match:
            pair, truncated = replace(group, responses=[group.responses[i], group.responses[j]]), False
            if chat:
                limit = prompt_limit(chat, self.judge.max_new_tokens + self.judge.reasoning_tokens)
                pair, tokens = shortened(pair, bool(self.helpfulness), chat, limit)
                truncated = tokens.truncated
            return replace(await self._vote(judge, pair), truncated=truncated)

        return await round_robin(group, play)

    async def _vote(self, judge: Judge, pair: Group) -> Match:
        questions = [
            Question(messages, typical_reply=_typical_reply, vote=vote)
            for messages in requests(pair, bool(self.helpfulness))
            for vote in range(self.votes)
        ]
        temperatures = TEMPERATURES if self.votes == 1 else [self.temperature] * len(TEMPERATURES)
        answers = await answer_all(judge, questions, lambda _, reply: Verdict.read(reply.text), temperatures)
        orders = answers[: self.votes], answers[self.votes :]
        rankings = []
        for votes in orders:
            if all(vote.error for vote in votes):
                return Match(error=votes[0].error)
            rankings.append([vote.value.ranking for vote in votes if not vote.error])
        first, second = rankings
        detail = {"rankings": [first, second], "lost_votes": len(answers) - len(first) - len(second)}
        return Match((share(first, self.voting), 1 - share(second, self.voting)), detail=detail)

    def _as_trained(self) -> "GenrmRewardConfig":
        """This config, with the keys that are unset filled in from the model's metadata."""
        metadata = ModelMetadata() if self.judge.url else read_metadata(self.judge.model)
        new_tokens = self.judge.max_new_tokens or metadata.max_new_tokens or JudgeConfig(model="").max_new_tokens
        judge = self.judge.model_copy(update={"max_new_tokens": new_tokens})
        helpfulness = metadata.helpfulness if self.helpfulness is None else self.helpfulness
        return self.model_copy(update={"judge": judge, "helpfulness": helpfulness})


def share(rankings: Sequence[int], voting: str) -> float:
    """Response 1's share of the win, from the votes of one order."""
    return fmean(ranking <= 3 if voting == "majority" else (6 - ranking) / 5 for ranking in rankings)


def prompt_limit(chat: ChatTemplate, new_tokens: int) -> int:
    """The tokens that a request may have, so that the reply still fits in the model's window."""
    if (limit := chat.max_length - new_tokens - VERDICT_ROOM) < 1:
        raise UserError(f"{new_tokens} leaves no room for a prompt in {chat.max_length} tokens", key="max_new_tokens")
    return limit


def _typical_reply() -> str:
    return filler(TYPICAL_REASONING_TOKENS) + Verdict(3).text()
