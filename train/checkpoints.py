"""Telling a whole checkpoint from one that a killed job left half written."""

from pathlib import Path

from ..data.errors import UserError
from ..data.files import read_json, write_json

MARKER = "complete"


def mark_complete(checkpoint: Path, sharding: str) -> None:
    """`sharding` says how the optimiser's state is laid out."""
    write_json(checkpoint / MARKER, {"sharding": sharding})


def check_resumable(checkpoint: Path, sharding: str) -> None:
    """The Trainer would start the optimiser and the schedule afresh where it finds no state of its kind."""
    if (saved := read_json(checkpoint / MARKER)["sharding"]) != sharding:
        raise UserError(f"deepspeed: {checkpoint} was saved with {saved}, and cannot resume with {sharding}")


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((marker.parent for marker in folder.glob(f"checkpoint-*/{MARKER}")), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
