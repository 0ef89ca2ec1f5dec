"""Telling a whole checkpoint from one that a killed job left half written."""

from pathlib import Path

MARKER = "complete"


def mark_complete(checkpoint: Path) -> None:
    (checkpoint / MARKER).touch()


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((marker.parent for marker in folder.glob(f"checkpoint-*/{MARKER}")), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
