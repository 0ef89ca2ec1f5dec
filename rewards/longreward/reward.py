"""`reward=longreward`: the mean of helpfulness, logicality, faithfulness and completeness, each from 0 to 10."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ...core.config import Config, Fingerprint
from ...core.errors import InvalidKeyError, UserError
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk, in_item_order
from ...core.store import Lazy
from ...data.records import Group
from ...data.turns import as_text
from ...llm.background import batches_as_completed, together
from ...llm.judges import Judge, JudgeConfig
from ...llm.spending import Forecast
from ..interface import RewardKind, Score
from .checker import Checker, CheckerConfig, ModelChecker, PretendChecker
from .dimensions import Case, Rating, completeness, rate
from .faithfulness import faithfulness
from .prompts import BuiltInPrompts, FolderPrompts
from .retrieval import Retriever, RetrieverConfig

NO_STATEMENT = "the response makes no factual statement, and only faithfulness has weight"


class Weights(Config):
    helpfulness: float = Field(default=1, ge=0)
    """The weight of this dimension in the mean. One of weight 0 is not judged."""
    logicality: float = Field(default=1, ge=0)
    faithfulness: float = Field(default=1, ge=0)
    completeness: float = Field(default=1, ge=0)

    @model_validator(mode="after")
    def _not_all_zero(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("at least one must be above 0")
        return self


DIMENSIONS = tuple(Weights.model_fields)


class LongRewardConfig(RewardKind):
    kind: Literal["longreward"] = "longreward"
    judge: JudgeConfig
    mode: Literal["paper", "fast"] = "paper"
    """`paper` checks each statement by itself. `fast` checks a prompt's statements together, over pooled evidence."""
    checker: CheckerConfig | None = None
    """Checks the statements in place of the judge. checker={} takes the default model."""
    weights: Weights = Weights()
    prompts: Annotated[str | None, Fingerprint(lambda folder: FolderPrompts(folder).fingerprint)] = None
    """A folder of prompt files in the layout of LongReward's authors, in place of our rows."""
    retriever: RetrieverConfig = RetrieverConfig()
    extract_tokens: int = Field(default=4096, ge=8)
    """Tokens in each part of the document from which the judge takes notes for completeness."""

    @model_validator(mode="after")
    def _checker_has_effect(self) -> Self:
        if self.checker and not self.weights.faithfulness:
            raise InvalidKeyError("has no effect, since faithfulness has no weight", key="checker")
        if self.checker and self.mode == "fast":
            raise InvalidKeyError("`fast` pools the judge's checks, and with `checker` it makes none", key="mode")
        return self

    @property
    def is_paid(self) -> bool:
        return True

    @property
    def is_served(self) -> bool:
        return self.judge.is_served and not self.checker

    def check(self, groups: Sequence[Group]) -> None:
        for group in groups:
            _document_and_query(group)
        self.judge.check("reward.judge")
        if self.checker:
            self.checker.support_label("reward.checker")
        if self.weights.faithfulness:
            self.retriever.check("reward.retriever", len(groups))

    def load(self) -> "LongReward":
        retriever = Retriever(self.retriever)
        checker = self.checker and ModelChecker(self.checker, retriever, "reward.checker")
        return LongReward(self, self.judge.load("reward.judge"), retriever, checker)

    def order(self, groups: Sequence[Group]) -> Sequence[int]:
        """Put the rows of a document together, and among them those of a query."""
        first_row: dict[str, int] = {}
        sort_keys = []
        for index, group in enumerate(groups):
            document_start = first_row.setdefault(group.document_key(), index)
            prompt_start = first_row.setdefault(group.prompt_key(), index)
            sort_keys.append((document_start, prompt_start))
        return sorted(range(len(groups)), key=sort_keys.__getitem__)

    def stream(self, reward: "LongReward", groups: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Score]]]:
        return reward.judge.while_answering(reward.stream(groups), _errors, run)

    def forecast(self, groups: Sequence[Group]) -> dict[str, Forecast]:
        retriever = Retriever(self.retriever.for_rehearsal())
        by_prompt = groupby(self.order(groups), lambda index: _document_and_query(groups[index]))
        prompt_indices = [list(indices) for _, indices in by_prompt]
        prompts = Lazy(lambda indices: [groups[index] for index in indices], prompt_indices)
        checker = self.checker and PretendChecker()

        def score(judge: Judge, rows: list[Group]) -> Any:
            return LongReward(self, judge, retriever, checker).score_prompt(rows)

        return {"reward.judge": self.judge.forecast(prompts, score)}


