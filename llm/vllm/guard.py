"""Runs a command, and ends it with all its children when it or the job has ended, however that came about.

    python guard.py JOBS_PROCESS_ID COMMAND...

It must be the leader of a process group. vLLM's workers would otherwise outlive a killed job, and keep their GPUs.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

SECONDS_TO_END = 5


def main(job: int, command: list[str]) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        server = subprocess.Popen(command)
        while server.poll() is None and os.getppid() == job and not signals:
            time.sleep(0.1)
        server.terminate()  # It then removes its sockets and its shared memory.
        with suppress(subprocess.TimeoutExpired):
            print(f"vLLM has ended with status {server.wait(SECONDS_TO_END)}.", flush=True)
    except OSError as error:
        print(f"OSError: {error}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
