"""Whether the pairs that `select` chooses teach a reward model more than as many random ones.

For each seed, a model is trained on some random pairs. Each method then chooses more from the rest, whose labels it
does not see, and a new model is trained on both. All are measured on the same test pairs.
"""

import argparse
import tempfile
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefloop.core.files import read_jsonl, write_jsonl
from prefloop.data.records import Group, clusters
from prefloop.data.sources import DataConfig
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.stats.intervals import mean
from prefloop.stats.wording import percent, points

METHODS = ("random", "uncertain")


def one_seed(pool: list[Group], seed: int, options: argparse.Namespace, folder: Path) -> dict[str, NDArray]:
    """Whether each method's model is right on each test pair."""

    def run(recipe: str, name: str, rows: list[dict[str, Any]], *keys: str) -> Path:
        write_jsonl(data := folder / f"{name}.jsonl", rows)
        return run_job(load_recipe(recipe, f"data={data}", f"seed={seed}", f"out={folder / name}", *keys)).folder

    def train(name: str, pairs: list[Group], *keys: str) -> Path:
        return run(options.recipe, name, [pair.to_row() for pair in pairs], *options.keys, *keys)

    order = Random(seed).sample(pool, len(pool))
    labelled, rest = order[: options.start], order[options.start :]
    first = train("first", labelled)
    unlabelled = [pair.with_responses(pair.responses).to_row() | {"id": place} for place, pair in enumerate(rest)]
    wins = {}
    for method in METHODS:
        reward = ("reward=model", f"reward.path={first}") if method != "random" else ()
        chosen = run("select", f"by_{method}", unlabelled, f"method={method}", f"count={options.count}", *reward)
        voted = [rest[row["id"]] for row in read_jsonl(chosen / "selected.jsonl")]
        trained = train(method, labelled + voted, f"eval_data={options.test}")
        scores = np.array([row["scores"] for row in read_jsonl(trained / "validation_scores.jsonl")])
        wins[method] = scores[:, 0] > scores[:, 1]
    return wins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="pairs without ties, whose labels stand in for the raters")
    parser.add_argument("test", help="other pairs without ties")
    parser.add_argument("--languages", nargs="*", default=[], help="those of the training pairs to choose from")
    parser.add_argument("--start", type=int, default=200, help="random labels for the first model")
    parser.add_argument("--count", type=int, default=200, help="labels that each method adds")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--recipe", default="helpsteer3/short")
    parser.add_argument("--keys", nargs="*", default=[], help="more keys for the recipe")
    options = parser.parse_args()
    pool = list(DataConfig.model_validate({"path": options.train, "languages": options.languages}).read())
    results = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            results.append(one_seed(pool, seed, options, Path(folder)))
        print(f"seed {seed}:", ", ".join(f"{name} {wins.mean():.1%}" for name, wins in results[-1].items()), flush=True)

    random, uncertain = (np.array([result[method] for result in results], dtype=float) for method in METHODS)
    independent = clusters(DataConfig.model_validate(options.test).read())
    print("| Method | With the interval over seeds | With that over test pairs |\n| --- | --- | --- |")
    for name, wins, wording in (
        ("random", random, percent),
        ("uncertain", uncertain, percent),
        ("difference", uncertain - random, points),
    ):
        print(f"| {name} | {wording(mean(wins.mean(1)))} | {wording(mean(wins.mean(0), independent))} |")


if __name__ == "__main__":
    main()
