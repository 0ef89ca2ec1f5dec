"""One vLLM server that a job starts on loopback, and that ends with the job."""

import gc
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from ...core import ranks
from ...core.context import current_context
from ...core.errors import RunError, UserError
from . import guard
from .client import EngineError, VllmClient
from .config import HOW_TO_INSTALL, VllmConfig
from .serving import Serving, as_arguments

log = logging.getLogger(__name__)

ENTRY = "vllm.entrypoints.launchers.api_server.entry"  # `vllm serve` with one server, as loading adapters needs.
SECONDS_TO_START = 1800
MEMORY_ALONE, MEMORY_BESIDE_TRAINER = 0.85, 0.4
# vLLM would take itself for one of the job's ranks, import the job's packages, or ask for a key.
NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC)_.*|PYTHON(PATH|HOME)|VLLM_(API_KEY|PORT)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF"  # It cannot sleep with expandable segments.
)
DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}
# On a CPU it shares the cores and the memory with the job, and a worker process would add a third to its start.
CPU_DEFAULTS = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
CPU_FLAGS = {"enforce-eager": True, "no-enable-chunked-prefill": True}  # It dies of a seeded prompt in several chunks.
ERROR_LINE = re.compile(r"ValidationError: .*\n.*|\b\w*(?:Error|Exception|error): .*|No module named .*")


class VllmProcess:
    """`gpus` are indices among this node's visible ones, and none means the CPU. `key` is that of `config`."""

    def __init__(self, serving: Serving, config: VllmConfig, gpus: Sequence[int], key: str) -> None:
        self._serving, self._config, self._gpus, self._key = serving, config, gpus, key
        self._python = config.interpreter(key)
        if gpus and max(gpus) >= (visible := torch.cuda.device_count()):
            raise UserError(f"there is no GPU {max(gpus)}, since {visible} are visible", key=f"{key}.gpus")
        # While this socket is bound and does not listen, the port is given to nobody else, and vLLM can still take it.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._port.getsockname()[1]}"
        self._guard: subprocess.Popen[bytes] | None = None
        self._job = current_context().engines
        self.log_file = self._job.folder / f"{key.removesuffix('.vllm')}-{ranks.index()}-{len(self._job.ends)}.log"
        self._job.ends.append(self.stop)

    @property
    def was_started(self) -> bool:
        """Whether it was started and not stopped. It may have died since."""
        return self._guard is not None

    def start(self) -> None:
        """Start it, or start it again, without waiting."""
        self.stop()
        if self._gpus:  # It needs the memory that this process no longer uses.
            gc.collect()
            torch.cuda.empty_cache()
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        log.info("Starting vLLM for %s. Its log is %s.", self._serving.model, self.log_file)
        with self.log_file.open("ab") as output:
            self._log_start = output.tell()
            self._guard = subprocess.Popen(
                [sys.executable, "-I", guard.__file__, str(os.getpid()), *self.command()],
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_up(self) -> None:
        client, seconds = VllmClient(self.url), SECONDS_TO_START if self._config.wait is None else self._config.wait
        deadline = time.monotonic() + seconds
        while self._guard and self._guard.poll() is None:
            with suppress(EngineError):
                if self._serving.name in client.models():
                    return
            if time.monotonic() > deadline:
                message = f"vLLM has not come up in {seconds:g} seconds. Its log is {self.log_file}"
                raise RunError(message, key=f"{self._key}.wait")
            time.sleep(0.25)
        cause = self.last_words()
        if re.search(r"No module named '?vllm", cause):
            message = f"{self._python} has no vLLM, or one older than 0.32. For a new environment: {HOW_TO_INSTALL}"
            raise UserError(message, key=f"{self._key}.python")
        if re.search("does not support LoRA|LoRA is not supported", cause):
            cause += f" Set {self._key}.merge=true." if self._serving.takes_weights else " `export` the adapter first."
        raise RunError(f"vLLM has ended as it started. {cause}", key=self._key)

    def last_words(self) -> str:
        """The first error in the log of its latest start, since the later ones only say that a worker has failed."""
        with self.log_file.open("rb") as stream:
            stream.seek(self._log_start)
            lines = [line for line in stream.read().decode(errors="replace").splitlines() if "WARNING" not in line]
        found = ERROR_LINE.search("\n".join(lines))
        said = " ".join((found[0] if found else "".join(lines[-1:])).split())
        return f"{said:.600}\nIts log is {self.log_file}."

    def stop(self) -> None:
        if (process := self._guard) is None:
            return
        self._guard = None
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(2 * guard.SECONDS_TO_END)
        with suppress(ProcessLookupError):  # The guard has done so, unless it was killed.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def command(self) -> list[str]:
        flags = {"model": self._serving.model, "host": "127.0.0.1", "port": self._port.getsockname()[1]}
        flags |= self._serving.flags() | {"disable-uvicorn-access-log": True}
        if self._gpus:
            is_shared = min(self._gpus) < self._job.training_gpus
            memory = self._config.memory or (MEMORY_BESIDE_TRAINER if is_shared else MEMORY_ALONE)
            flags |= {"tensor-parallel-size": len(self._gpus), "gpu-memory-utilization": memory}
        else:
            flags |= CPU_FLAGS
        return [str(self._python), "-m", ENTRY, *as_arguments(flags | self._config.args)]

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not NOT_INHERITED.fullmatch(name)}
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        ours = self._serving.variables() | {
            "CUDA_VISIBLE_DEVICES": ",".join(names[gpu].strip() if any(names) else str(gpu) for gpu in self._gpus),
            "PATH": os.pathsep.join([str(self._python.parent), os.environ.get("PATH", "")]),  # For its compilers.
        }
        return DEFAULTS | ({} if self._gpus else CPU_DEFAULTS) | inherited | ours
