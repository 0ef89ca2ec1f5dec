"""The `sample` key: a fixed choice of a source's items, with each subset in proportion."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..core.files import digest
from .labels import value_of
from .records import Group, label_key

SUBSET_COLUMNS = ("subset", "source", "domain", "category")
COUPLE = re.compile(r"^(ref|tied):")  # RewardBench 2 grades the rows ref:N and tied:N together.


class _Item(NamedTuple):
    """What the rows of one item have in common, such as its translations."""

    subset: str
    id: str
    file_number: int
    """Tells apart the files of one language that use the same id."""


def even_sample(groups: Iterable[tuple[int, Group]], size: int) -> set[int]:
    """The numbers of the rows that make up `size` items, given each row's number and group.

    Each subset gets its share to within one item, and gives those whose ids have the least hashes. The choice therefore
    does not depend on the rows' order or texts, and is the same for each language of a parallel benchmark.
    """
    rows_of: dict[_Item, list[int]] = defaultdict(list)
    items_of: dict[tuple[str, ...], list[_Item]] = defaultdict(list)
    files_of: dict[tuple[str, str, str], dict[str | None, int]] = defaultdict(dict)
    for number, group in groups:
        labels = tuple(label_key(str(value)) for name in SUBSET_COLUMNS if (value := value_of(group, name)))
        subset, item_id = next(iter(labels), ""), COUPLE.sub("", str(group.id))
        files = files_of[subset, item_id, group.language]
        item = _Item(subset, item_id, files.setdefault(group.file, len(files)))
        if item not in rows_of:
            items_of[labels].append(item)
        rows_of[item].append(number)

    chosen: list[_Item] = []
    items_so_far = 0
    for labels in sorted(items_of):
        items_so_far += len(items_of[labels])
        share = round(min(size / len(rows_of), 1) * items_so_far) - len(chosen)
        chosen += sorted(items_of[labels], key=lambda item: digest([item.id, item.file_number]))[:share]
    return {number for item in chosen for number in rows_of[item]}
