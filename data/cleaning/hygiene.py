"""Rows that repeat or contradict one another, and rows whose prompts are held out.

Each function maps the place of a row that has the problem to the place of the row that it has it with.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...core.files import digest
from ..labels import comparisons
from ..ratings import is_rated, rating_of
from ..records import Group
from ..turns import as_text
from .similarity import candidates, folded, near, signatures

PROMPT_END = 1000  # Characters. What comes before is often a system prompt or a document that many rows have.

Found = dict[int, int]


def duplicate_key(group: Group) -> str:
    """A hash that rows share if they have the same prompt, responses and preferences."""
    responses, label = [digest(response) for response in group.responses], comparisons(group)
    # The order of a tie means nothing. The reverse of a preference is a contradiction, and no duplicate.
    preferences = sorted((responses[better], responses[worse]) for better, worse, strength in label if strength)
    opinion = [group.liked, rating_of(group)] if is_rated(group) else []
    return digest([group.prompt_key(), sorted(responses), preferences, *opinion])


def leak_key(group: Group) -> str:
    """A hash that prompts share if they differ only in letter case, spacing or the tools on offer."""
    return digest(folded(_prompt_text(group)))


def repeats(keys: Iterable[str]) -> Found:
    first: dict[str, int] = {}
    return {index: earlier for index, key in enumerate(keys) if (earlier := first.setdefault(key, index)) != index}


def near_duplicates(groups: Sequence[Group], exact: Found) -> Found:
    """Rows, beyond the `exact` duplicates, whose prompt and responses are nearly those of an earlier row."""
    table = signatures(_prompt_end(group) + _responses_text(group) for group in groups)
    retyped = repeats(leak_key(group) + digest(folded(_responses_text(group))) for group in groups)
    found = _confirmed(groups, groups, candidates(table, table), exact | retyped, _near_rows)
    return {index: other for index, other in sorted((found | retyped).items()) if index not in exact}


def leaks(groups: Sequence[Group], held_out: Sequence[Group]) -> Found:
    """Rows whose prompt is a held-out one.

    A system prompt counts only where both rows have one: it may be a team's greeting, or the task itself.
    """
    whole: dict[str, int] = {}
    bare: dict[str, int] = {}
    for index, group in enumerate(held_out):
        whole.setdefault(leak_key(group), index)
        bare.setdefault(leak_key(_without_system(group)), index)
    found = {}
    for index, group in enumerate(groups):
        key, plain = leak_key(group), _without_system(group)
        other = whole.get(key, bare.get(key) if plain is group else whole.get(leak_key(plain)))
        if other is not None:
            found[index] = other
    return found


def near_leaks(groups: Sequence[Group], held_out: Sequence[Group], exact: Found) -> Found:
    """Rows, beyond the `exact` leaks, whose prompt is nearly a held-out one."""
    proposed = candidates(signatures(map(_prompt_end, groups)), signatures(map(_prompt_end, held_out)))
    return _confirmed(groups, held_out, proposed, exact, _near_prompts)


def contradictions(groups: Sequence[Group]) -> Found:
    """Rows that no ranking of a prompt's responses can satisfy together: A over B and B over A, or a longer circle."""
    nodes: dict[str, int] = {}
    edges = array("q")  # Three numbers for each preference: the winner's node, the loser's, and the row.
    for index, group in enumerate(groups):
        prompt = group.prompt_key()
        responses = [nodes.setdefault(digest([prompt, response]), len(nodes)) for response in group.responses]
        for better, worse, strength in comparisons(group):
            if strength and responses[better] != responses[worse]:
                edges.extend((responses[better], responses[worse], index))
    if not edges:
        return {}
    table = np.array(edges).reshape(-1, 3)
    graph = coo_array((np.ones(len(table)), (table[:, 0], table[:, 1])), shape=(len(nodes), len(nodes)))
    circle = connected_components(graph, connection="strong")[1]
    circular = table[circle[table[:, 0]] == circle[table[:, 1]]].tolist()
    by_edge = {(winner, loser): row for winner, loser, row in circular}
    by_winner = {winner: row for winner, _, row in circular}
    return {row: by_edge.get((loser, winner), by_winner[loser]) for winner, loser, row in circular}


def _confirmed(
    groups: Sequence[Group],
    others: Sequence[Group],
    proposed: Iterable[list[int]],
    known: Found,
    alike: Callable[[Group, Group], bool],
) -> Found:
    """For each group that is not `known`, the first of its `proposed` others that really is alike."""
    found = {}
    for index, places in enumerate(proposed):
        if places and index not in known:
            group = groups[index]
            if (other := next((place for place in places if alike(group, others[place])), None)) is not None:
                found[index] = other
    return found


def _near_rows(a: Group, b: Group) -> bool:
    return near(_responses_text(a), _responses_text(b)) and _near_prompts(a, b)


def _near_prompts(a: Group, b: Group) -> bool:
    """Whether two prompts are nearly the same. Two questions on one document, or after one conversation, are not."""
    if _without_system(a) is a or _without_system(b) is b:
        a, b = _without_system(a), _without_system(b)
    questions = [(group.document_and_query() or [group.prompt[-1]["content"]])[-1] for group in (a, b)]
    return near(*questions) and near(_prompt_text(a), _prompt_text(b))


def _without_system(group: Group) -> Group:
    """The group without its system prompt, or the very same object if it has none."""
    prompt = [message for message in group.prompt if message["role"] not in ("system", "developer")]
    return group if len(prompt) == len(group.prompt) else replace(group, prompt=prompt)


def _prompt_text(group: Group) -> str:
    return as_text(group.prompt)


def _prompt_end(group: Group) -> str:
    return _prompt_text(_without_system(group))[-PROMPT_END:]


def _responses_text(group: Group) -> str:
    texts = [as_text(response, reasoning=True) for response in group.responses]
    return "".join(f"\n{text}" for text in (texts if group.strength else sorted(texts)))
