"""Real ranks, one for each GPU or two on a CPU: a sum over all of them, and a step under ZeRO-3.

They are processes of their own, since a broken NCCL hangs and cannot be interrupted. Each runs this module.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ...models.kernels.chosen import failure
from ...models.private import of_deepspeed
from .check import Check

SECONDS = 90
MESSAGE_BYTES = 2**26
ADVICE = {
    "NCCL": (
        "Run again with NCCL_DEBUG=INFO for the cause. Where it hangs, try NCCL_P2P_DISABLE=1. In a container, give it "
        "more shared memory (--shm-size or --ipc=host)."
    ),
    "gloo": "Processes must be able to connect on 127.0.0.1. GLOO_SOCKET_IFNAME=lo chooses that interface.",
    "DeepSpeed": (
        "`ds_report` shows its build. On a GPU it needs the CUDA toolkit of torch's version, with CUDA_HOME set to it. "
        "Jobs without `deepspeed=` do not need it."
    ),
}


class RankCheck:
    """Starts the ranks and reads their results: a file for each step that a rank has passed or failed."""

    def __init__(self) -> None:
        gpus = torch.cuda.device_count()
        self._count, self._backend = (gpus, "NCCL") if gpus else (2, "gloo")

    def run(self) -> Iterator[Check]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            silence = self._launch(folder)
            yield (collective := self._result(folder, self._backend, silence))
            if find_spec("deepspeed") is None:
                advice = "For ZeRO, run `pip install 'prefloop[deepspeed]'`."
                yield Check("DeepSpeed", "note", "not installed", advice)
            elif collective.status == "ok":
                yield self._result(folder, "DeepSpeed", silence)

    def _launch(self, folder: Path) -> str:
        """Run the ranks until they end or time is up. Returns what to say of a rank that has written nothing."""
        command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={self._count}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        on_cpu = {"DS_ACCELERATOR": "cpu"} if self._backend == "gloo" else {}
        with (folder / "log").open("w") as log:
            launcher = subprocess.Popen(
                [*command, "-m", __name__, folder, self._backend],
                env=os.environ | on_cpu | {"PYTHONSAFEPATH": "1"},
                stdout=log,
                stderr=log,
            )
        try:
            return f"a process ended with status {launcher.wait(SECONDS)}"
        except subprocess.TimeoutExpired:
            return f"no answer in {SECONDS} seconds"
        finally:
            if launcher.poll() is None:
                for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                launcher.wait()

    def _result(self, folder: Path, step: str, silence: str) -> Check:
        passed, failed = (sorted(folder.glob(f"{step}.*.{outcome}")) for outcome in ("passed", "failed"))
        if len(passed) == self._count:
            return Check(step, "ok", passed[0].read_text())
        return Check(step, "failed", failed[0].read_text() if failed else silence, ADVICE[step])


def _sum_over_ranks(backend: str, device: torch.device) -> str:
    dist.init_process_group(backend.lower())
    count = dist.get_world_size()
    values = torch.full((MESSAGE_BYTES // 4,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == count * (count + 1) / 2).all():
        raise ArithmeticError("the sum over the ranks is wrong")
    if count == 1:
        return "starts; there is no second GPU to talk to"
    started = time.perf_counter()
    dist.all_reduce(values)
    float(values[0])  # Waits for the device.
    return f"{count} ranks sum {MESSAGE_BYTES / (time.perf_counter() - started) / 1e9:.1f} GB a second"


def _zero3_step(device: torch.device) -> str:
    import deepspeed

    of_deepspeed.skip_inference_operator(deepspeed)
    layer = torch.nn.Linear(8, 1, bias=False, device=device)
    torch.nn.init.zeros_(layer.weight)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}, "gradient_clipping": 0}
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.125)
    engine: Any = deepspeed.initialize(model=layer, optimizer=optimizer, config=settings)[0]
    ones = torch.ones(1, 8, device=device)
    engine.backward(-engine(ones).sum())
    engine.step()
    # Adam's first step moves each of the 8 weights by the learning rate.
    if abs(engine(ones).item() - 1) > 1e-4:
        raise ArithmeticError("a step under ZeRO-3 gives the wrong weights")
    return "a step under ZeRO-3 is right"


def _be_a_rank(folder: Path, backend: str) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "NCCL" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    steps = {backend: lambda: _sum_over_ranks(backend, device), "DeepSpeed": lambda: _zero3_step(device)}
    for name, step in steps.items():
        try:
            (folder / f"{name}.{os.environ['RANK']}.passed").write_text(step())
        except Exception as error:
            (folder / f"{name}.{os.environ['RANK']}.failed").write_text(failure(error))
            return
    dist.barrier()


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), sys.argv[2])
    os._exit(0)  # Taking the connections down in order would wait for ranks that have failed.
