"""Whole jobs through the command, offline, on random weights."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import isclose, log
from pathlib import Path
from random import Random

from prefloop.core.files import read_jsonl, write_jsonl

from ..inputs import Inputs
from .models import ARCHITECTURES, DEVICE, HYBRID, TOKENS, Config, made_tiny, save_random_model

DEMO = Path(__file__).parents[2] / "recipes" / "demo_data"
PREFERENCES = DEMO / "preferences_train.jsonl"
SHOWN = re.compile("Trial:|Activation checkpointing|Fast path|in place of|own copy of the prompt")
SECONDS = 420


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    output: str
    problem: str | None


def prefloop(name: str, folder: Path, *arguments: object) -> Outcome:
    """Runs the command in `folder`, where the run is `name`."""
    command = [sys.executable, "-P", "-m", "prefloop.launch", *map(str, arguments), f"out={folder / name}"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PREFLOOP_CACHE": str(folder / "cache" / name)}
    started, log_file = time.monotonic(), folder / f"{name}.log"
    with log_file.open("w") as output:
        try:
            status = subprocess.run(command, env=variables, stdout=output, stderr=output, timeout=SECONDS).returncode
            problem = f"status {status}" if status else _wrong_start(folder / name)
        except subprocess.TimeoutExpired:
            problem = f"not finished in {SECONDS} seconds"
    return Outcome(name, time.monotonic() - started, log_file.read_text(), problem)


def _wrong_start(run: Path) -> str | None:
    """Say if the policy did not start as its reference, which makes DPO's first loss ln 2 and the first KL 0."""
    for file in run.rglob("metrics.jsonl"):
        first = read_jsonl(file)[0]
        if not isclose(first.get("dpo_loss", log(2)), log(2), abs_tol=0.05) or abs(first.get("kl", 0)) > 0.5:
            return f"the policy does not start as its reference: {first}"
    return None


def show(outcome: Outcome) -> bool:
    print(f"\n{outcome.name}: {outcome.problem or 'passed'}, {outcome.seconds:.0f} s")
    lines = outcome.output.splitlines()
    shown = lines[-25:] if outcome.problem else dict.fromkeys(line[9:] for line in lines if SHOWN.search(line))
    print("".join(f"    {line}\n" for line in shown), end="", flush=True)
    return not outcome.problem


def check_jobs(folder: Path, tiny: bool, at_once: int) -> bool:
    """Every job on a narrow Qwen3, and `dpo` and `ppo` on two full-width layers of each other architecture."""
    print("\n### Whole jobs")
    narrow = ARCHITECTURES["Qwen3-8B"] | {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 16}
    others = {"gemma3": ARCHITECTURES["Gemma-3-12B"], "gpt_oss": ARCHITECTURES["gpt-oss-20B"], "qwen3.5": HYBRID}
    models = {
        name: save_random_model(
            made_tiny(config) if tiny else config | {"vocab_size": TOKENS}, folder / "models" / name
        )
        for name, config in ({"qwen3": narrow} | others).items()
    }
    (folder / "length.py").write_text("def reward(prompt, responses): return [len(text) for text in responses]")
    reward = ["reward=function", f"reward.target={folder / 'length.py'}:reward"]
    rows = [f"data={PREFERENCES}", "data.limit=24", "batch_size=4", "trainer.max_steps=3"]
    on_policy = [*rows, *reward, "sampling.max_new_tokens=40"]
    model, lora = f"model={models['qwen3']}", "lora=default"
    jobs = {
        "loop": [_loop(folder, models["qwen3"])],
        "genrm": ["genrm", model, *_verdicts(folder)],
        "sft": ["sft", model, *rows],
        "rloo": ["rloo", model, lora, *on_policy],
        "dpo-zero2": ["dpo", model, *rows, "deepspeed=zero2"],
        "dpo-zero3": ["dpo", model, lora, *rows, "deepspeed=zero3"],
        "ppo-zero3": ["ppo", model, *on_policy, "deepspeed=zero3"],
    }
    for name in others:
        jobs[f"dpo-{name}"] = ["dpo", f"model={models[name]}", lora, *rows]
        jobs[f"ppo-{name}"] = ["ppo", f"model={models[name]}", lora, *on_policy]
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = pool.map(lambda name: prefloop(name, folder, *jobs[name]), jobs)
        return all(list(map(show, outcomes)))


def _loop(folder: Path, model: str) -> Path:
    """The built-in loop with all weights trained, and its reward model in place of a judge."""
    short = {"batch_size": 4, "trainer": {"max_steps": 3}}
    sampling, reward = {"sampling": {"n": 4, "max_new_tokens": 40}}, {"kind": "model", "path": "stage:rm"}
    data, benchmark = ({"path": str(file), "limit": 24} for file in (PREFERENCES, DEMO / "benchmark.jsonl"))
    stages = {
        "rm": {"data": data} | short,
        "pairs": {"data": data, "reward": reward, "allow_cut_off": True} | sampling,
        "dpo": short,
        "ppo": {"critic": "model"} | short | sampling,
        "bench": {"data": benchmark},
        "style": {"probes": 4, "eval_data": benchmark, "sampling": {"max_new_tokens": 20}},
    }
    recipe = folder / "whole_loop.yaml"
    recipe.write_text(json.dumps({"defaults": ["loop", "_self_"], "model": model, "stages": stages}))
    return recipe


def _verdicts(folder: Path) -> list[str]:
    """The keys of a task whose verdicts a random model learns in its warm start."""
    rows = []
    for index in range(64):
        score, responses = Random(index).choice([-3, 3]), ["yes " * 12, "no " * 12]
        first, second = responses if score < 0 else responses[::-1]
        row = {"context": f"Is {index} ready?", "response1": first, "response2": second, "overall_preference": score}
        rows.append(row | {"individual_preference": [{"score": score, "reasoning": "So:"}]})
    write_jsonl(folder / "verdicts.jsonl", rows)
    warm = ["enabled=true", "batch_size=2", f"learning_rate={1e-3 if DEVICE == 'cuda' else 1e-2}", "epochs=3"]
    keys = [f"data={folder / 'verdicts.jsonl'}", "batch_size=4", "trainer.max_steps=3", "sampling.max_new_tokens=24"]
    return [*keys, *(f"warm_start.{key}" for key in warm)]


def check_longest(folder: Path, config: Config, prompt: int, name: str) -> bool:
    """Two DPO steps with LoRA on the longest rows. `lean` offloads activations and tiles the MLPs."""
    print(f"\n### DPO with LoRA, {prompt} prompt tokens and two answers of {(answer := min(500, prompt))}")
    saved = folder / "models" / "longest"
    model = str(saved) if saved.exists() else save_random_model(config, saved)
    inputs = Inputs(model, folder)
    data = inputs.file([inputs.pair(prompt, answer, answer), inputs.pair(prompt - 1, answer, answer)])
    keys = ["dpo", f"model={model}", f"data={data}", "lora=default", "batch_size=1", "remove=[]"]
    lean = [f"mlp_tile_tokens={prompt // 16}", "trainer.activation_checkpointing_kwargs.offload=true"]
    return show(prefloop(name, folder, *keys, *(lean if name == "lean" else [])))
