"""A user's function as the rule: the `grader` key."""

from ....core.errors import UserCodeError, UserError
from ....core.user_code import describe, load_function
from ....data.records import Group
from ....rewards.interface import RewardKind
from ..records import Grade
from .base import Order, RowScores, Rule, all_responses, chosen_count


class GraderRule(Rule):
    has_lists = True

    def __init__(self, target: str) -> None:
        self._function = load_function("grader", target)

    def orders(self, row: Group, reward: RewardKind) -> list[Order]:
        chosen_count(row)  # Refuses a row without right and wrong responses.
        return [all_responses(row)]

    def grade(self, row: Group, scores: RowScores) -> Grade:
        values, chosen = [score.value for score in scores[all_responses(row)]], chosen_count(row)
        try:
            earned = float(self._function(values[:chosen], values[chosen:], dict(row.meta)))
        except Exception as error:
            raise UserCodeError(f"failed on row {row.id}: {describe(error)}", key="grader") from error
        if not 0 <= earned <= 1:
            raise UserError(f"must return a number from 0 to 1, and returned {earned} for row {row.id}", key="grader")
        return {"correct": earned}
