"""The command in a process of its own, to be signalled."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

COMMAND = Path(sys.executable).with_name("prefloop")


def torchrun(processes):
    return [COMMAND.with_name("torchrun"), f"--nproc-per-node={processes}", "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # fmt: skip


@contextmanager
def started(*arguments, launcher=(), **options):
    """Whatever is left of it afterwards is killed."""
    with subprocess.Popen([*launcher, COMMAND, *arguments], **options) as command:
        try:
            yield command
        finally:
            for process in family(command) if command.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def family(command):
    return [process := psutil.Process(command.pid), *process.children(recursive=True)]


def wait_until(condition, command, pause=0.02):
    while not condition():
        assert command.poll() is None
        time.sleep(pause)


def wait_for(pattern, command):
    wait_until(lambda: list(Path().glob(pattern)), command)


def assert_gone(processes, seconds):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)):
        assert time.monotonic() < deadline, list(filter(alive, processes))
        time.sleep(0.1)


def kill_once(pattern, *arguments):
    """Run the command, and send it SIGKILL as soon as a file matches."""
    with started(*arguments) as command:
        wait_for(pattern, command)
        command.kill()
        assert command.wait() == -9
