"""torchrun, as `processes.py` starts it: deaf to SIGTERM, and gone when the command is.

Slurm sends SIGTERM to every process, and torchrun would kill the ranks 30 seconds later.
"""

import os
import signal
import sys
import threading
import time


def _follow(command: int) -> None:
    while os.getppid() == command:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    from torch.distributed.run import main

    main(["--signals-to-handle=SIGHUP", *sys.argv[1:]])
