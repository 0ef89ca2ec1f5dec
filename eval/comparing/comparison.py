"""From `compare`'s answers to each policy's means, and its paired differences from the baseline."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from math import inf
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import AfterValidator

from ...data.text.style_features import FEATURES
from ...data.turns import Response
from ...stats.intervals import Estimate, growth, mean, rate
from ...stats.regression import controlled_win_rate, normalised_difference
from ...stats.significance import holm, p_value, sign_beyond_chance
from ...stats.wording import counted, figure
from ..summaries import AgainstBaseline, ComparedPolicy, Estimates, LanguageChange
from .long_tasks import Task, row_weights
from .records import BASELINE, Answer

BY_REFERENCES = ("f1", "rouge_l", "has_answer")
PERCENTAGES = ("rating", *BY_REFERENCES, "supported")
# By default, the first that there is decides who wins.
MEASURES = ("reward", *PERCENTAGES, "statements", "supported_statements", "length")
# The measures that findings and reports show, in words.
MEASURE_NAMES = {
    "reward": "reward",
    "rating": "rating",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "has_answer": "% with the right answer",
    "supported": "% of facts supported",
    "supported_statements": "supported statements an answer",
    "length": "words",
}
STANDINGS = {1: "is ahead of", 0: "cannot be told from", -1: "is behind"}
ByRow = dict[int, float]
"""A figure for each prompt that has one, by the prompt's number."""


def _none_is_the_baseline(policies: dict[str, Any]) -> dict[str, Any]:
    if BASELINE in policies:
        raise ValueError(f"none may be named {BASELINE}, which is given by `model`")
    return policies


BESIDE_BASELINE = AfterValidator(_none_is_the_baseline)


class Comparison:
    """The figures of each policy's answers. `tasks` and `clusters` have an entry for each prompt."""

    def __init__(
        self,
        answers: list[Answer],
        names: list[str],
        tasks: Sequence[Task],
        clusters: Sequence[int],
        decided_by: str | None,
    ) -> None:
        self._tasks, self._clusters = tasks, clusters
        if decided_by == "supported":  # Left without a share, silence would cost a policy nothing.
            answers = [{**answer, "supported": 0} if answer.get("statements") == 0 else answer for answer in answers]
        self._languages = {answer["row"]: answer["language"] for answer in answers}
        taken = [measure for measure in MEASURES if _was_taken(measure, answers)]
        self._measures = sorted(taken, key=lambda measure: measure != decided_by)
        self._answers: dict[str, list[Answer]] = {}
        self._values: dict[str, dict[str, ByRow]] = {}
        """By policy, and then by measure."""
        for name in names:
            self._answers[name] = [answer for answer in answers if answer["policy"] == name]
            self._values[name] = {measure: _by_row(self._answers[name], measure) for measure in self._measures}

    def figures(self, name: str) -> ComparedPolicy:
        answers = self._answers[name]
        policy: ComparedPolicy = {
            "responses": len(answers),
            "unanswered": len(self._tasks) - len({answer["row"] for answer in answers}),
            "failures": sum(map(_has_failed, answers)),
            "cut_off": sum(answer["finished"] is False for answer in answers),
            "truncated": sum(answer["prompt_truncated"] for answer in answers),
            "mean": {measure: self._level(measure, values) for measure, values in self._values[name].items()},
            "groups": self._levels_by(name, [task.group for task in self._tasks]),
            "tasks": self._levels_by(name, [task.name for task in self._tasks]),
        }
        if any(answer.get("error") for answer in answers):  # The rule of LongReward's authors.
            halves: list[Answer] = [{**answer, "rating": 50.0} if answer.get("error") else answer for answer in answers]
            policy["mean"]["rating_with_failures_as_half"] = self._level("rating", _by_row(halves, "rating"))
        return policy if name == BASELINE else {**policy, **self._against_baseline(name)}

    def verdict(self, name: str, policy: ComparedPolicy) -> str:
        assert "change" in policy
        if _texts(self._answers[name]) == _texts(self._answers[BASELINE]):
            return f"{name} gave the baseline's very answers."
        measure, change = next(iter(policy["change"].items()))
        stands = standing(policy)
        among = f" on {counted(change['n'], 'prompts')}" if stands == STANDINGS[0] else ""
        return f"{name} {stands} the baseline{among}: {MEASURE_NAMES[measure]} changes by {figure(change)}."

    def _against_baseline(self, name: str) -> AgainstBaseline:
        ours, theirs = self._values[name], self._values[BASELINE]
        changes = {measure: _minus(ours[measure], theirs[measure]) for measure in self._measures}
        deciding = self._measures[0]
        margins = _by_row(self._answers[name], "reward_margin") if deciding == "reward" else changes[deciding]
        wins = {row: (1 + (margin > 0) - (margin < 0)) / 2 for row, margin in margins.items()}
        s = normalised_difference(_styles(self._answers[name], wins), _styles(self._answers[BASELINE], wins))
        weighted_wins = list(wins.values()), *self._clusters_and_weights(wins)
        answered = changes["length"].keys()
        after, before = [ours["length"][row] for row in answered], [theirs["length"][row] for row in answered]
        return {
            "change": {measure: self._estimate(change) for measure, change in changes.items()},
            "win_rate": self._estimate(wins, rate),
            "win_rate_length_controlled": controlled_win_rate(s[:, :1], *weighted_wins),
            "win_rate_style_controlled": controlled_win_rate(s, *weighted_wins),
            "languages": self._by_language(margins),
            "length_growth": growth(after, before, *self._clusters_and_weights(answered)),
        }

    def _by_language(self, margins: ByRow) -> dict[str, LanguageChange]:
        """Each language's mean margin, with Holm's correction across them."""
        prompts, changes, p_values = Counter(self._languages.values()), {}, {}
        for code in prompts:
            rows = {row: margin for row, margin in margins.items() if self._languages[row] == code}
            changes[code] = self._estimate(rows)
            p = p_value(changes[code], len({self._clusters[row] for row in rows}))
            p_values[code] = 1.0 if p is None else p
        return {
            code: {"change": changes[code], "p_holm": adjusted, "prompts": prompts[code]}
            for code, adjusted in holm(p_values).items()
        }

    def _levels_by(self, name: str, labels: list[str]) -> dict[str, Estimates]:
        """A policy's means among the prompts of each label. `labels` has an entry for each prompt."""
        levels: dict[str, Estimates] = {label: {} for label in labels}
        for label in levels:
            for measure, values in self._values[name].items():
                labelled = {row: value for row, value in values.items() if labels[row] == label}
                levels[label][measure] = self._level(measure, labelled)
        return levels

    def _level(self, measure: str, values: ByRow) -> Estimate:
        """A measure's mean, with its interval kept to the measure's range."""
        level = self._estimate(values)
        if measure != "reward" and level["low"] is not None and level["high"] is not None:
            level["low"] = max(level["low"], 0)
            level["high"] = min(level["high"], 100 if measure in PERCENTAGES else inf)
        return level

    def _estimate(self, values: ByRow, estimator: Callable[..., Estimate] = mean) -> Estimate:
        return estimator(list(values.values()), *self._clusters_and_weights(values))

    def _clusters_and_weights(self, rows: Collection[int]) -> tuple[list[int], list[float]]:
        return [self._clusters[row] for row in rows], row_weights([self._tasks[row] for row in rows])


