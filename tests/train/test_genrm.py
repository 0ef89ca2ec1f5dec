import json
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
import verdict_task
import weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.errors import RunError, UserError
from prefloop.data.records import Group
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.models.sampling.rollouts import OwnSampler
from prefloop.rewards.kinds.ranking import requests
from prefloop.train.genrm import Genrm

QUICK = ["sampling.max_new_tokens=16", "trainer.activation_checkpointing=false"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genrm")
    keys = [f"model={tiny.save(folder / 'start', initializer_range=0.1)}", f"out={folder / 'run'}", "batch_size=4"]
    keys += [f"data={tiny.write_rows(folder / 'train.jsonl', verdict_task.rows(64))}"]
    keys += [f"eval_data={tiny.write_rows(folder / 'held_out.jsonl', verdict_task.rows(16, 100))}"]
    keys += [f"warm_start.{key}" for key in ("enabled=true", "batch_size=2", "learning_rate=1e-2", "epochs=3")]
    keys += weights.trainer_keys(learning_rate=3e-3, max_steps=60, lr_scheduler_type="constant")
    return run_job(load_recipe("genrm", *QUICK, *keys))


@pytest.fixture
def from_warm(trained):
    """Keys for a few steps from a model that gives a verdict most of the time."""
    return [*QUICK, f"model={trained.folder / 'warm_start'}", f"data={trained.folder.parent / 'held_out.jsonl'}"]


def test_grpo_raises_the_format_and_the_accuracy_reward(trained):
    first, last = trained.summary["first_quarter"], trained.summary["last_quarter"]
    for reward in ("format_reward", "accuracy_reward"):
        assert last[reward]["value"] > first[reward]["high"]
    verdicts = [row for row in tiny.read_rows(trained.folder / "rollouts.jsonl") if row["format"]]
    early, late = (fmean(row["accuracy"] for row in verdicts if row["step"] in r) for r in (range(16), range(46, 61)))
    assert late > early + 0.03  # It is not the format alone.
    assert {(row["swapped"], row["label"]) for row in verdicts} == {(False, 1), (True, 6)}
    assert trained.summary["validation"]["accuracy"]["value"] > 0.9
    assert "generative reward model" in (trained.folder / "model/README.md").read_text()


def test_the_trained_model_is_a_reward_with_votes(run, trained):
    data = trained.folder.parent / "held_out.jsonl"
    result = run("bench", "reward=genrm", f"reward.path={trained.folder}", "reward.votes=3", data=data)
    assert result.summary["overall"]["value"] > 0.9
    assert result.summary["order_disagreement"]["n"] == 16
    assert tiny.read_rows(result.folder / "usage.jsonl")[0]["calls"] >= 16 * 2 * 3


def test_a_step_is_the_policy_gradient_of_a_plain_forward(run, trained, from_warm, monkeypatch):
    stock, seen = OwnSampler.sample, []
    monkeypatch.setattr(OwnSampler, "sample", lambda *args: seen.append(stock(*args)) or seen[-1])
    keys = [*weights.sgd(max_steps=1), "batch_size=2", "sampling.temperature=1.3"]
    with tiny.embedded_tokens() as passes:
        result = run("genrm", *from_warm, *keys)
    start, rows = trained.folder / "warm_start/model", tiny.read_rows(result.folder / "rollouts.jsonl")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(start), AutoTokenizer.from_pretrained(start)
    data = {row["id"]: row for row in verdict_task.rows(16, 100)}
    for graded, replies in zip((rows[:8], rows[8:]), seen[0], strict=True):
        row = data[graded[0]["id"]]
        chosen_first = sorted([row["response1"], row["response2"]], reverse=True)
        pair = Group(0, [{"role": "user", "content": row["context"]}], chosen_first)
        messages = requests(pair, False)[graded[0]["swapped"]]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        r = torch.tensor([row["format"] + row["accuracy"] for row in graded])
        for ids, advantage in zip(replies, (r - r.mean()) / (r.std() + 1e-4), strict=True):
            logits = model(torch.cat([prompt[0], ids])[None]).logits[0, -len(ids) - 1 : -1] / 1.3
            (-advantage * logits.log_softmax(-1)[range(len(ids)), ids].mean() / 16).backward()
    expected = {name: parameter.detach() - parameter.grad for name, parameter in model.named_parameters()}
    assert weights.largest_change(weights.saved(start), expected) > 1e-3
    torch.testing.assert_close(weights.saved(result.folder), expected, atol=1e-4, rtol=0)
    assert passes[-1] < 2 * (prompt.shape[1] + 8 * 16 + 40)  # In training, eight replies share their request.


@pytest.mark.slow
@pytest.mark.parametrize("deepspeed", ["none", "zero2", "zero3"])
@pytest.mark.parametrize("lora", ["none", "default"])
def test_two_ranks_train_as_one_process_does(run, on_two_ranks, trained, from_warm, deepspeed, lora):
    keys = [*from_warm, *weights.sgd(learning_rate=0.02, max_steps=3), "batch_size=5", f"lora={lora}"]
    two = on_two_ranks("genrm", *keys, deepspeed=deepspeed, out="two")
    weights.assert_same(two.folder, run("genrm", *keys, out="one").folder)
    assert weights.assert_loads_plainly(two.folder, trained.folder / "warm_start") > 1e-4


@pytest.mark.slow
def test_the_warm_start_runs_in_the_same_ranks(run, trained):
    keys = [f"{trained.folder}/config.yaml", "trainer.max_steps=2", "deepspeed=zero3", "launch.processes=2"]
    result = run(*keys, out="two")
    assert result.summary["warm_start"]["steps"] == 96
    assert weights.assert_loads_plainly(result.folder, result.folder / "warm_start") > 1e-4


def test_a_resumed_run_trains_as_an_uninterrupted_one(run, from_warm, monkeypatch):
    keys = [*from_warm, *weights.sgd(learning_rate=0.02, max_steps=3, save_steps=2), "batch_size=6", "lora=default"]
    one = run("genrm", *keys, out="one")
    assert max(weight.abs().max() for name, weight in weights.saved(one.folder).items() if "lora_B" in name) > 1e-4
    stock = Genrm.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Genrm, "step", lambda *args: (stock(*args), 1 / (args[1].state.global_step < 2)))
        run("genrm", *keys, out="resumed")
    weights.assert_same(run("genrm", *keys, out="resumed").folder, one.folder)
    assert tiny.read_rows(Path("resumed/rollouts.jsonl")) == tiny.read_rows(Path("one/rollouts.jsonl"))


