"""`launch=slurm`: a job's sbatch script, submitting it, and waiting for it."""

import logging
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ...core.config import JobConfig
from ...core.errors import RunError, UserError
from ...core.files import digest, read_json, read_text, write_json, write_text
from ...core.job import job_of
from ...core.run_folder import SLURM_FOLDER, RunFolder
from ...llm.vllm.config import gpus_per_node
from .. import tracebacks
from ..jobs import as_recipe, trainer_options
from ..recipes import to_yaml

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 5
IDLE_REQUEUES = 3
TASK_MODULE = "prefloop.launch.slurm_task"  # Scripts in a queue name it, so it never moves.
RECORD = "submitted-v1.json"
SCRIPT = """\
#!/bin/bash
{directives}

set -e
cd {folder}
{setup}
recipe={recipe}

# The tasks get SIGTERM on pre-emption and before the time limit. They save, and exit with 130.
trap : TERM
export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-1}}"
status=0 started=$(date +%s)
srun --wait=60 {python} -P -m {module} "$recipe"{flags} || status=$?

# A start that saved nothing may never have the time to. A job that was cancelled or requeued is no longer running.
saved=$(find {out} -newermt "@$started" \\( -name complete -o -path '*/progress/*' \\) -print -quit)
if [ -n "$saved" ]; then limit={requeues}; else limit={idle_requeues}; fi
if [ $status = 130 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt $limit ] &&
    [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def script(config: JobConfig, run: RunFolder) -> str:
    launch, folder, keys, job = config.launch, run.path.resolve(), as_recipe(config), job_of(config).name
    if 0 < _seconds(launch.sbatch.get("time")) <= launch.grace_seconds and "signal" not in launch.sbatch:
        raise UserError(
            f"the job would be told to save as it starts. Lower launch.grace_seconds, which is {launch.grace_seconds}",
            key="launch.sbatch.time",
        )
    on_gpus = not trainer_options(config).get("use_cpu")
    asks_for_gpus = on_gpus and not launch.sbatch.keys() & {"gres", "gpus", "gpus-per-task"}
    gpus_for_vllm = max(0, gpus_per_node(config) - launch.processes * launch.devices)
    options: dict[str, Any] = {
        "job-name": f"{job}-{folder.name.removeprefix(f'{job}-')}",
        "nodes": launch.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": asks_for_gpus and launch.processes * launch.devices + gpus_for_vllm,
        "cpus-per-task": (launch.processes + gpus_for_vllm) * (8 if on_gpus else 1),
        "output": str(folder / SLURM_FOLDER).replace("%", "%%") + "/%j.log",
        "open-mode": "append",
        "requeue": True,
        "signal": f"TERM@{launch.grace_seconds}",
    }
    keys |= {"out": str(folder), "launch": launch.model_dump(include={"processes", "nodes", "devices", "rendezvous"})}
    directives = [_directive(name, value) for name, value in (options | launch.sbatch).items()]
    return SCRIPT.format(
        directives="\n".join(filter(None, directives)),
        folder=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in launch.setup),
        recipe=shlex.quote(f"\n{to_yaml(keys)}"),
        python=shlex.quote(sys.executable),
        module=TASK_MODULE,
        flags=f" {tracebacks.FLAG}" if tracebacks.are_shown() else "",  # sbatch may be told to pass on no variables.
        out=shlex.quote(str(folder)),
        requeues=launch.max_requeues,
        idle_requeues=min(IDLE_REQUEUES, launch.max_requeues),
    )


def _seconds(limit: Any) -> int:
    """The seconds of a time as sbatch reads it: M, M:S, H:M:S, or D-H with :M and :S. 0 for any other."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit))):
        return 0
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directive(name: str, value: Any) -> str | None:
    """An option's #SBATCH line. To sbatch, a backslash escapes any character, and no variable is expanded."""
    if value is None or isinstance(value, bool):
        return f"#SBATCH --{name}" if value else None
    text = str(value)
    if not text.isprintable():
        raise UserError("must be one line of printable text", key=f"launch.sbatch.{name}")
    if shlex.quote(text) != text:
        text = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"#SBATCH --{name}={text}"


def hand_over(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> dict[str, Any] | None:
    """Submit the run, unless it is in the queue already.

    Returns the id of the Slurm `job`, or None if that was waited for, or with launch.submit=false only the `script`.
    """
    folder, text = run.path / SLURM_FOLDER, script(config, run)
    run_hash = digest([job_of(config).name, identity])
    queued = _queued(run) if config.launch.submit else None
    if queued and queued["run"] != run_hash:
        raise UserError(f"Slurm job {queued['job']} is to write another run to {run.path}", key="out")
    if queued and read_text(folder / "job.sbatch") != text:
        raise UserError(
            f"Slurm job {queued['job']} is in the queue for this run with other settings, so nothing was "
            f"submitted. To change them, first run `scancel {queued['job']}`",
            key="launch",
        )
    if not queued:
        with run.locked():
            run.is_finished(job_of(config).name, identity)  # Refuses a folder of another run.
            folder.mkdir(exist_ok=True)  # Slurm fails a job without a word if its log has no folder.
            if not config.launch.submit:
                return {"script": text}
            write_text(folder / "job.sbatch", text)
        job = _call("sbatch", "--parsable", str(folder.resolve() / "job.sbatch")).partition(";")[0]
        write_json(folder / RECORD, queued := {"job": job, "run": run_hash})
    log.info("Slurm job %s is in the queue. Its log will be in %s.", queued["job"], folder)
    if not config.launch.wait:
        return {"job": queued["job"]}
    _wait(queued["job"], run)
    if not run.holds(job_of(config).name, identity):
        raise RunError(f"An input was edited before Slurm job {queued['job']} began, so {run.path} holds another run.")
    return None


def _queued(run: RunFolder) -> dict[str, str] | None:
    """The job that was submitted for this folder, while it waits or runs."""
    if not (file := run.path / SLURM_FOLDER / RECORD).exists():
        return None
    record = read_json(file)
    return record if record["job"] in _call("squeue", "--me", "--noheader", "--format=%A").split() else None


def _wait(job: str, run: RunFolder) -> None:
    """Wait until the Slurm job has ended, through its requeues. A controller that does not answer is asked again."""
    while True:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        try:
            if not _queued(run):
                break
        except UserError as error:
            log.warning("%s", error)
    if (status := (run.record() or {}).get("status", "not started")) != "finished":
        raise RunError(f"Slurm job {job} has ended, and its run is {status}. See {run.path / SLURM_FOLDER}/{job}.log")


def _call(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found. launch.submit=false prints the script", key="launch") from error
    except subprocess.CalledProcessError as error:
        raise UserError(error.stderr.strip(), key="launch") from error
