"""The rows that an `audit` has listed, for training to leave out."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import UserError, under_key
from ...core.files import file_fingerprint, read_json
from ..labels import number_in, value_of
from ..records import Group
from ..sources import DataConfig
from .hygiene import duplicate_key

log = logging.getLogger(__name__)

SUSPECTS_FILE = "suspects.jsonl"
SAYS_LITTLE = f"So the order of {SUSPECTS_FILE} says little about the labels."


def says_little(summary: Mapping[str, Any]) -> bool:
    """Whether an audit has found its own model no better than chance or length."""
    return any(finding.startswith(SAYS_LITTLE) for finding in summary.get("findings", ()))


def suspects_fingerprint(path: str) -> str:
    return file_fingerprint(_file(path))


def suspects_among(groups: Sequence[Group], path: str, share: float) -> list[int]:
    """The places of the rows that are in the first `share` of an audit's list, and whose label its model disputes.

    Rows are matched by their texts and their label, so one whose label has been corrected since is kept.
    """
    with under_key("suspects"):
        listed = DataConfig.model_validate(_file(path)).read()
    keys = list(map(duplicate_key, groups))
    if set(keys).isdisjoint(map(duplicate_key, listed)):
        raise UserError(f"{path} lists none of the rows of `data`", key="suspects")
    summary = Path(_file(path)).expanduser().with_name("summary.json")
    if summary.is_file() and says_little(read_json(summary)):
        log.warning("The audit's model was no better than chance or length, so its suspects may well be right.")
    doubted = {duplicate_key(row) for row in listed[: round(share * len(listed))] if _is_disputed(row)}
    return [index for index, key in enumerate(keys) if key in doubted]


def _is_disputed(row: Group) -> bool:
    """A list of the user's own has no `doubt`, and all its rows count."""
    doubt = number_in(value_of(row, "doubt"))
    return doubt is None or doubt > 0.5


def _file(path: str) -> str:
    """A run's folder stands for its suspects.jsonl."""
    return str(Path(path, SUSPECTS_FILE)) if Path(path).expanduser().is_dir() else path
