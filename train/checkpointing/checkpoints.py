"""Checkpoints: telling a whole one from one that a killed job left half written, and taking over another run's."""

import os
import shutil
from pathlib import Path

from ...core.errors import UserError
from ...core.files import digest, flush, read_json, read_jsonl, replacing, write_json, write_jsonl
from ...core.run_folder import STEP_LOGS, RunFolder

MARKER, MARKER_VERSION = "complete", 2
STATE_FILE = "trainer_state.json"
# The checkpoint's tensors, or the figures that later ones are compared with, depend on these keys.
INHERITED = (
    *("model", "reference", "lora", "freeze_embeddings", "trainer.optim", "deepspeed.optimizer", "critic.kind"),
    *("critic.path", "style_term", "style_features", "warm_start", "monitor.data", "monitor.sampling"),
    *("monitor.second_reward", "monitor.training_reward", "quantization", "rope_scaling"),
)


def mark_complete(checkpoint: Path, layout: str) -> None:
    """Call this when every rank has written its files. `layout` says how the optimiser's state is laid out.

    The marker lists the size of each file, and those of the run's logs so far, for `integrity.py`.
    """
    files = {str(file.relative_to(checkpoint)): file.stat().st_size for file in checkpoint.rglob("*") if file.is_file()}
    logs = [log for log in map(checkpoint.parents[1].joinpath, STEP_LOGS) if log.is_file() and step_of(checkpoint)]
    for log in logs:
        flush(log)
    marker = {"format_version": MARKER_VERSION, "sharding": layout}
    marker["files"] = files | {STATE_FILE: None}  # It is written again if this step turns out to be the best.
    write_json(checkpoint / MARKER, marker | {"logs": {log.name: log.stat().st_size for log in logs}})


def loads_as_it_is(checkpoint: Path, layout: str) -> bool:
    """Whether this run saved it, in this layout. If not, the optimiser's state must be dealt out anew."""
    marker = read_json(checkpoint / MARKER)
    return marker.get("sharding") == layout and not marker.get("adopted")


def is_complete(checkpoint: Path) -> bool:
    return (checkpoint / MARKER).is_file()


def has_checkpoint(run: RunFolder) -> bool:
    return bool(complete_checkpoints(run.path / "checkpoints"))


def complete_checkpoints(folder: Path) -> list[Path]:
    """The whole checkpoints in a folder, oldest first."""
    return sorted((marker.parent for marker in folder.glob(f"checkpoint-*/{MARKER}")), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def remove(checkpoint: Path) -> None:
    (checkpoint / MARKER).unlink(missing_ok=True)  # First, in case the rest is cut short.
    shutil.rmtree(checkpoint, ignore_errors=True)


def remove_incomplete(folder: Path) -> None:
    for checkpoint in folder.glob("checkpoint-*"):
        if checkpoint.name.removeprefix("checkpoint-").isdigit() and not is_complete(checkpoint):
            remove(checkpoint)


def origin_fingerprint(name: str) -> str:
    """Name a checkpoint by its run and step, which outlast its files: that run may go on to remove them."""
    checkpoint = Path(name).expanduser().resolve()
    if checkpoint.parent.name != "checkpoints" or not (record := RunFolder(checkpoint.parents[1]).record()):
        raise UserError(f"{name} is not a complete checkpoint in a run's checkpoints/")
    return f"{checkpoint.name} of {digest(record['identity'])}"


def check_origin(name: str, run: RunFolder) -> None:
    """Refuse another run's checkpoint that this run cannot go on from, unless this run has one of its own."""
    if has_checkpoint(run):
        return
    checkpoint = Path(name).expanduser().resolve()
    if not is_complete(checkpoint):
        raise UserError(f"{name} is not a complete checkpoint", key="resume_from")
    records = (folder.record() or {} for folder in (RunFolder(checkpoint.parents[1]), run))
    before, now = (record["identity"] | {"job": record["job"]} for record in records)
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
        write_json(copy / MARKER, read_json(copy / MARKER) | {"adopted": True, "logs": {}})
