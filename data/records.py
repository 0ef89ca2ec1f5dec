"""The unit of work: one prompt with its responses."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..core.errors import UserError
from ..core.files import digest
from ..core.store import subset
from .turns import Message, Response

UNKNOWN_LANGUAGE = "und"


@dataclass(frozen=True)
class Group:
    id: int | str
    prompt: list[Message]
    responses: Sequence[Response] = ()
    strength: float | None = None
    """How strongly the first of two responses is preferred: 0 is a tie, and None means that there is no label."""
    language: str = UNKNOWN_LANGUAGE
    tools: list[dict[str, Any]] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    liked: bool | None = None
    """Whether the row's single response got a thumbs up or a thumbs down. None means that it got neither."""
    margin: float | None = None
    """By how much the chosen response of a pair should outscore the rejected one."""
    sampled_ids: Sequence[Sequence[int]] = ()
    """The token ids that a policy sampled for some of the responses."""
    file: str | None = field(default=None, compare=False, repr=False)
    """The file or hub split that it was read from, within which its id names one item."""
    source: int = field(default=0, compare=False, repr=False)
    """The place of its source among those of `data`."""
    chosen_came_first: bool | None = field(default=None, compare=False, repr=False)
    """For a vote on a response A and a response B: whether it went to A, which the rater saw first."""
    targets: Sequence[float] = ()
    """In training on thumbs and ratings: each response's, from 0 to 1."""

    def with_responses(self, responses: Sequence[Response], strength: float | None = None) -> "Group":
        """This prompt with other responses, and with nothing that described the old ones."""
        forgotten: dict[str, Any] = {"liked": None, "margin": None, "chosen_came_first": None}
        return replace(self, responses=responses, strength=strength, sampled_ids=(), targets=(), **forgotten)

    def document_and_query(self) -> tuple[str, str] | None:
        """The two parts of a long-document prompt, whose last message is the document, a blank line and the query."""
        query, content = self.meta.get("query"), self.prompt[-1]["content"]
        if isinstance(query, str) and content.endswith(ending := f"\n\n{query}"):
            return content.removesuffix(ending), query
        return None

    def with_document(self, document: str, query: str) -> "Group":
        """This group with another long-document prompt in place of its last message."""
        message = {"role": "user", "content": f"{document}\n\n{query}"}
        return replace(self, prompt=[*self.prompt[:-1], message], meta=self.meta | {"query": query})

    def without_document(self) -> "Group":
        if not (parts := self.document_and_query()):
            raise UserError(
                f"row {self.id} has no `context` and `query`, so its document cannot be left out", key="data"
            )
        return replace(self, prompt=[*self.prompt[:-1], {"role": "user", "content": parts[1]}])

    def prompt_key(self) -> str:
        return digest([self.prompt, self.tools])

    def document_key(self) -> str:
        """A hash of the document, which all queries on it share, or else of the prompt."""
        parts = self.document_and_query()
        return digest(parts[0]) if parts else self.prompt_key()

    def to_row(self) -> dict[str, Any]:
        """A line of records.jsonl or pairs.jsonl, which the readers turn back into this group."""
        row: dict[str, Any] = {"id": self.id, "prompt": self.prompt}
        if self.strength is None:
            row["responses"] = list(self.responses)
        else:
            row |= {"chosen": self.responses[0], "rejected": self.responses[1], "strength": self.strength}
        if self.liked is not None and len(self.responses) == 1:
            row["label"] = self.liked
        if self.margin is not None and self.strength is not None:
            row["margin"] = self.margin
        if self.sampled_ids:
            row["sampled_ids"] = [list(ids) for ids in self.sampled_ids]
        row["language"] = self.language
        if self.tools:
            row["tools"] = self.tools
        return row | {"meta": self.meta}


@dataclass(frozen=True)
class Sample:
    """What a policy wrote for a prompt, or the reason why it wrote nothing."""

    text: Response
    finished: bool | None = None
    """False if it was cut off, and None where a file does not say."""
    truncated: bool = False
    """Whether its prompt was shortened."""
    error: str | None = None
    ids: list[int] | None = None
    """The token ids that were sampled, where they are known."""


def label_key(label: str) -> str:
    """The label without differences in Unicode form, letter case, outer spaces or a final full stop."""
    return unicodedata.normalize("NFKC", label).casefold().strip(" .")


def column_key(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    return "_".join(name.lower().replace("-", " ").split())


def one_spelling(labels: Sequence[str], key: Callable[[str], str] = label_key) -> list[str]:
    """Give labels that differ only in how they were typed, such as `Chat` and `chat`, their commonest form."""
    commonest: dict[str, str] = {}
    forms = {label: commonest.setdefault(key(label), label) for label, _ in Counter(labels).most_common()}
    return [forms[label] for label in labels]


def distinct_prompts(groups: Sequence[Group]) -> Sequence[Group]:
    """The first group of each prompt."""
    first: dict[str, int] = {}
    for index, group in enumerate(groups):
        first.setdefault(group.prompt_key(), index)
    return subset(groups, first.values())


def without_ties(groups: Sequence[Group]) -> Sequence[Group]:
    """The pairs that have a preferred response."""
    return subset(groups, (index for index, group in enumerate(groups) if group.strength))


def clusters(groups: Sequence[Group], prompt_key: Callable[[Group], str] = Group.prompt_key) -> list[int]:
    """A number for each group, shared by those that are not independent: the same prompt, or the same item.

    Rows with one id are one item within a file. Files also number their rows alike, so those of two files are one item
    only as translations: in one domain and in several languages.
    """
    first: dict[tuple[str | None, ...], int] = {}
    links = []  # From each group to the first with its prompt, and to the first of its item.
    first_language: dict[int, str] = {}
    namesakes, translated = [], set()
    for index, group in enumerate(groups):
        for key in (("prompt", prompt_key(group)), ("id in file", str(group.id), group.file)):
            links.append((index, first.setdefault(key, index)))
        domain = label_key(str(group.meta.get("domain") or ""))
        namesake = first.setdefault(("id in domain", str(group.id), domain), index)
        namesakes.append(namesake)
        if first_language.setdefault(namesake, group.language) != group.language:
            translated.add(namesake)
    links += [(index, namesake) for index, namesake in enumerate(namesakes) if namesake in translated]
    if not links:
        return []
    graph = coo_array(([1] * len(links), tuple(zip(*links, strict=True))), shape=(len(groups), len(groups)))
    return connected_components(graph, directed=False)[1].tolist()
