"""Dry runs of large models, their check against a small one's memory, and the speed of two ranks."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from prefloop.core.files import write_jsonl
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.train.dry_run.plan import GIB, RUNTIME

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {"8b": (4096, 14336, 32, 32, 8), "70b": (8192, 28672, 80, 64, 8), "small": (512, 1792, 8, 8, 2)}
TILES, OFFLOAD = "mlp_tile_tokens=4096", "trainer.activation_checkpointing_kwargs.offload=true"
EIGHT = "launch.processes=8 deepspeed=zero"
PLANS = {
    "dpo model=8b max_length=65536": [
        "lora=default", f"lora=default {TILES} {OFFLOAD}", f"{EIGHT}2", f"{EIGHT}3 {TILES}",
        f"{EIGHT}3 deepspeed.sequence_parallel=4",
    ],
    "dpo model=70b max_length=8192": [f"{EIGHT}3 lora=default", f"{EIGHT}3 launch.nodes=4 batch_size=32"],
    "rm model=70b max_length=4096": [
        f"{EIGHT}3 lora=default", f"{EIGHT}3", f"{EIGHT}3 launch.nodes=2", f"{EIGHT}3 launch.nodes=4",
        f"{EIGHT}3_offload",
    ],
}  # fmt: skip


def config(name: str, vocabulary: int) -> LlamaConfig:
    sizes: dict[str, Any] = dict(zip(SIZES, MODELS[name], strict=True))
    return LlamaConfig(vocab_size=vocabulary, max_position_embeddings=131072, **sizes)


def write_pairs(count: int, prompt: int, response: int) -> None:
    """Write pairs.jsonl with these numbers of words, each of which is one token and four bytes."""
    chance = random.Random(0)

    def text(words: int) -> str:
        return " ".join(chance.choices(["the", "and", "for", "not", "you", "one"], k=words))

    rows = [{"prompt": text(prompt), "chosen": text(response), "rejected": text(response)} for _ in range(count)]
    write_jsonl(Path("pairs.jsonl"), rows)


def plan(command: str) -> dict[str, Any]:
    return run_job(load_recipe(*command.split(), "data=pairs.jsonl", "dry_run=true")).summary["plan"]


def plans() -> None:
    write_pairs(1, 70_000, 1000)
    for name in ("8b", "70b"):
        config(name, 128256).save_pretrained(name)
    for job, settings in PLANS.items():
        for keys in settings:
            gib = plan(f"{job} {keys}")
            print(f"{job} {keys}: {gib['total']:.0f} GiB, and {gib['main_memory']:.0f} of main memory")


def small_job() -> str:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained("small")
    LlamaForCausalLM(config("small", len(tokenizer))).save_pretrained("small")
    return "dpo model=small trainer.use_cpu=true trainer.save_strategy=no"


def measured(command: str, **variables: str) -> tuple[list[float], float]:
    """The seconds from each logged step to the next, and the most GiB that a process held beyond mapped files."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PREFLOOP_CACHE": folder} | variables
        arguments = [sys.executable, "-m", "prefloop.launch", *command.split(), "data=pairs.jsonl", f"out={folder}/run"]
        peak, logged = 0, {}
        with psutil.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                with suppress(psutil.Error, FileNotFoundError):
                    uses = [process.memory_info() for process in (job, *job.children(recursive=True))]
                    peak = max(peak, *(use.rss - use.shared for use in uses))
                    logged.setdefault(Path(folder, "run/metrics.jsonl").read_text().count("\n"), time.monotonic())
                time.sleep(0.02)
    assert not job.returncode
    times = [logged[step] for step in sorted(logged) if step]
    return [after - before for before, after in pairwise(times)], peak / GIB


def memory() -> None:
    job = f"{small_job()} batch_size=2 trainer.max_steps=2"
    write_pairs(2, 3600, 200)
    for keys in ("lora=default", "lora=none", "launch.processes=2 deepspeed=zero3"):
        calculated = plan(f"{job} {keys}")["total"] - RUNTIME / GIB
        # Freed tensors then go back to the system at once, as they go back to a GPU's allocator.
        peak = measured(f"{job} {keys}", MALLOC_MMAP_THRESHOLD_="65536")[1]
        print(f"{keys}: calculated {calculated:.1f} GiB without libraries, measured {peak:.1f} with")


def speed() -> None:
    job, first = f"{small_job()} batch_size=4 trainer.max_steps=4 micro_batch_tokens=1024", None
    write_pairs(16, 800, 50)
    two = "launch.processes=2 deepspeed="
    for keys in ("", f"{two}none", f"{two}zero2", f"{two}zero3", f"{two}zero3 deepspeed.sequence_parallel=2"):
        steps = measured(f"{job} {keys}")[0]
        first = first or sum(steps)
        print(f"{keys or 'alone'}: {min(steps):.1f} to {max(steps):.1f} s a step, ratio {first / sum(steps):.2f}")


if __name__ == "__main__":
    cases = {"plans": plans, "memory": memory, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    case = cases[parser.parse_args().case]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        case()
