"""A few prompts with each policy's answer, for `compare`'s report."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ...data.turns import as_text
from .long_tasks import Task
from .records import Answer, Example

SHOWN, SHOWN_CHARACTERS = 4, 600


def examples(answers: Sequence[Answer], tasks: Sequence[Task]) -> Iterator[Example]:
    """Prompts on which the policies differ, evenly spaced over the rows. No measure has a part in the choice."""
    differing: list[dict[str, Answer]] = []
    for _, of_row in groupby(answers, lambda answer: answer["row"]):
        firsts: dict[str, Answer] = {}
        for answer in of_row:
            firsts.setdefault(answer["policy"], answer)
        if len({as_text(answer["response"]) for answer in firsts.values()}) > 1:
            differing.append(firsts)
    for firsts in differing[:: max(1, len(differing) // SHOWN)][:SHOWN]:
        answer = next(iter(firsts.values()))
        task = tasks[answer["row"]]
        yield {
            "id": answer["id"],
            "query": task.query[-SHOWN_CHARACTERS:],
            "reference": task.references[0][:SHOWN_CHARACTERS] if task.references else None,
            "answers": list(firsts.values()),
        }
