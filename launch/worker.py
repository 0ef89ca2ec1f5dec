"""One rank of a job that `processes.py` started."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..data.errors import RunError, UserError
from ..data.files import read_json, write_json
from ..data.run_folder import RunFolder
from .jobs import validate
from .runner import execute
from .terminal import configure_logging


def main(mailbox: Path) -> None:
    rank, job = int(os.environ["RANK"]), read_json(mailbox / "job.json")
    threading.Thread(target=_exit_after, args=(psutil.Process(job["owner"]), mailbox), daemon=True).start()
    configure_logging(quiet=rank > 0)
    try:
        execute(validate(job["keys"]), RunFolder(Path(job["folder"])), first_rank=rank == 0)
    except (UserError, RunError) as error:
        write_json(mailbox / f"error-{rank}.json", {"kind": type(error).__name__, "message": str(error)})
        threading.Event().wait()  # The command sees this file, and asks every rank to stop.
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def _exit_after(command: psutil.Process, mailbox: Path) -> None:
    """End this rank when the command asks, or has been killed: it holds the folder's lock."""
    with suppress(psutil.NoSuchProcess):
        while command.status() != psutil.STATUS_ZOMBIE and not (mailbox / "stop").exists():
            time.sleep(0.1)
    # The command reports the cause. Any other status would bury it under torchrun's traceback.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
