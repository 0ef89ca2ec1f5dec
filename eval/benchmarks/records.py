"""A benchmark's items: what is known of a row before it is scored, and what it has earned afterwards."""

from typing import NotRequired, TypedDict

MISTAKES_FILE = "mistakes.jsonl"

Label = str | int | float
Scores = list[float | None]


class Row(TypedDict):
    id: int | str
    language: str
    subset: str
    cluster: int
    """The same for rows that are not independent."""
    task: NotRequired[str]
    """Only for a row of a task that does not count in the overall score."""
    columns: NotRequired[dict[str, Label]]
    """Its short columns, for `group_by`. Some stored runs lack them."""


class LabelledRow(Row):
    category: str


class Grade(TypedDict):
    correct: float | None
    """What the row earns: for a pair, True or False. None is a failure."""
    difficulty: NotRequired[dict[str, float]]
    """RM-Bench's: the share won of its easy, normal and hard pairs."""
    gap: NotRequired[float]
    """In RewardBench 2's Ties: the worst right response's score less the best wrong one's."""
    spread: NotRequired[float]
    """In RewardBench 2's Ties: the range of the right responses' scores."""


class Item(LabelledRow, Grade):
    """A line of items.jsonl."""

    scores: Scores | list[Scores]
    """Of each response, or of each pair where the reward saw them two at a time."""
    error: str | None
    truncated: bool


class Mistake(TypedDict):
    """A line of mistakes.jsonl, or of worst.jsonl."""

    item: NotRequired[int]
    """Its line in items.jsonl, from 0. Some stored runs lack it."""
    id: int | str
    language: str
    category: str
    margin: float
    prompt: str
    chosen: str
    rejected: str
