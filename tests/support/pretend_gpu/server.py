"""Calls a test's function on the pretend GPU, in new processes that start at once.

The device cannot be switched on in a process that has imported torch, and a fresh start takes many seconds. So one
server imports everything, and forks a process for each rank of each call. No call sees what an earlier one has left.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from _pytest.assertion.rewrite import _rewrite_test

from . import GPUS_VARIABLE, environment

SECONDS_FOR_A_CALL = 240
PRELOADED = (
    *("pytest", "tiny", "deepspeed", "prefloop.eval.pages.plots", "prefloop.launch.runner", "prefloop.launch.recipes"),
    *(f"prefloop.train.{job}" for job in ("sft", "rm", "genrm", "dpo", "ppo", "rloo", "grpo", "pairs")),
    *("transformers.models.llama.modeling_llama", "deepspeed.runtime.zero.muon.muon_optimizer"),
    *("deepspeed.compile.backend", "torch.utils.cpp_extension"),
)


class Server:
    """Starts at the first call, and ends with its `with` block."""

    def __init__(self):
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
        self._process = None

    def call(self, function, *args, **kwargs):
        """The result of a function that stands at the top level of its file. All that passes must be picklable."""
        return self.call_on_ranks(None, function, *args, **kwargs)[0]

    def call_on_ranks(self, ranks, function, *args, **kwargs):
        """Each rank's result. The ranks have a GPU each, and the variables that torchrun would set."""
        if not self._process:
            command = [sys.executable, "-P", "-m", "pretend_gpu.server"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(command, env=environment(), text=True, start_new_session=True, **pipes)
        with tempfile.TemporaryDirectory() as name:
            mailbox = Path(name)
            variables = {"PREFLOOP_CACHE": os.environ["PREFLOOP_CACHE"]}
            (mailbox / "place").write_bytes(pickle.dumps((ranks, Path.cwd(), variables)))
            (mailbox / "call").write_bytes(
                pickle.dumps((function.__code__.co_filename, function.__name__, args, kwargs))
            )
            print(mailbox, file=self._process.stdin, flush=True)
            if not self._process.stdout.readline():
                self.__exit__()
                raise AssertionError("The pretend GPU's server has died. Its error is in the captured output.")
            print((mailbox / "output").read_text())
            if errors := [file.read_text() for file in sorted(mailbox.glob("error-*"))]:
                raise AssertionError("\n".join(errors))
            results = [mailbox / f"result-{rank}" for rank in range(ranks or 1)]
            assert all(file.exists() for file in results), "A process on the pretend GPU has died or hung."
            return [pickle.loads(file.read_bytes()) for file in results]


def serve():
    """Takes the name of a call's folder from each line of input, and answers with a line when the call has ended."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print while they are imported.
    for name in PRELOADED:
        importlib.import_module(name)
    sys.modules["prefloop.eval.pages.plots"].as_image = lambda figure, form: b""  # A third of a tiny job's time.
    gc.freeze()
    for line in sys.stdin:
        mailbox = Path(line.rstrip("\n"))
        ranks, folder, variables = pickle.loads((mailbox / "place").read_bytes())
        port = _free_port()
        children = []
        for rank in range(ranks or 1):
            if not (child := os.fork()):
                os.chdir(folder)
                os.environ.update(variables | (_as_rank(rank, ranks, port) if ranks else {}))
                _answer(mailbox, rank)
            children.append(child)
        _wait_for(children)
        print(file=answers, flush=True)


def _as_rank(rank, ranks, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, GPUS_VARIABLE: ranks}
    return {name: str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def _answer(mailbox, rank):
    """Make the call, leave its result or error in the mailbox, and end this process."""
    status = 1
    try:
        output = os.open(mailbox / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        file, name, args, kwargs = pickle.loads((mailbox / "call").read_bytes())
        (mailbox / f"result-{rank}").write_bytes(pickle.dumps(getattr(_module_of(Path(file)), name)(*args, **kwargs)))
        status = 0
    except BaseException:
        (mailbox / f"error-{rank}").write_text(f"On the pretend GPU, rank {rank}:\n{traceback.format_exc()}")
    finally:
        sys.stdout.flush()
        os._exit(status)


def _module_of(file):
    """Compiled as pytest compiles a test, so that a failed assertion shows its values."""
    module = sys.modules[file.stem] = ModuleType(file.stem)
    module.__file__ = str(file)
    exec(_rewrite_test(file, None)[1], vars(module))
    return module


def _wait_for(children):
    """Until all have ended. Those that outlast the time for a call, or another's failure by seconds, are killed."""
    deadline = time.monotonic() + SECONDS_FOR_A_CALL
    while children:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            children.remove(child)
            deadline = min(deadline, time.monotonic() + 3) if status else deadline
        elif time.monotonic() > deadline:
            for child in children:
                os.kill(child, signal.SIGKILL)
        time.sleep(0.005)


if __name__ == "__main__":
    serve()
