"""What rewards that ask an LLM about whole conversations have in common, and comparisons in both orders."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any

from ...core.files import json_line
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk, in_item_order
from ...data.records import Group
from ...data.turns import as_text
from ...llm.background import as_completed, together
from ...llm.judges import Judge, JudgeConfig
from ...llm.spending import Forecast
from ...llm.verdicts import tagged
from ..interface import RewardKind, Score

ALONE = "this reward compares the responses to a prompt, and there is only one"


class JudgedRewardConfig(RewardKind):
    """The base of rewards that ask a judge. Each implements `score_group`."""

    judge: JudgeConfig

    async def score_group(self, judge: Judge, group: Group) -> list[Score]:
        raise NotImplementedError

    @property
    def is_paid(self) -> bool:
        return True

    @property
    def is_served(self) -> bool:
        return self.judge.is_served

    def check(self, groups: Sequence[Group]) -> None:
        self.judge.check("reward.judge")

    def load(self) -> "JudgedReward":
        return JudgedReward(self.judge.load(), self.score_group)

    def stream(self, reward: "JudgedReward", groups: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Score]]]:
        return reward.judge.while_answering(reward.stream(groups), _errors, run)

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        return {"reward.judge": self.judge.forecast(groups, self.score_group)}


@dataclass(frozen=True)
class JudgedReward:
    judge: Judge
    score_group: Callable[[Judge, Group], Any]

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return list(in_item_order(self.stream(groups)))

    def stream(self, groups: Iterable[Group]) -> Generator[Chunk[list[Score]]]:
        return as_completed(lambda group: self.score_group(self.judge, group), groups, self.judge.config.window)


def _errors(scores: list[Score]) -> list[str | None]:
    """The errors that count against the judge's `patience`. A response without a rival is not the judge's fault."""
    return [None if score.error == ALONE else score.error for score in scores]


def shown(group: Group, reasoning: bool = False, **responses: Any) -> str:
    """Write the conversation for a judge, and each response in the tag of its name."""
    turns = [("tools", json_line(group.tools).strip())] if group.tools else []
    turns += [(message["role"], as_text([message])) for message in group.prompt]
    turns += [(name, as_text(response, reasoning)) for name, response in responses.items()]
    return tagged(turns, chat=True)


@dataclass(frozen=True)
class Match:
    """One pair of responses, judged in both orders."""

    shares: tuple[float, float] = (0.5, 0.5)
    """The first response's share of the win, from 0 to 1: when it was shown first, and when it was shown second."""
    error: str | None = None
    truncated: bool = False
    detail: dict[str, Any] | None = None

    def reversed(self) -> "Match":
        return Match((1 - self.shares[1], 1 - self.shares[0]), self.error, self.truncated, self.detail)


async def round_robin(
    group: Group, play: Callable[[int, int], Awaitable[Match]], reasoning: bool = False
) -> list[Score]:
    """Each response's mean share of the win against the others. Equal responses draw without being shown."""
    texts = [as_text(response, reasoning) for response in group.responses]
    if len(texts) == 1:
        return [Score(None, ALONE)]
    first_copies = [texts.index(text) for text in texts]
    pairs = list(combinations(sorted(set(first_copies)), 2))
    matches = dict(zip(pairs, await together(play(i, j) for i, j in pairs), strict=True))
    matches |= {(j, i): match.reversed() for (i, j), match in matches.items()}
    draw, scores = Match(), []
    for index, first_copy in enumerate(first_copies):
        rivals = [rival for rival in range(len(texts)) if rival != index]
        scores.append(_standing({rival: matches.get((first_copy, first_copies[rival]), draw) for rival in rivals}))
    return scores


def _standing(matches: dict[int, Match]) -> Score:
    """One response's score from its matches, which are keyed by the index of its rival."""
    if error := next((match.error for match in matches.values() if match.error), None):
        return Score(None, error)
    detail = {
        "order_disagreement": fmean((m.shares[0] - 0.5) * (m.shares[1] - 0.5) < 0 for m in matches.values()),
        "matches": [{"against": other, "shares": list(m.shares)} | (m.detail or {}) for other, m in matches.items()],
    }
    # Rounded, so that what is a draw in exact arithmetic is no win.
    value = round(fmean(fmean(match.shares) for match in matches.values()), 12)
    return Score(value, None, any(match.truncated for match in matches.values()), detail)
