"""`reward=grounded`: the share of a response's sentences that its document supports, without any LLM."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Literal

from ...core.run_folder import RunFolder
from ...data.records import Group
from ...data.text.segmentation import claims
from ...data.turns import as_text
from ...llm.background import in_order
from ...models.loading.locations import ModelName
from ..interface import RewardKind, Score
from ..longreward.checker import DEFAULT_CHECKER, Check, Checker, CheckerConfig, ModelChecker
from ..longreward.retrieval import Retriever, RetrieverConfig


class GroundedRewardConfig(RewardKind):
    kind: Literal["grounded"] = "grounded"
    path: ModelName = DEFAULT_CHECKER
    """An entailment or fact-checking classifier, which reads a passage and then a statement."""
    label: str | int | None = None
    """Its label for support; by default the one with a name such as `entailment` or `supported`."""
    retriever: RetrieverConfig = RetrieverConfig()

    @property
    def checker(self) -> CheckerConfig:
        return CheckerConfig(model=self.path, label=self.label, cache=self.retriever.cache)

    def check(self, groups: Sequence[Group]) -> None:
        self.checker.support_label("reward")
        self.retriever.check("reward.retriever", len(groups))

    def load(self) -> "GroundedReward":
        retriever = Retriever(self.retriever)
        return GroundedReward(ModelChecker(self.checker, retriever, "reward"), retriever)

    def stream(self, reward: "GroundedReward", groups: Sequence[Group], run: RunFolder) -> Iterator[list[list[Score]]]:
        return ([scores] for scores in reward.stream(groups))


class GroundedReward:
    def __init__(self, checker: Checker, retriever: Retriever) -> None:
        self._checker, self._retriever = checker, retriever

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return list(self.stream(groups))

    def stream(self, groups: Iterable[Group]) -> Generator[list[Score]]:
        return in_order(self._score, groups, window=2)

    async def _score(self, group: Group) -> list[Score]:
        """A sentence that is repeated counts once. A row without a `context` has its whole prompt as the document."""
        parts = group.document_and_query()
        document = self._retriever.document(parts[0] if parts else as_text(group.prompt))
        by_response = [list(dict.fromkeys(claims(as_text(response)))) for response in group.responses]
        statements = list(dict.fromkeys(statement for listed in by_response for statement in listed))
        checks = dict(zip(statements, await self._checker.check(document, statements), strict=True))
        return [_share([checks[statement] for statement in listed]) for listed in by_response]


def _share(checks: list[Check]) -> Score:
    """A response that states nothing gets 0. Left without a score, silence would cost a policy nothing."""
    if error := next((check.error for check in checks if check.error), None):
        return Score(None, error)
    supports = [check.support or 0 for check in checks]
    detail = {"statements": [check.as_detail() for check in checks]} | ({} if checks else {"no_statements": True})
    return Score(fmean(supports or [0]), None, any(check.truncated for check in checks), detail)
