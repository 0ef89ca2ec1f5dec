"""`reward=longreward`: the mean of helpfulness, logicality, faithfulness and completeness, each from 0 to 10."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from ...data.errors import UserError
from ...data.records import Group, as_text
from ...models.endpoint import Endpoint
from ..interface import RewardKind, Score
from ..judges import JudgeConfig
from .questions import Answer, Ask, answer_all
from .retrieval import Document, Retriever, RetrieverConfig

NO_NOTES = "The document says nothing that bears on the query."


class LongRewardConfig(RewardKind):
    chunk: ClassVar[int] = 4

    kind: Literal["longreward"] = "longreward"
    judge: JudgeConfig
    retriever: RetrieverConfig = RetrieverConfig()
    extract_tokens: int = Field(default=4096, ge=8)
    """Tokens in each part of the document from which the judge takes notes for completeness."""

    def check(self, groups: Sequence[Group]) -> None:
        for group in groups:
            _document_and_query(group)
        if self.judge.url:
            Endpoint(self.judge, self.judge.model, "reward.judge").check()

    def load(self) -> "LongReward":
        return LongReward(self)


@dataclass
class _Case:
    """One response on its way through the two rounds of questions."""

    document: Document
    query: str
    response: str
    extracts: list[Ask]
    checks: list[tuple[str, list[str], Ask]] = field(default_factory=list)  # Statement, evidence, question.
    completeness: Ask | None = None

    def ask(self, name: str) -> Ask:
        return Ask.of(name, query=self.query, response=self.response)

    def first_round(self) -> list[Ask]:
        return [self.ask("helpfulness"), self.ask("logicality"), self.ask("statements"), *self.extracts]

    def second_round(self) -> list[Ask]:
        return [ask for *_, ask in self.checks] + ([self.completeness] if self.completeness else [])

    def plan_second_round(self, answers: dict[Ask, Answer]) -> None:
        if any(answers[ask].error for ask in self.first_round()):
            return
        statements = answers[self.ask("statements")].value
        for statement, evidence in zip(statements, self.document.evidence(statements), strict=True):
            ask = Ask.of("support", evidence="\n[…]\n".join(evidence), statement=statement)
            self.checks.append((statement, evidence, ask))
        notes = "\n\n".join(filter(None, (answers[ask].value for ask in self.extracts))) or NO_NOTES
        self.completeness = Ask.of("completeness", query=self.query, notes=notes, response=self.response)

    def score(self, answers: dict[Ask, Answer]) -> Score:
        """A response with no factual statement has no faithfulness, and its reward is the mean of the other three."""
        rated = {name: answers[self.ask(name)] for name in ("helpfulness", "logicality")}
        rated["completeness"] = answers[self.completeness] if self.completeness else Answer()
        support = [answers[ask].value for *_, ask in self.checks]
        dimensions = {name: answer.value for name, answer in rated.items()}
        dimensions["faithfulness"] = 10 * fmean(support) if support and None not in support else None
        detail = {
            "dimensions": dimensions,
            "analysis": {name: answer.reply.text for name, answer in rated.items()},
            "statements": [
                {"statement": statement, "support": answers[ask].value, "evidence": evidence}
                for statement, evidence, ask in self.checks
            ],
        }
        own = [answers[ask] for ask in self.first_round() + self.second_round()]
        if error := next((answer.error for answer in own if answer.error), None):
            return Score(None, error, detail=detail)
        # Only a guided judge's cut-off reply is accepted, and then statements or notes may be missing.
        truncated = not all(answers[ask].reply.finished for ask in [self.ask("statements"), *self.extracts])
        return Score(fmean(value for value in dimensions.values() if value is not None), None, truncated, detail)


class LongReward:
    def __init__(self, config: LongRewardConfig) -> None:
        self._judge = config.judge.load()
        self._retriever = Retriever(config.retriever)
        self._extract_tokens = config.extract_tokens
        # The last call's documents and notes, for rows of one prompt that straddle two calls.
        self._documents: dict[str, Document] = {}
        self._notes: dict[Ask, Answer] = {}

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        prompts = [_document_and_query(group) for group in groups]
        texts = dict.fromkeys(text for text, _ in prompts)
        self._documents = {text: self._documents.get(text) or Document(text, self._retriever) for text in texts}
        grouped = []
        for group, (text, query) in zip(groups, prompts, strict=True):
            document = self._documents[text]
            extracts = [Ask.of("extract", passage=part, query=query) for part in document.chunks(self._extract_tokens)]
            grouped.append([_Case(document, query, as_text(response), extracts) for response in group.responses])
        cases = [case for own in grouped for case in own]

        first = [ask for case in cases for ask in case.first_round() if ask not in self._notes]
        answers = self._notes | answer_all(self._judge, first)
        self._notes = {ask: answers[ask] for case in cases for ask in case.extracts if not answers[ask].error}
        for case in cases:
            case.plan_second_round(answers)
        answers |= answer_all(self._judge, [ask for case in cases for ask in case.second_round()])
        return [[case.score(answers) for case in own] for own in grouped]


def _document_and_query(group: Group) -> tuple[str, str]:
    if not (parts := group.document_and_query()):
        raise UserError(f"reward: longreward needs rows with `context` and `query`, and row {group.id} has none")
    return parts
