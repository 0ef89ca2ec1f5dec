"""One side of a comparison, measured in a process of its own or in this one. Needs Linux."""

import gc
import importlib
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

GIB = 2**30


@dataclass(frozen=True)
class Side:
    """`function` is MODULE.NAME in this package. It takes a Meter and `settings`, and returns figures to compare."""

    name: str
    function: str
    settings: dict[str, Any]
    cap_gib: float | None = None


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gib: float
    start_gib: float  # When the work began: the weights and, on a CPU, the libraries.
    figures: dict[str, float]


class Meter:
    """Adds up the time of its `with` blocks. Memory is the GPU's where one is in use, or else the resident size."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # For the side to write in.
        self.seconds = self.peak_gib = self.start_gib = 0.0

    def __enter__(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.start_gib = self.start_gib or _peak_gib()
        self._entered = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self._entered
        self.peak_gib = max(self.peak_gib, _peak_gib())


def _peak_gib() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / GIB
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / GIB


def measure(side: Side) -> Measurement | None:
    """Measure a side in a new process. Returns None if it ran out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "side.json").write_text(json.dumps(asdict(side)))
        child = subprocess.run([sys.executable, "-m", __name__, folder], capture_output=True, text=True)
        if child.returncode and re.search("OutOfMemoryError|MemoryError|can't allocate|bad_alloc", child.stderr):
            result = None
        elif child.returncode:
            raise SystemExit(f"{child.stderr}\n{side.name} failed with status {child.returncode}.")
        else:
            result = Measurement(**json.loads(Path(folder, "result.json").read_bytes()))
    print(f"  {side.name}: {f'{result.seconds:.1f} s' if result else 'out of memory'}", file=sys.stderr)
    return result


def measure_here(side: Side) -> Measurement | None:
    """Measure a side in this process. A GPU's memory is counted exactly, and making a model outlasts its work."""
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            result = _call(side, Path(folder))
    except torch.OutOfMemoryError:
        result = None
    gc.collect()
    torch.cuda.empty_cache()
    return result


def _call(side: Side, folder: Path) -> Measurement:
    (module, name), meter = side.function.rsplit(".", 1), Meter(folder)
    figures = getattr(importlib.import_module(f"{__package__}.{module}"), name)(meter, **side.settings)
    return Measurement(meter.seconds, meter.peak_gib, meter.start_gib, figures)


def _run(folder: Path) -> None:
    side = Side(**json.loads((folder / "side.json").read_bytes()))
    if side.cap_gib:
        resource.setrlimit(resource.RLIMIT_DATA, (int(side.cap_gib * GIB),) * 2)
    (folder / "result.json").write_text(json.dumps(asdict(_call(side, folder))))


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
