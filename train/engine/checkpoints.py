"""Checkpoints: telling a whole one from one that a killed job left half written, and taking over another run's."""

import os
import shutil
from pathlib import Path

from ...core.errors import UserError
from ...core.files import digest, read_json, read_jsonl, replacing, write_json, write_jsonl
from ...core.run_folder import STEP_LOGS, RunFolder

MARKER = "complete"
STATE_FILE = "trainer_state.json"
# The checkpoint's tensors, or the figures that later ones are compared with, depend on these keys.
INHERITED = (
    *("model", "reference", "lora", "freeze_embeddings", "trainer.optim", "deepspeed.optimizer", "critic.kind"),
    *("critic.path", "style_term", "style_features", "warm_start", "monitor.data", "monitor.sampling"),
    *("monitor.second_reward", "monitor.training_reward"),
)


def mark_complete(checkpoint: Path, layout: str) -> None:
    """When every rank has written its files. `layout` says how the optimiser's state is laid out."""
    write_json(checkpoint / MARKER, {"sharding": layout})


def loads_as_it_is(checkpoint: Path, layout: str) -> bool:
    """Otherwise the optimiser's state is dealt out anew, and the learning rate follows the present settings."""
    return read_json(checkpoint / MARKER) == {"sharding": layout}


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((marker.parent for marker in folder.glob(f"checkpoint-*/{MARKER}")), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def remove(checkpoint: Path) -> None:
    (checkpoint / MARKER).unlink(missing_ok=True)  # First, in case the rest is cut short.
    shutil.rmtree(checkpoint, ignore_errors=True)


def remove_incomplete(folder: Path) -> None:
    for checkpoint in folder.glob("checkpoint-*"):
        if checkpoint.name.removeprefix("checkpoint-").isdigit() and not (checkpoint / MARKER).exists():
            remove(checkpoint)


def origin_fingerprint(name: str) -> str:
    """Of the run and the step, so that it outlasts the checkpoint, which that run may go on to remove."""
    checkpoint = Path(name).expanduser().resolve()
    if checkpoint.parent.name != "checkpoints" or not (record := RunFolder(checkpoint.parents[1]).record()):
        raise UserError(f"{name} is not a complete checkpoint in a run's checkpoints/")
    return f"{checkpoint.name} of {digest(record['identity'])}"


def check_origin(name: str, run: RunFolder) -> None:
    """Whether this run can go on from another's checkpoint, unless it has one of its own."""
    if complete_checkpoints(run.path / "checkpoints"):
        return
    checkpoint = Path(name).expanduser().resolve()
    if not (checkpoint / MARKER).is_file():
        raise UserError(f"{name} is not a complete checkpoint", key="resume_from")
    records = (own.record() or {} for own in (RunFolder(checkpoint.parents[1]), run))
    before, now = (each["identity"] | {"job": each["job"]} for each in records)
    keys = sorted(key for key in before.keys() | now.keys() if key.startswith(("job", *INHERITED)))
    if changed := [key for key in keys if before.get(key) != now.get(key)]:
        raise UserError(
            f"{', '.join(changed)} must stay as in {checkpoint.parents[1] / 'config.yaml'}", key="resume_from"
        )


def adopt(name: str, run: RunFolder) -> None:
    """Give `run` another's checkpoint, and the logs up to it. Its best step may have been chosen by other rows."""
    origin = Path(name).expanduser().resolve()
    for log in STEP_LOGS:
        if rows := [row for row in read_jsonl(origin.parents[1] / log) if row["step"] <= step_of(origin)]:
            write_jsonl(run.path / log, rows)
    (run.path / "checkpoints").mkdir(exist_ok=True)
    with replacing(run.path / "checkpoints" / origin.name) as copy:
        on_one_disk = origin.stat().st_dev == run.path.stat().st_dev and origin.stat().st_uid == os.getuid()
        shutil.copytree(origin, copy, copy_function=os.link if on_one_disk else shutil.copy)
        no_best = dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint"))
        write_json(copy / STATE_FILE, read_json(copy / STATE_FILE) | no_best | {"log_history": []})
        write_json(copy / MARKER, read_json(copy / MARKER) | {"adopted": True})