def standing(policy: ComparedPolicy) -> str:
    return STANDINGS[lead(policy)]


def lead(policy: ComparedPolicy) -> int:
    """1 if a policy is ahead of the baseline, and -1 if it is behind. Its mean and its wins must both say so."""
    assert "change" in policy and "win_rate" in policy
    sign = sign_beyond_chance(next(iter(policy["change"].values())))
    return sign if sign == sign_beyond_chance(policy["win_rate"], 0.5) else 0


def _was_taken(measure: str, answers: list[Answer]) -> bool:
    if measure in BY_REFERENCES:
        return any(answer[measure] is not None for answer in answers)
    return any(measure in answer for answer in answers)


def _has_failed(answer: Answer) -> bool:
    return bool(answer.get("error") or answer.get("facts_error") or answer.get("reward_error"))


def _texts(answers: list[Answer]) -> list[tuple[int, Response]]:
    return [(answer["row"], answer["response"]) for answer in answers]


def _by_row(answers: list[Answer], measure: str) -> ByRow:
    """The mean over each row's samples. A row with no figure is left out."""
    samples = defaultdict(list)
    for answer in answers:
        if (value := answer.get(measure)) is not None:
            samples[answer["row"]].append(value)
    return {row: fmean(values) for row, values in samples.items()}


def _styles(answers: list[Answer], rows: Collection[int]) -> np.ndarray:
    """[rows, FEATURES]: each feature's mean count in a row's answers."""
    features = [_by_row(answers, feature) for feature in FEATURES]
    return np.reshape([[means[row] for means in features] for row in rows], (-1, len(FEATURES)))


def _minus(ours: ByRow, theirs: ByRow) -> ByRow:
    return {row: value - theirs[row] for row, value in ours.items() if row in theirs}
