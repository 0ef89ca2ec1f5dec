"""A checkpoint's list of its files, and the damage that it shows before anything is loaded."""

import logging
import zipfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...core.errors import RunError, UserError
from ...core.files import read_json
from ...core.run_folder import MONITOR_FILE, MONITOR_SAMPLES_FILE, STEP_LOGS, RunFolder
from .checkpoints import MARKER, MARKER_VERSION, STATE_FILE, complete_checkpoints, is_complete, step_of

log = logging.getLogger(__name__)

WEIGHTS_SUFFIXES = (".safetensors", ".json")


def damaged_files(checkpoint: Path) -> list[Path]:
    """Those that are missing, or are not as long as they were written."""
    if not _opens(checkpoint / MARKER):
        return [checkpoint / MARKER]
    marker = read_json(checkpoint / MARKER)
    if marker.get("format_version", 1) > MARKER_VERSION:
        raise UserError(f"{checkpoint} was saved by a newer prefloop. Upgrade to go on from it")
    sizes: dict[str, int | None] = marker.get("files") or dict.fromkeys(_unlisted_files(checkpoint))
    return [checkpoint / name for name, size in sizes.items() if not _is_whole(checkpoint / name, size)]


def refuse_damaged(checkpoint: Path, key: str) -> None:
    if is_complete(checkpoint) and (damaged := damaged_files(checkpoint)):
        raise UserError(f"{damaged[0]} is missing or damaged. Choose an earlier checkpoint", key=key)


def fall_back_to_whole(run: RunFolder) -> None:
    """Set damaged checkpoints aside until the newest is whole, and refuse one that needs a file which is lost."""
    for checkpoint in reversed(complete_checkpoints(run.path / "checkpoints")):
        if not (damaged := damaged_files(checkpoint)):
            _check_logs(checkpoint, run)
            _check_best(checkpoint)
            return
        names = (checkpoint.with_name(f"damaged{number}-{checkpoint.name}") for number in count(1))
        aside = checkpoint.rename(next(name for name in names if not name.exists()))
        log.warning(
            "%s is missing or damaged, so training goes on from before step %d. That checkpoint is now %s.",
            *(damaged[0], step_of(checkpoint), aside.name),
        )


def _check_logs(checkpoint: Path, run: RunFolder) -> None:
    """The summary is made from the logs. Going back to where they are whole could cost days, so the user decides."""
    for name, size in read_json(checkpoint / MARKER).get("logs", {}).items():
        if name in STEP_LOGS and not ((file := run.path / name).is_file() and file.stat().st_size >= size):
            advice = f"go on without them with resume_from={checkpoint} and a new `out`"
            if name in (MONITOR_FILE, MONITOR_SAMPLES_FILE):  # Each measurement is compared with the earlier ones.
                advice = f"train further with model={checkpoint} and a new `out`"
            raise RunError(f"{file} has lost lines from before step {step_of(checkpoint)}. Restore it, or {advice}.")


def _check_best(checkpoint: Path) -> None:
    """The best step's weights are loaded only when training has ended."""
    state: dict[str, Any] = read_json(checkpoint / STATE_FILE)
    if not state.get("best_model_checkpoint"):
        return
    best = checkpoint.with_name(Path(state["best_model_checkpoint"]).name)
    damaged = [file for file in damaged_files(best) if file.suffix in WEIGHTS_SUFFIXES or file.name == MARKER]
    if damaged:
        raise RunError(
            f"{damaged[0]} is missing or damaged, and that step is the best so far. Restore it, or choose among the "
            f"later steps with resume_from={checkpoint} and a new `out`."
        )


def _unlisted_files(checkpoint: Path) -> Iterator[str]:
    """For a marker of version 1, which lists nothing: the files that are there, and those that must be."""
    yield from (str(file.relative_to(checkpoint)) for file in checkpoint.rglob("*") if file.is_file())
    yield STATE_FILE
    if not any(checkpoint.glob("global_step*")):  # DeepSpeed's folder.
        yield from ("optimizer.pt", "scheduler.pt")


def _is_whole(file: Path, size: int | None) -> bool:
    return _opens(file) if size is None else file.is_file() and file.stat().st_size == size


def _opens(file: Path) -> bool:
    """Whether a file is there and, as far as its format shows, has its end."""
    try:
        if file.suffix == ".json" or file.name == MARKER:
            read_json(file)
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
    except (OSError, ValueError, SafetensorError):
        return False
    return zipfile.is_zipfile(file) if file.suffix in (".pt", ".pth") else file.is_file()
