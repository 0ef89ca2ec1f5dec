"""A rule as a reward: give the right answer, and be brief. docs/tutorial.md trains on it.

prefloop score data=answers.jsonl reward=function reward.target=examples/rule_reward.py:right_and_brief
"""

import re
from typing import Any


def right_and_brief(prompt: list[dict[str, str]], responses: list[str], meta: dict[str, Any]) -> list[float]:
    """A point for holding the row's `answer`, less a fiftieth for each word."""
    answer = re.compile(rf"(?<!\w){re.escape(str(meta['answer']))}(?!\w)")
    return [bool(answer.search(text)) - len(text.split()) / 50 for text in responses]
