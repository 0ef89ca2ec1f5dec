"""Which responses and turns of a row `sft` learns."""

from dataclasses import replace

from ..records import Group
from ..turns import as_messages, is_learnt


def learnt_responses(row: Group, all_turns: bool) -> list[int]:
    """The places of the responses to imitate. One whose turns all have the weight 0 counts as disliked."""
    if row.liked is False or row.strength == 0:
        return []
    places = []
    for place, response in enumerate(row.responses[:1] if row.strength else row.responses):
        earlier = row.prompt if all_turns and not places else []
        if any(map(is_learnt, [*earlier, *as_messages(response)])):
            places.append(place)
    return places


def through_last_answer(row: Group) -> Group:
    """A conversation that ends with a user's message or a tool's result, as one that ends with the answer before it."""
    roles = [message["role"] for message in row.prompt]
    answers = [index for index, role in enumerate(roles) if role == "assistant" and "user" in roles[:index]]
    if row.responses or not answers:
        return row
    return replace(row, prompt=row.prompt[: answers[-1]], responses=[[row.prompt[answers[-1]]]])


def without_learning_earlier_turns(row: Group) -> Group:
    return replace(row, prompt=[message | {"weight": 0} if is_learnt(message) else message for message in row.prompt])
