"""Faithfulness: 10 times the mean support that a response's factual statements have in the document."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from ...data.text.segmentation import sentences
from ...llm.background import together
from ...llm.judges import VERDICT, Question, Reply, filler
from ...llm.verdicts import TEMPERATURES, Answer, answer_all, last_verdict
from .checker import Check, Checker
from .dimensions import Case, Rating
from .prompts import labelled, passages

SUPPORT = {"Fully supported": 1.0, "Partially supported": 0.5, "No support": 0.0}
STATEMENT = re.compile(r"<statement>((?:(?!<statement>).)*?)</statement>", re.DOTALL)
NO_STATEMENT = re.compile(r"<none\s*/?>")
LABEL = re.compile(r"^[^\w\n]*S(\d{1,4})[* ]*[:：]", re.MULTILINE)

POOL_STATEMENTS, POOL_CHUNKS = 64, 48  # With its reply, a full pool is about 12,000 tokens.
STATEMENTS_PER_REPLY = 16  # That `max_new_tokens` is meant to hold the lines of.
POOL_TRIES = 2
TYPICAL_LINE_TOKENS = 25


async def faithfulness(case: Case, pooled: bool, checker: Checker | None) -> list[Rating]:
    """Have the judge list each response's statements, and it or the checker hold each to the nearest chunks."""
    questions = [
        Question(
            case.prompts.messages("statements", query=case.query, response=response),
            reply_start="<",  # Both <statement> and <none/> begin so.
            room=2,  # The list is longer than the response.
            typical_reply=partial(_one_a_sentence, response),
        )
        for response in case.responses
    ]
    lists = await answer_all(case.judge, questions, _statements)
    statements = list(dict.fromkeys(statement for listed in lists for statement in listed.value or ()))
    checked = await (checker.check(case.document, statements) if checker else _by_judge(case, statements, pooled))
    checks = dict(zip(statements, checked, strict=True))

    def rating(listed: Answer) -> Rating:
        if listed.error:
            return Rating(error=f"statements: {listed.error}", analysis=listed.reply.text)
        its_checks = [checks[statement] for statement in listed.value]
        error = next((check.error for check in its_checks if check.error), None)
        value = 10 * fmean(check.support or 0 for check in its_checks) if its_checks and not error else None
        detail = {"statements": [check.as_detail() for check in its_checks]}
        truncated = not listed.reply.finished or any(check.truncated for check in its_checks)
        return Rating(
            value, error, detail=detail | ({} if its_checks else {"no_statements": True}), truncated=truncated
        )

    return list(map(rating, lists))


async def _by_judge(case: Case, statements: Sequence[str], pooled: bool) -> list[Check]:
    chunks = await case.document.evidence()
    places = dict(zip(statements, await case.document.nearest(statements), strict=True))
    verdicts = await _check_pooled(case, places, chunks) if pooled else {}
    alone = [statement for statement in statements if statement not in verdicts]
    questions = [_question(case, "support", statement, places[statement], chunks) for statement in alone]
    verdicts |= zip(alone, await answer_all(case.judge, questions, last_verdict), strict=True)

    def check(statement: str) -> Check:
        verdict, evidence = verdicts[statement], [chunks[place] for place in places[statement]]
        return Check(statement, verdict.value, evidence, verdict.error, verdict.reply.text)

    return list(map(check, statements))


def pools(places: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """Split the statements into groups that share evidence. While a group has room, it takes the cheapest statement.

    A chunk costs 1 if the group does not show it yet, less this statement's share in being done with it.
    """
    statements, evidence = list(places), np.array(list(places.values()), dtype=int)  # [statements, top_k]
    needed, left, groups = np.bincount(evidence.ravel()), np.ones(len(statements), dtype=bool), []
    while left.any():
        group, hidden = [], np.ones(len(needed), dtype=bool)
        while left.any() and len(group) < POOL_STATEMENTS:
            costs = (hidden - 1 / needed.clip(1))[evidence].sum(axis=1)
            index = int(np.where(left, costs, np.inf).argmin())
            if group and (~hidden).sum() + hidden[evidence[index]].sum() > POOL_CHUNKS:
                break
            group.append(statements[index])
            left[index], hidden[evidence[index]] = False, False
            needed[evidence[index]] -= 1
        groups.append(group)
    return groups


async def _check_pooled(case: Case, places: Mapping[str, Sequence[int]], chunks: Sequence[str]) -> dict[str, Answer]:
    """Check the statements in pools, and return the verdicts that could be read. The caller asks about the rest."""

    async def check(group: list[str]) -> dict[str, Answer]:
        shown = sorted({place for statement in group for place in places[statement]})
        typical = labelled([f"{filler(TYPICAL_LINE_TOKENS)}[[No support]]"] * len(group))
        question = _question(case, "supports", labelled(group), shown, chunks)
        question = replace(
            question, verdicts=None, room=-(-len(group) // STATEMENTS_PER_REPLY), typical_reply=lambda: typical
        )
        (lines,) = await answer_all(case.judge, [question], partial(_lines, len(group)), TEMPERATURES[:POOL_TRIES])
        return {group[index]: verdict for index, verdict in (lines.value or {}).items()}

    checked = await together(check(group) for group in pools(places) if len(group) > 1)
    return {statement: verdict for pool_verdicts in checked for statement, verdict in pool_verdicts.items()}


def _question(case: Case, name: str, statement: str, places: Sequence[int], chunks: Sequence[str]) -> Question:
    evidence = passages([chunks[place] for place in places])
    return Question(case.prompts.messages(name, query=case.query, evidence=evidence, statement=statement), SUPPORT)


def _statements(question: Question, reply: Reply) -> list[str]:
    found = STATEMENT.findall(reply.text)
    if len(found) < reply.text.count("<statement>") and not reply.guided:
        raise ValueError("the reply leaves a statement's tag open")
    # On one line, a statement cannot pose as another one of its pool.
    statements = [" ".join(text.split()) for text in found if text.strip()]
    if not statements and not NO_STATEMENT.search(reply.text):
        raise ValueError("the reply holds no statement in tags")
    return statements


def _lines(count: int, question: Question, reply: Reply) -> dict[int, Answer]:
    """Read a pool's verdicts by the statement's index, for each label that stands once and has a single verdict."""
    _, *pieces = LABEL.split(reply.text)
    numbers, verdicts = list(map(int, pieces[::2])), {}
    if not set(numbers) <= set(range(1, count + 1)):
        raise ValueError("the reply has labels that no statement has")
    for number, text in zip(numbers, pieces[1::2], strict=True):
        if numbers.count(number) == 1 and len({verdict.lower() for verdict in VERDICT.findall(text)}) == 1:
            line = replace(reply, text=text.strip(" *\n"))
            with suppress(ValueError):
                verdicts[number - 1] = Answer(last_verdict(Question([], SUPPORT), line), line)
    if not verdicts:
        raise ValueError("the reply holds no labelled verdict")
    return verdicts


def _one_a_sentence(response: str) -> str:
    """A dry run's stand-in for the judge's list, with one statement for each sentence."""
    return "\n".join(f"<statement>{sentence.strip()}</statement>" for sentence in sentences(response)) or "<none/>"
