"""One rank of a job that `processes.py` started. The two talk through files in a temporary folder."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil

from ...core.context import changed_context
from ...core.files import read_json, write_json
from ...core.run_folder import RunFolder
from ...core.signals import interruptible
from ..jobs import validate
from ..logs import configure_logging
from ..runner import run_in
from . import membership
from .failure import KINDS, Failure

SIGNALS = {"terminate": signal.SIGTERM, "interrupt": signal.SIGINT}


def main(mailbox: Path) -> int:
    if not mailbox.exists():  # The command was stopped while this rank started.
        return 0
    job, report = read_json(mailbox / "job.json"), partial(_report, mailbox)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits none.
        with interruptible():
            threading.Thread(target=_follow, args=(job["owner"], mailbox), daemon=True).start()
            (mailbox / "started").touch()
            configure_logging()
            membership.join(config := validate(job["keys"]), report)
            with changed_context(held_inputs=job["held_inputs"]):
                run_in(config, job["identity"], RunFolder(Path(job["folder"])))
    except KINDS as error:
        return report(error)
    return 0


def _report(mailbox: Path, error: BaseException) -> int:
    """Leave the error for the command to raise. The status is 0: any other would bury it under torchrun's traceback."""
    rank = int(os.environ["RANK"])
    write_json(mailbox / f"error-{rank}.json", asdict(Failure.of(error, rank)))
    return 0


def _follow(owner: int, mailbox: Path) -> None:
    """Take the command's signals, and end when it has: a rank that went on would hold the folder and the GPU."""
    waiting = dict(SIGNALS)
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(owner)
        while command.status() != psutil.STATUS_ZOMBIE and mailbox.exists() and not (mailbox / "stop").exists():
            for name in [name for name in waiting if (mailbox / name).exists()]:
                os.kill(os.getpid(), waiting.pop(name))
            time.sleep(0.1)
    os._exit(0)


if __name__ == "__main__":
    membership.leave(main(Path(sys.argv[1])))