def test_the_warm_start_keeps_the_files_order_and_only_annotators_who_agree(run, policy, tmp_path):
    notes = [(2, "@Response 2 has \\boxed{4}."), (-1, "Disagrees."), (0, "A tie."), (3, " ")]
    row = {"context": "Q", "response1": "one", "response2": "two", "overall_preference": 2}
    row |= {"helpfulness1": 1, "helpfulness2": "5"}
    row |= {"individual_preference": json.dumps([{"score": score, "reasoning": text} for score, text in notes])}
    data = tiny.write_rows(tmp_path / "data.jsonl", [row])
    with pytest.raises(RunError, match="No reply of 1 steps had a verdict"):
        run("genrm", *QUICK, "warm_start.enabled=true", model=policy, data=data, batch_size=1, out="run")
    (example,) = tiny.read_rows(tmp_path / "run/warm_start.jsonl")
    assert "<response_1>one</response_1>\n<response_2>two</response_2>" in example["prompt"][0]["content"]
    assert "helpfulness" in example["prompt"][0]["content"]
    assert example["response"] == "Response 2 has boxed{4}.\n\\boxed{1, 5}\n\\boxed{5}"
    warmed = (tmp_path / "run/warm_start/run.json").read_text()
    with pytest.raises(RunError, match="No reply"):  # Other settings of GRPO take the folder and its warm start over.
        run(
            "genrm", *QUICK, "warm_start.enabled=true", "sampling.n=2", model=policy, data=data, batch_size=1, out="run"
        )
    assert (tmp_path / "run/warm_start/run.json").read_text() == warmed


@pytest.mark.parametrize(
    ("more", "keys", "message"),
    [
        ({"individual_preference": []}, ["warm_start.enabled=true"], "no row of `data` has an `individual_pref"),
        ({"helpfulness1": 0, "helpfulness2": 4}, [], "whole numbers from 1 to 5"),
        ({}, ["sampling.top_p=0.9"], "top_p 1"),
        ({}, ["max_length=40"], "no room for a prompt"),
    ],
)
def test_mistakes_are_named(run, policy, tmp_path, more, keys, message):
    data = tiny.write_rows(tmp_path / "data.jsonl", verdict_task.rows(2, **more))
    with pytest.raises(UserError, match=message):
        run("genrm", *QUICK, *keys, model=policy, data=data)
