"""The items of a benchmark that one of two rewards gets right and the other does not."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import read_jsonl
from ...data.cases import Case, first_of_each
from ...data.text.language_names import in_words
from .differences import matched_places
from .records import MISTAKES_FILE, Item
from .results import Results
from .rules.base import Rule

DISAGREEMENTS_FILE = "disagreements.jsonl"


class Scored(NamedTuple):
    """A `bench` run."""

    name: str
    folder: Path
    items: Sequence[Item]


def disagreements(ours: Scored, theirs: Scored, rule: Rule) -> list[dict[str, Any]]:
    """Lines of disagreements.jsonl, the firmest mistake first. The texts come from the run that got the item wrong."""
    both = Results([*ours.items, *theirs.items], rule)
    texts = {run.name: {row["item"]: row for row in read_jsonl(run.folder / MISTAKES_FILE)} for run in (ours, theirs)}
    lines = []
    for place, other_place in np.transpose(matched_places(both, len(ours.items))).tolist():
        if both.correct[place] == both.correct[other_place]:
            continue
        item, other = both.items[place], both.items[other_place]
        is_right = both.correct[place] > both.correct[other_place]
        mistake = texts[theirs.name].get(other_place - len(ours.items)) if is_right else texts[ours.name].get(place)
        line = {"run": ours.name, "against": theirs.name, "id": item["id"], "language": item["language"]}
        line |= {"category": item["category"], "right": ours.name if is_right else theirs.name}
        line |= {"scores": {ours.name: item["scores"], theirs.name: other["scores"]}}
        lines.append(line | {key: mistake[key] for key in ("margin", "prompt", "chosen", "rejected") if mistake})
    return sorted(lines, key=lambda line: line.get("margin", 0))


def as_cases(lines: Sequence[dict[str, Any]]) -> Iterator[Case]:
    """A few of one comparison's lines, where each run and each language has its turn."""
    with_texts = [line for line in lines if "prompt" in line]
    for place in first_of_each([f"{line['right']} {line['language']}" for line in with_texts]):
        line = with_texts[place]
        yield Case(
            heading=f"Items on which {line['run']} and {line['against']} disagree",
            title=f"{in_words(line['language'])}, {line['category']}, row {line['id']}: {line['right']} is right",
            prompt=line["prompt"],
            texts={"Right": line["chosen"], "Wrong": line["rejected"]},
        )
