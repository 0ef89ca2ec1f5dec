"""What the small alignment recipes reach: the figures and the curves of docs/results.md."""

import argparse
from math import exp
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.files import read_jsonl
from prefloop.core.run_folder import MONITOR_FILE, MONITOR_SAMPLES_FILE
from prefloop.eval.pages import plots
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import Result, run_job
from prefloop.stats.intervals import Estimate, mean, rate
from prefloop.stats.wording import figure, percent

READER = "openai-community/gpt2"  # Neither trained nor the reference.
Rows = list[dict[str, Any]]


def run(recipe: str, out: Path, *keys: str) -> Result:
    return run_job(load_recipe(recipe, f"out={out}", *keys))


def draw(folders: dict[str, Path], names: list[str], file: Path) -> None:
    logs = {name: read_jsonl(folder / "metrics.jsonl") for name, folder in folders.items()}
    if curves := plots.curves(logs, names):
        file.write_bytes(plots.as_image(curves, "png"))


@torch.no_grad()
def perplexity(rows: Rows) -> Estimate:
    """The perplexity of the answers' tokens after their questions, under another model."""
    tokenizer: Any = AutoTokenizer.from_pretrained(READER)
    model, losses, answers = AutoModelForCausalLM.from_pretrained(READER), [], []
    for place, row in enumerate(rows):
        prompt, answer = tokenizer([f"Q: {row['prompt_end']}\nA:", row["response"]])["input_ids"]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer).long(), reduction="none").tolist()
        answers += [place] * len(answer)
    loss: Any = mean(losses, answers)
    return loss | {end: exp(loss[end]) for end in ("value", "low", "high")}


def sentiment(out: Path) -> None:
    folders = {job: run(f"sentiment/{job}", out / job).folder for job in ("ppo", "rloo")}
    for job, folder in folders.items():
        samples, measurements = read_jsonl(folder / MONITOR_SAMPLES_FILE), read_jsonl(folder / MONITOR_FILE)
        for measured in (measurements[0], measurements[-1]):
            rows = [row for row in samples if row["step"] == measured["step"]]
            print(f"{job}, step {measured['step']}: positive {percent(rate([row['reward'] > 0 for row in rows]))}")
            print(f"  KL {figure(measured['mean']['kl'], '.2f')}, words {figure(measured['mean']['length'], '.1f')}")
            print(f"  perplexity {figure(perplexity(rows), '.1f')}")
            print(f"  {len({row['response'] for row in rows})} of {len(rows)} answers differ")
    names = ["reward", "kl", "entropy", "tokens", "clip_fraction", "explained_variance"]
    draw(folders, [*names, "monitor/reward", "monitor/kl", "monitor/length"], out / "sentiment.png")


def equations(out: Path) -> None:
    folder = run("equations/grpo", out / "equations").folder
    for measured in read_jsonl(folder / MONITOR_FILE):
        gain = f", gain {figure(measured['change']['reward'], '.2f')}" if measured["step"] else ""
        print(f"step {measured['step']}: held-out reward {figure(measured['mean']['reward'], '.2f')}{gain}")
    draw({"grpo": folder}, ["reward/form", "reward/right", "monitor/reward"], out / "equations.png")


def length_bias(out: Path) -> None:
    for seed in (1, 2, 3):
        loop = run("helpsteer3/length_bias", out / f"length_bias_{seed}", f"seed={seed}")
        monitors = {name: loop.summary["stages"][name]["monitor"] for name in ("rloo", "rloo_without_style")}
        pairs = [(row["chosen"], row["rejected"]) for row in read_jsonl(loop.folder / "labels/pairs.jsonl")]
        longer = [len(a.split()) > len(b.split()) for a, b in pairs if len(a.split()) != len(b.split())]
        print(f"seed {seed}: the longer answer is preferred in {percent(rate(longer))}")
        for name, monitor in monitors.items():
            print(f"  {name}: words {figure(monitor['length_growth'], '+.0f', '%', 100)}", end=", ")
            print(f"quality {figure(monitor['change']['second_reward'], '+.1f')}", end=", ")
            print(f"KL {figure(monitor['mean']['kl'], '.1f')}")
            print(f"    warnings: {[warning['kind'] for warning in monitor['warnings']]}")
        plain, removed = (monitor["length_growth"]["value"] for monitor in monitors.values())
        print(f"  growth without style / growth: {removed / plain:.2f}")
        names = ["monitor/reward", "monitor/second_reward", "monitor/length"]
        draw({name: loop.folder / name for name in monitors}, names, out / f"length_bias_{seed}.png")


if __name__ == "__main__":
    cases = {"equations": equations, "sentiment": sentiment, "length_bias": length_bias}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--out", type=Path, default=Path("runs/alignment"), help="finished runs here are reused")
    options = parser.parse_args()
    cases[options.case](options.out)