class LongReward:
    def __init__(
        self, config: LongRewardConfig, judge: Judge, retriever: Retriever, checker: Checker | None = None
    ) -> None:
        self.judge = judge
        self._retriever, self._window = retriever, config.judge.window
        self._prompts = FolderPrompts(config.prompts) if config.prompts else BuiltInPrompts()
        self._weights = {name: weight for name, weight in config.weights if weight}
        # A guided judge gives one verdict a question.
        pooled = config.mode == "fast" and (config.judge.is_served or not config.judge.guided)
        self._procedures = {
            "helpfulness": partial(rate, "helpfulness"),
            "logicality": partial(rate, "logicality"),
            "faithfulness": partial(faithfulness, pooled=pooled, checker=checker),
            "completeness": partial(completeness, part_tokens=config.extract_tokens),
        }

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return list(in_item_order(self.stream(groups)))

    def stream(self, groups: Iterable[Group]) -> Generator[Chunk[list[Score]]]:
        """The scores of each run of groups that have the same prompt."""
        prompts = (list(rows) for _, rows in groupby(groups, _document_and_query))
        return batches_as_completed(
            self.score_prompt, prompts, self._window, lambda rows: sum(len(g.responses) for g in rows)
        )

    async def score_prompt(self, groups: Sequence[Group]) -> list[list[Score]]:
        text, query = _document_and_query(groups[0])
        responses = list(dict.fromkeys(as_text(response) for group in groups for response in group.responses))
        case = Case(self.judge, self._prompts, self._retriever.document(text), query, responses)
        by_dimension = await together(self._procedures[name](case) for name in self._weights)
        scores = {
            response: self._combined(dict(zip(self._weights, ratings, strict=True)))
            for response, *ratings in zip(responses, *by_dimension, strict=True)
        }
        return [[scores[as_text(response)] for response in group.responses] for group in groups]

    def _combined(self, ratings: dict[str, Rating]) -> Score:
        """Take the weighted mean of a response's ratings. One with no factual statement has no faithfulness in it."""
        detail: dict[str, Any] = {
            "dimensions": {name: ratings.get(name, Rating()).value for name in DIMENSIONS},
            "analysis": {name: rating.analysis for name, rating in ratings.items() if rating.analysis},
            "statements": [],
        }
        for rating in ratings.values():
            detail |= rating.detail
        if error := next((f"{name}: {rating.error}" for name, rating in ratings.items() if rating.error), None):
            return Score(None, error, detail=detail)
        if not (values := {name: rating.value for name, rating in ratings.items() if rating.value is not None}):
            return Score(None, NO_STATEMENT, detail=detail)
        value = fmean(values.values(), [self._weights[name] for name in values])
        return Score(value, None, any(rating.truncated for rating in ratings.values()), detail)


def _errors(scores: list[Score]) -> list[str | None]:
    """The errors that count against the judge's `patience`. A response without statements is not its fault."""
    return [None if score.error == NO_STATEMENT else score.error for score in scores]


def _document_and_query(group: Group) -> tuple[str, str]:
    if not (parts := group.document_and_query()):
        raise UserError(f"longreward needs rows with `context` and `query`, and row {group.id} has none", key="reward")
    return parts
