"""Thumbs and ratings on single responses: `rm` learns from them, and `kto` aligns on them."""

import shutil
from itertools import combinations
from math import exp, log
from pathlib import Path

import numpy as np
import pytest
import served
import tiny
import trl
import voting
import weights
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.errors import UserError
from prefloop.data.cleaning.selection import select
from prefloop.launch.recipes import load_recipe
from prefloop.stats.concordance import concordance

ANSWERS = {"yes it is": True, "no way": False, "yes": True}


def thumbs(prompts=4, varied=True):
    """Three answers to each prompt. Neighbouring rows have different prompts."""
    return [
        {"prompt": [{"role": "user", "content": f"Is item {index} " + "really " * 9 * index * varied + "ready?"}]}
        | {"completion": [{"role": "assistant", "content": answer + "!" * index * varied}], "label": liked}
        for answer, liked in ANSWERS.items()
        for index in range(prompts)
    ]


@pytest.mark.parametrize("has_drifted", [True, False])
def test_one_step_of_kto_equals_trls_with_each_prompt_computed_once(run, policy, has_drifted):
    """Both draw the mismatched responses at random. With two prompts in turn, they can only draw the same."""
    rows, reference = thumbs(2) if has_drifted else thumbs(4), policy
    shuffled_to = np.argsort(Dataset.from_dict({"place": range(len(rows))}).shuffle(seed=42)["place"][:])
    data = tiny.write_rows(Path("thumbs.jsonl"), rows)
    if has_drifted:  # The reference point is then above 0, since the policy likes all these answers more.
        policy = str(run("sft", *weights.sgd(max_steps=2, learning_rate=0.1), model=policy, data=data).folder / "model")
    lambdas = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.3}
    with tiny.embedded_tokens() as passes:
        keys = {"model": policy, "reference": reference, "data": data, "batch_size": 4, "micro_batch_tokens": 100}
        result = run("kto", *weights.sgd(max_steps=1, activation_checkpointing=False), **keys, **lambdas)
    settings = {"output_dir": "trl", "per_device_train_batch_size": len(rows), "max_steps": 1, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "activation_checkpointing": False}
    trainer = trl.KTOTrainer(
        AutoModelForCausalLM.from_pretrained(policy),
        AutoModelForCausalLM.from_pretrained(reference),
        args=trl.KTOConfig(**weights.UNIT_SGD, **settings, **lambdas),
        train_dataset=Dataset.from_list([rows[place] for place in shuffled_to]),  # TRL's shuffle undoes this.
        processing_class=AutoTokenizer.from_pretrained(policy),
    )
    with tiny.embedded_tokens() as their_passes:
        trainer.train()
    trainer.model.save_pretrained("theirs")
    assert weights.largest_change(weights.saved(policy), weights.saved(result.folder)) > 1e-2
    weights.assert_same(result.folder, "theirs", atol=2e-5)
    ours, theirs = tiny.read_rows(result.folder / "metrics.jsonl")[0], trainer.state.log_history[0]
    assert (ours["loss"], ours["kl"]) == pytest.approx((theirs["loss"], theirs["kl"]), abs=1e-4)
    assert (ours["kl"] > 1) == has_drifted
    assert sum(passes) < sum(their_passes) / 3


def test_kto_learns_held_out_thumbs_and_survives_a_resume(run, policy):
    data = tiny.write_rows(Path("thumbs.jsonl"), thumbs(8))
    keys = weights.trainer_keys(learning_rate=3e-3, max_steps=6, save_steps=3)
    keys += [f"model={policy}", f"data={data}", "batch_size=3", "validation_share=0.25", "lora=default"]
    summary = run("kto", *keys, out="whole").summary
    assert [summary[key] for key in ("rows", "held_out", "liked", "disliked")] == [24, 6, 12, 6]
    assert summary["validation"]["ratings"]["accuracy"]["value"] == 1
    weights.interrupt(shutil.copytree("whole", "cut"), after=3)
    assert run("kto", *keys, out="cut").summary == summary
    weights.assert_same("cut", "whole", atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["kto", "rm"])
def test_two_ranks_under_zero3_take_the_same_steps(run, on_two_ranks, policy, job):
    keys = [*weights.sgd(max_steps=2, learning_rate=0.3), f"model={policy}", "batch_size=3"]
    keys.append(f"data={tiny.write_rows(Path('thumbs.jsonl').resolve(), thumbs(6))}")
    run(job, *keys, out="one")
    on_two_ranks(job, *keys, "deepspeed=zero3", out=Path("two").resolve())
    weights.assert_same("two", "one", atol=5e-5)


