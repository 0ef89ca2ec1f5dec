"""How many of an answer's statements its document supports, by a judge or by a checker."""

from collections.abc import Iterator, Sequence

from ...data.records import Group
from ...llm.judges import Judge, JudgeConfig
from ...rewards.interface import Score
from ...rewards.kinds.grounded import GroundedReward
from ...rewards.longreward.checker import CheckerConfig, ModelChecker
from ...rewards.longreward.retrieval import Retriever, RetrieverConfig
from ...rewards.longreward.reward import NO_STATEMENT, LongReward, LongRewardConfig, Weights
from .records import Facts, Judgment, Responses, distinct_texts

FACTS_ONLY = Weights(helpfulness=0, logicality=0, completeness=0)


async def judged_facts(config: JudgeConfig, judge: Judge, retriever: Retriever, row: Group, query: str) -> list[Facts]:
    """Check each response's statements against the document, as LongReward's faithfulness does."""
    row = row if row.document_and_query() else row.with_document(row.prompt[-1]["content"], query)
    reward = LongReward(LongRewardConfig(judge=config, weights=FACTS_ONLY), judge, retriever)
    (scores,) = await reward.score_prompt([row])
    return [_facts(score, full_marks=10) for score in scores]


def checked_facts(
    checker: CheckerConfig, search: RetrieverConfig, prompts: Sequence[Group], responses: Responses, rows: Sequence[int]
) -> Iterator[list[dict[str, Judgment]]]:
    """Load the checker, and yield the `Facts` of the answers to each of these rows, by their text."""
    retriever = Retriever(search, "retriever")
    reward = GroundedReward(ModelChecker(checker, retriever, "checker"), retriever)
    for row in rows:
        texts = distinct_texts(responses, row)
        (scores,) = reward.score([prompts[row].with_responses(texts)])
        yield [{text: {**_facts(score, full_marks=1)} for text, score in zip(texts, scores, strict=True)}]


def supported_statements(facts: Facts) -> float | None:
    """The sum of the statements' supports. Unlike their share, it falls when a policy says less to be safe."""
    statements = facts.get("statements")
    return None if statements is None else statements * (facts.get("supported") or 0) / 100


def _facts(score: Score, full_marks: int) -> Facts:
    if score.error not in (None, NO_STATEMENT):
        return {"supported": None, "statements": None, "facts_error": score.error}
    statements = len(score.detail["statements"])
    has_share = statements and score.value is not None
    return {"supported": 100 / full_marks * (score.value or 0) if has_share else None, "statements": statements}
