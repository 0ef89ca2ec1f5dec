"""How long `prefloop rm` takes to reach its first step on long documents, on a first start and on a second.

Run as a module, this is the command itself, interrupted where its first step would begin.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

IMPORT_MICROSECONDS = re.compile(r"^import time:\s+(\d+) \|", re.MULTILINE)


class Start(NamedTuple):
    """Seconds from the start of the process to the first step."""

    seconds: float
    cpu_seconds: float
    seconds_without_imports: float


def two_starts(model: str, data: str) -> Iterator[Start]:
    """The same command twice. The first start has an empty cache, and the second finds the first's run folder."""
    with tempfile.TemporaryDirectory() as folder:
        keys = ["rm", f"model={model}", f"data={data}", f"out={folder}/run", "trainer.use_cpu=true"]
        for _ in range(2):
            yield _start(keys, Path(folder))


def _start(keys: list[str], folder: Path) -> Start:
    result = folder / "reached.json"
    result.unlink(missing_ok=True)
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks.start", str(result), *keys]
    began = time.time()
    child = subprocess.run(
        command, env=os.environ | {"PREFLOOP_CACHE": str(folder / "cache")}, capture_output=True, text=True
    )
    if not result.exists():
        log = "\n".join(line for line in child.stderr.splitlines() if not line.startswith("import time:"))
        raise SystemExit(f"{log}\nrm did not reach its first step.")
    reached = json.loads(result.read_text())
    imports = sum(map(int, IMPORT_MICROSECONDS.findall(child.stderr))) / 1e6
    return Start(reached["time"] - began, reached["cpu_seconds"], reached["time"] - began - imports)


def _run_to_the_first_step(result: Path, keys: list[str]) -> None:
    from prefloop.launch.command import main
    from prefloop.train.engine.trainer import Engine

    def stop(*_: Any, **__: Any) -> None:
        result.write_text(json.dumps({"time": time.time(), "cpu_seconds": time.process_time()}))
        os._exit(0)  # As a job that is killed.

    Engine.accumulate = stop
    main(keys)


if __name__ == "__main__":
    _run_to_the_first_step(Path(sys.argv[1]), sys.argv[2:])
