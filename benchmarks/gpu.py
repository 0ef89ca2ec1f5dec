"""The GPU path on random weights in real architectures: `doctor`, equality, whole jobs, and speed beside the peers.

Each part is sized for under 8 minutes on an H100, and needs no network.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from .compare import Case, compare
from .inputs import Inputs
from .measure import Side, measure_here
from .on_gpu.equality import check_equality
from .on_gpu.jobs import check_jobs, check_longest
from .on_gpu.models import ARCHITECTURES, LLAMA, Config, made_tiny, save_random_model
from .on_gpu.sides import STEPS
from .operations import Work, ratio, training

PARTS = ["doctor", "equality", "jobs", "longest", "lean", "dpo", "rm", "sample", "score"]
TOLERANCE = 0.1  # Between two sides in bf16, after 32 layers. The equality check is the strict one.


class Cases:
    """The timed cases. Their lengths are divided by `shrink`."""

    def __init__(self, config: Config, folder: Path, shrink: int) -> None:
        self._config, self._shrink = config, shrink
        self._sizes = transformers.AutoConfig.for_model(**config)
        self._inputs = Inputs(save_random_model(config, folder / "tokenizer", weights=False), folder)

    def dpo(self) -> Iterator[Case]:
        yield self._step("dpo", 2048, batch=2, variants={", no checkpointing": {"activation_checkpointing": False}})
        yield self._step("dpo", 16_384, batch=1, variants={})

    def rm(self) -> Iterator[Case]:
        yield self._step("rm", 16_384, batch=1, variants={})

    def sample(self) -> Iterator[Case]:
        for prompts, lengths in ((16, self._shrunk(512, *[256] * 4)), (1, self._shrunk(16_384, *[256] * 10))):
            settings = {"config": self._config, "prompts": prompts, "lengths": lengths}
            ours, peer = (
                Side(name, "on_gpu.sides.sample", settings | {"shared": shared})
                for name, shared in (("prefloop", True), ("`generate`", False))
            )
            adapters = Side("prefloop with adapters", ours.function, ours.settings | {"lora": True})
            title = f"{len(lengths) - 1} samples of {lengths[1]} tokens for {prompts} × {lengths[0]} prompt tokens"
            yield Case(title, ours, [peer], ratio(self._sizes, [Work(lengths)]), variants=[adapters])

    def score(self) -> Iterator[Case]:
        lengths = self._shrunk(16_384, *[150] * 10)
        ours, peer = (
            Side(name, "on_gpu.sides.score", {"config": self._config, "lengths": lengths, "shared": shared})
            for name, shared in (("prefloop", True), ("plain forward", False))
        )
        operations = ratio(self._sizes, [Work(lengths, head=0)])
        yield Case(f"Scoring 10 responses, {lengths[0]} prompt tokens", ours, [peer], operations, TOLERANCE)

    def _step(self, job: str, prompt: int, batch: int, variants: dict[str, dict[str, bool]]) -> Case:
        """A training step beside TRL's, on the rows that suit TRL best.

        Answers of equal length spare it a mask, and rows of equal length spare it cuDNN's plans.
        """
        lengths = self._shrunk(prompt, 500, 500)
        rows = [self._inputs.pair(*lengths, start=100 * index) for index in range(STEPS * batch)]
        settings = {"job": job, "config": self._config, "data": self._inputs.file(rows), "batch": batch}
        variants = {"": {}} | variants
        peers = [Side(f"TRL{name}", "on_gpu.sides.trl_step", settings | changes) for name, changes in variants.items()]
        title = f"`{job}` step on {batch} × {lengths[0]} prompt tokens, with answers of {lengths[1]}"
        operations = ratio(self._sizes, [training(lengths, job == "dpo")])
        return Case(title, Side("prefloop", "on_gpu.sides.step", settings), peers, operations, TOLERANCE)

    def _shrunk(self, *lengths: int) -> list[int]:
        return [max(20, length // self._shrink) for length in lengths]


def _run(part: str, options: argparse.Namespace, folder: Path) -> bool:
    llama, shrink = (made_tiny(LLAMA), 64) if options.tiny else (LLAMA, 1)
    if part == "doctor":
        print("\n### `prefloop doctor`\n", flush=True)
        return not subprocess.run([sys.executable, "-P", "-m", "prefloop.launch", "doctor"]).returncode
    if part == "equality":
        configs = {name: made_tiny(config) if options.tiny else config for name, config in ARCHITECTURES.items()}
        return check_equality(configs, 100 if options.tiny else None)
    if part == "jobs":
        return check_jobs(folder, options.tiny, options.at_once)
    if part in ("longest", "lean"):
        return check_longest(folder, llama, 65_536 // shrink, part)
    cases = getattr(Cases(llama, folder, shrink), part)()
    agreed = [compare(case, options.repeats, measure_here) for case in cases]
    return all(agreed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--repeats", type=int, default=2, help="rounds of each comparison")
    parser.add_argument("--at-once", type=int, default=max(1, (os.cpu_count() or 1) // 4), help="of the whole jobs")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their logs")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try this script without a GPU")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.tiny):
        raise SystemExit("No GPU was found. With --tiny, the script runs small on the CPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}{', tiny' * options.tiny}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (options.keep or Path(temporary)).absolute()).mkdir(parents=True, exist_ok=True)
        failed = [part for part in options.cases if not _run(part, options, folder)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
