"""Reference log-probabilities that outlive a run, so that a sweep or a restart computes each pair once."""

import logging
import uuid
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

import xxhash

from ...core.caching.cache import cache_folder
from ...core.files import digest, read_json, write_json
from ...models.passes import Branch, TokenGroup

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class ReferenceCache:
    """A folder for each `model`, of files that map the hash of a row's tokens to its responses' log-probabilities.

    Files are only ever added, whole and under new names, so ranks and jobs share a folder without locks.
    """

    def __init__(self, model: dict[str, Any]) -> None:
        """`model` is all that the values depend on, apart from the tokens."""
        self.folder = cache_folder() / f"reference-v{FORMAT_VERSION}" / digest(model)
        self.hits = 0
        self._known: dict[str, list[float]] = {}
        self._writable = True
        for file in sorted(self.folder.glob("*.json")):
            try:
                self._known |= read_json(file)
            except (OSError, ValueError) as error:
                log.warning("%s could not be read, so its pairs are computed again: %s", file, error)

    def values(
        self, groups: Sequence[TokenGroup], compute: Callable[[Sequence[TokenGroup]], list[list[float]]]
    ) -> list[list[float]]:
        """Each group's log-probabilities. `compute` gets the groups that are not known yet, if there are any."""
        keys = [_key(group) for group in groups]
        if missing := {key: group for key, group in zip(keys, groups, strict=True) if key not in self._known}:
            new = dict(zip(missing, compute(list(missing.values())), strict=True))
            self._known |= new
            self._save({key: values for key, values in new.items() if all(map(isfinite, values))})
        self.hits += sum(key not in missing for key in keys)
        return [self._known[key] for key in keys]

    def _save(self, values: dict[str, list[float]]) -> None:
        try:
            if self._writable:
                self.folder.mkdir(parents=True, exist_ok=True)
                write_json(self.folder / f"{uuid.uuid4().hex}.json", values)
        except OSError as error:
            self._writable = False
            log.warning("The reference pass is not cached: %s. PREFLOOP_CACHE names the folder for it.", error)


def _key(group: TokenGroup) -> str:
    hashes = [xxhash.xxh3_128_hexdigest(part.as_bytes()) for part in (Branch(group.prompt), *group.branches())]
    return digest([*hashes, *group.branch_counts])