def test_kto_takes_pairs_and_ratings_and_counts_what_decides_nothing(run, policy, preferences):
    stars = [{"prompt": f"Q{stars}", "response": "ok", "stars": stars} for stars in (1, 3, 4, 5, 5, 5, 5)]
    rated = tiny.write_rows(Path("stars.jsonl"), stars)
    summary = run("kto", f"data.sources=[{preferences},{rated}]", model=policy).summary
    assert [summary[key] for key in ("rows", "liked", "disliked", "undecided")] == [15, 13, 9, 1]
    assert "desirable_weight=0.2 would balance" in run("kto", model=policy, data=rated).summary["note"]
    assert run("kto", model=policy, data=rated, dry_run=True).summary["plan"]["groups"] == 3
    ranked = tiny.write_rows(Path("list.jsonl"), [{"prompt": "Q", "responses": ["a", "b"], "ranks": [1, 2]}])
    with pytest.raises(UserError, match="data: row 0 is a ranked list"):
        run("kto", model=policy, data=ranked)


def test_a_reward_models_loss_on_thumbs_ratings_and_pairs_together(run, scorer):
    singles = [
        ("P", "yes", "👍", None),
        ("P", "no", "down", None),
        ("P", "no", "down", None),
        ("Q", "so so", None, "3,5"),
    ]
    rows = [
        {"prompt": prompt, "response": text, "thumbs": thumb, "Rating": stars} for prompt, text, thumb, stars in singles
    ]
    files = [
        tiny.write_rows(Path("singles.jsonl"), rows),
        tiny.write_rows(Path("pair.jsonl"), [{"prompt": "R", "chosen": "a", "rejected": "b"}]),
    ]
    keys = (f"data.sources=[{','.join(files)}]", f"model={scorer}")
    result = run("rm", *keys, "rating_scale=[1,5]", "micro_batch_tokens=1")
    plain = served.plain_score(scorer)

    def p(prompt, text):
        return 1 / (1 + exp(-plain([{"role": "user", "content": prompt}, {"role": "assistant", "content": text}])))

    odds = [p("R", text) / (1 - p("R", text)) for text in "ab"]
    by_hand = [log(p("P", "yes")), 2 * log(1 - p("P", "no")), log(odds[0] / sum(odds))]
    by_hand.append(0.625 * log(p("Q", "so so")) + 0.375 * log(1 - p("Q", "so so")))
    assert tiny.read_rows(result.folder / "metrics.jsonl")[0]["loss"] == pytest.approx(-sum(by_hand) / 5, abs=1e-5)
    assert [result.summary[key] for key in ("rows", "pairs", "rated", "duplicates")] == [5, 1, 4, 0]
    for mistake, message in {
        "rating_scale=[4,5]": "row 3 has the rating 3.5",
        "seed=1": "rating_scale: needs a worst",
    }.items():
        with pytest.raises(UserError, match=message):
            run("rm", *keys, mistake)


def test_each_source_has_its_own_scale_and_rows_without_a_rating_are_counted(policy):
    sources = {"signs.csv": [1, -1, ""], "stars.csv": [5, 2, 1]}
    for name, ratings in sources.items():
        voting.write_csv(name, [{"prompt": name, "response": f"r{stars}", "rating": stars} for stars in ratings])
    selection = select(load_recipe("kto", f"model={policy}", "data.sources=[signs.csv,stars.csv]"))
    assert [row.targets[0] for row in selection.train] == [1, 0, 1, 0.25, 0] and selection.counts["unvoted"] == 1
    assert "from -1 to 1 and from 1 to 5" in selection.note


def test_a_reward_model_learns_from_thumbs_alone(run, policy):
    data = tiny.write_rows(Path("thumbs.jsonl"), thumbs(12, varied=False))
    result = run(
        "rm",
        *weights.trainer_keys(learning_rate=3e-3, max_steps=24, save_steps=12),
        model=policy,
        data=data,
        batch_size=3,
        validation_share=0.3,
    )
    ratings = result.summary["validation"]["ratings"]
    assert (ratings["accuracy"]["value"], ratings["rated"]) == (1, 12) and ratings["longer"]["accuracy"]["value"] < 1
    assert "different thumbs or ratings" in (result.folder / "model/README.md").read_text()
    with pytest.raises(UserError, match="Thumbs on single responses are for `rm`, `kto`"):
        run("dpo", model=policy, data=data)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=2, max_size=30))
def test_concordance_counts_every_pair(rows):
    pairs = [(a[0] - b[0]) * (a[1] - b[1]) for a, b in combinations(rows, 2) if a[1] != b[1]]
    estimate = concordance(*np.array(rows, dtype=float).T, range(len(rows)))
    assert estimate["value"] == (pytest.approx(np.mean((np.sign(pairs) + 1) / 2)) if pairs else None)


def test_the_interval_of_a_concordance_covers_the_truth():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        targets = (random.random(120) < 0.3).astype(float)
        estimate = concordance(random.normal(targets), targets, range(120))
        covered.append(estimate["low"] <= 0.76025 <= estimate["high"])  # Φ(1 / √2)
    assert 0.92 <= np.mean(covered) <= 0.98
