"""Each file of examples/, run as its docstring says, on a tiny model."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from prefloop.train import dpo

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def script(monkeypatch, capsys):
    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return script


def test_every_example_has_a_test():
    assert {file.name for file in EXAMPLES.glob("*.py")} == {"rule_reward.py", "new_loss.py", "shared_pass.py"}


@pytest.mark.parametrize("answer", ["12", 12])
def test_the_rule_reward(run, answer):
    rows = [{"prompt": "4 + 8?", "answer": answer, "responses": ["12", "It is 12.", "It is 120."]}]
    keys = ["reward=function", f"reward.target={EXAMPLES / 'rule_reward.py'}:right_and_brief"]
    (scored,) = tiny.read_rows(
        run("score", *keys, data=tiny.write_rows(Path("rows.jsonl"), rows)).folder / "scores.jsonl"
    )
    assert scored["scores"] == pytest.approx([0.98, 0.94, -0.06])


def test_the_new_loss_starts_at_the_hinges_1_and_falls(script, policy, preferences, monkeypatch):
    monkeypatch.setattr(dpo, "LOSSES", dict(dpo.LOSSES))
    _, printed = script("new_loss.py", policy, preferences)
    losses = [row["loss"] for row in tiny.read_rows(Path(printed.strip()).with_name("metrics.jsonl"))]
    assert losses[0] == pytest.approx(1, abs=1e-5) and losses[-1] < 0.99


def test_the_shared_pass_equals_a_plain_one_and_trains(script, policy):
    names, printed = script("shared_pass.py", policy)
    margin, *losses = map(float, re.findall(r": (\S+)", printed))
    model, prompt = AutoModelForCausalLM.from_pretrained(policy), names["ids"](names["PROMPT"])

    def log_probability(text):
        ids = torch.cat([prompt, response := names["ids"](text)])[None]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        return -model(ids, labels=labels).loss.item() * len(response)

    assert margin == pytest.approx(log_probability(names["CHOSEN"]) - log_probability(names["REJECTED"]), abs=1e-3)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[0] > losses[1] > losses[2]
