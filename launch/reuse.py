"""Giving a loop's stage the results that it already has, and keeping those of other settings."""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.files import replacing
from ..core.run_folder import RunFolder

log = logging.getLogger(__name__)


def prepare(folder: Path, job: str, identity: dict[str, Any], other_loops: Iterable[Path]) -> None:
    """Make `folder` hold this run, if it can be found, or else no results. Nothing is deleted.

    Another run is set aside. This one may have been set aside earlier, or have finished in one of the `other_loops`.
    """
    if RunFolder(folder).holds(job, identity):
        return
    if RunFolder(folder).record():
        names = (folder.with_name(f"{folder.name}.superseded{number}") for number in count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        log.info("%s had other settings or inputs, and is now %s.", folder, aside.name)
    if folder.exists():
        return
    for earlier in folder.parent.glob(f"{folder.name}.superseded*"):
        if RunFolder(earlier).holds(job, identity):
            earlier.rename(folder)
            return
    for other in (loop / folder.name for loop in other_loops):
        # A run of a newer release, or a disk without hard links, only means that the stage runs.
        with suppress(UserError, OSError):
            if RunFolder(other).holds(job, identity, finished=True):
                with replacing(folder) as partial:
                    shutil.copytree(other, partial, ignore=shutil.ignore_patterns(".lock"), copy_function=os.link)
                log.info("%s takes the results of %s.", folder, other)
                return
