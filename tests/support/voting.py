"""Simulated raters, who vote on pairs of which the response that says `good` is the better one."""

import csv
from pathlib import Path

import numpy as np


def honest(accuracy):
    return lambda random, a, b: "a" if ("good" in a) == (random.random() < accuracy) else "b"


def guessing(random, a, b):
    return "ab"[random.integers(2)]


def always_first(random, a, b):
    return "a"


def always_longer(random, a, b):
    return "a" if len(a) > len(b) else "b"


def votes(raters, pairs, seed, per_pair=3):
    """One row for each vote. Each rater sees the two responses in an order of their own."""
    random, rows = np.random.default_rng(seed), []
    for index in range(pairs):
        # The better response is more often the longer, as in real data.
        sides = ["good" + " x" * random.integers(1, 9), "poor" + " y" * random.integers(6)]
        for name in random.choice(list(raters), per_pair, replace=False).tolist():
            a, b = random.permutation(sides).tolist()
            row = {"prompt": f"Question {index}?", "response_a": a, "response_b": b}
            rows.append(row | {"winner": raters[name](random, a, b), "rater": name})
    return rows


def write_csv(path, rows, **dialect):
    with Path(path).open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))
