"""What `sampling.overlap` saves in a step whose sampling and update take about as long.

The trainer is real, and so is all that it sends. The engine only waits, for as long as a step's other work takes.
"""

import argparse
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from tests.support import tiny, waiting_engine

from .compare import spread

PROMPTS, RESPONSES, TOKENS = 4, 4, 256
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}


def step_seconds(keys: list[str], sampling_seconds: float, overlap: bool) -> float:
    """The median time from one step's weights reaching the engine to the next's, without the first and the last."""
    arrivals: list[float] = []

    def sample(request: dict[str, Any]) -> Any:
        time.sleep(sampling_seconds * request["max_tokens"] / TOKENS)  # All sequences are decoded side by side.
        return waiting_engine.full_length(request)

    def note(post: tuple[str, Any]) -> None:
        if post[0] == "/v1/load_lora_adapter":
            arrivals.append(time.monotonic())

    with waiting_engine.running(sample, note) as (url, _):
        run_job(load_recipe("grpo", *keys, f"sampling.url={url}", f"sampling.overlap={overlap}"))
    return median(later - earlier for earlier, later in pairwise(arrivals[1:-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), count()
        (folder / "reward.py").write_text("def first(prompt, responses): return [ord(text[0]) for text in responses]")
        keys = [f"model={tiny.save(folder / 'model', **SIZES)}", "lora=default", waiting_engine.UNCHECKED]
        keys += [f"data={tiny.write_rows(folder / 'rows.jsonl', tiny.preference_rows())}", f"batch_size={PROMPTS}"]
        keys += [f"sampling.n={RESPONSES}", f"sampling.max_new_tokens={TOKENS}", f"trainer.max_steps={options.steps}"]
        keys += ["reward=function", f"reward.target={folder}/reward.py:first"]

        def measure(sampling_seconds: float, overlap: bool) -> float:
            return step_seconds([*keys, f"out={folder / str(next(runs))}"], sampling_seconds, overlap)

        rounds = []
        for _ in range(options.repeats):
            update = measure(0, overlap=False)
            in_turn, overlapped = measure(update, overlap=False), measure(update, overlap=True)
            rounds.append((update, in_turn, overlapped, in_turn / overlapped))
    print(
        "| The update, and so the sampling | A step in turn | Overlapped | Times as fast |\n| --- | --- | --- | --- |"
    )
    print("|", " | ".join(spread(column, 2) for column in zip(*rounds, strict=True)), "|")


if __name__ == "__main__":
    main()
