"""Ranks that run one job after another through `run_job`, as a user's script under torchrun may."""

import gc
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import psutil
import pytest

from prefloop.core import errors
from prefloop.core.files import read_json, write_json
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import Result, run_job

SECONDS_FOR_A_JOB = 240


def matrix(cases, quick):
    """All but the `quick` cases are left to `make test-all`."""
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.slow) for case in cases]


class Pool:
    def __init__(self, folder, size):
        self._folder, self._size, self._launcher = folder, size, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._launcher and self._launcher.poll() is None:
            for process in [*psutil.Process(self._launcher.pid).children(recursive=True), self._launcher]:
                process.kill()
            self._launcher.wait()
        self._launcher = None

    def run(self, recipe, *arguments, probe=None, **keys):
        """`probe` names a context manager of probes.py, which each rank enters. What they yield is added as `seen`."""
        if not self._launcher:
            self._start()
        arguments = [recipe, *arguments, *(f"{key}={value}" for key, value in keys.items())]
        request = self._mailbox / f"{next(self._numbers)}.json"
        place = {"folder": str(Path.cwd()), "cache": os.environ["PREFLOOP_CACHE"]}
        write_json(request, {"arguments": arguments, "probe": probe} | place)
        replies = [request.with_suffix(f".{rank}") for rank in range(self._size)]
        deadline = time.monotonic() + SECONDS_FOR_A_JOB
        while not all(reply.exists() for reply in replies):
            if self._launcher.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise AssertionError(f"The ranks died or hung:\n{(self._mailbox / 'log').read_text()[-6000:]}")
            time.sleep(0.02)
        first = read_json(replies[0])
        if "error" in first:
            self.__exit__()  # Their connections may be in the middle of an exchange.
            raise getattr(errors, first["kind"])(first["error"])
        seen = {"seen": [read_json(reply)["seen"] for reply in replies]} if probe else {}
        return Result(recipe, Path(first["folder"]), first["summary"] | seen)

    def _start(self):
        self._mailbox, self._numbers = self._folder / str(time.time_ns()), count()
        self._mailbox.mkdir()
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={self._size}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        with (self._mailbox / "log").open("w") as log:
            self._launcher = subprocess.Popen(
                [*command, __file__, self._mailbox], stdout=log, stderr=log, cwd=self._mailbox
            )


def serve(mailbox):
    import probes

    gc.freeze()
    launcher = os.getppid()
    for number in count():
        while not (file := mailbox / f"{number}.json").exists():
            if os.getppid() != launcher:
                return
            time.sleep(0.05)
        request = json.loads(file.read_text())
        os.chdir(request["folder"])
        os.environ["PREFLOOP_CACHE"] = request["cache"]
        try:
            with getattr(probes, request["probe"])() if request["probe"] else nullcontext() as seen:
                result = run_job(load_recipe(*request["arguments"]))
            reply = {"folder": str(result.folder), "summary": result.summary, "seen": seen}
        except (errors.UserError, errors.RunError) as error:
            reply = {"kind": type(error).__name__, "error": str(error)}
        write_json(file.with_suffix(f".{os.environ['RANK']}"), reply)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
