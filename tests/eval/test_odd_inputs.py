"""Inputs that once gave a false finding, or took without bound."""

from pathlib import Path

import numpy as np
import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.data.text import style_features
from prefloop.eval.styles.restyling import restyled
from prefloop.stats.bootstrap import Bootstrap, Outcomes
from prefloop.stats.rounding import differences


def pairs_of_many_lengths(**columns):
    lengths = np.random.default_rng(0).integers(1, 40, (150, 2))
    rows = [{"prompt": f"p{n}", "chosen": "a " * a, "rejected": "b " * b} for n, (a, b) in enumerate(lengths)]
    rows = [row | {name: f"{value}{n}" for name, value in columns.items()} for n, row in enumerate(rows * 2)]
    return tiny.write_rows(Path("rows.jsonl"), rows)


@pytest.mark.parametrize(("step", "bias"), [(2**-52, None), (2**-23, None), (1e-3, "length")])
def test_a_reward_that_is_constant_but_for_its_last_bit_has_no_bias(run, function_reward, step, bias):
    reward = function_reward(f"1 + {step} * (len(r) > 40)")
    assert run("style", *reward, "probes=5", data=pairs_of_many_lengths()).summary["reward_bias"] == bias


def test_only_rounding_is_taken_for_no_difference():
    first, second = np.array([0.1 + 0.2, 1e9 + 1, 2e-30, np.nan]), np.array([0.3, 1e9, 1e-30, 0])
    np.testing.assert_equal(differences(first, second), [0, 1, 1e-30, np.nan])


def test_a_mix_does_not_blow_up_a_last_bit(run, function_reward):
    _, target = function_reward("0.1 + 0.2 if 'a' in r else 0.3")
    keys = ["reward=mix", "reward.normalise=group", "reward.parts.a=function", target.replace(".", ".parts.a.", 1)]
    scores = tiny.read_rows(run("score", *keys, data=pairs_of_many_lengths()).folder / "scores.jsonl")
    assert {score for row in scores for score in row["scores"]} == {0}


@pytest.mark.parametrize(("languages", "spread"), [(23, 0), (3, 0), (8, 0.15)])
def test_the_interval_of_the_variance_across_languages_holds_the_true_one(languages, spread):
    random, rows, trials = np.random.default_rng(0), 60, 60
    accuracies = 0.7 + spread * np.linspace(-1, 1, languages)
    clusters = np.arange(languages * rows).reshape(languages, rows)
    bootstrap, missed, above_zero = Bootstrap(clusters.ravel()), 0, 0
    for _ in range(trials):
        wins = random.random((languages, rows)) < accuracies[:, None]
        found = bootstrap.variance(list(map(Outcomes.alike, wins, clusters)))
        missed += not found["low"] <= round(np.var(accuracies, ddof=1), 12) <= found["high"]
        above_zero += found["low"] > 0
    assert missed <= 0.1 * trials and (above_zero > 0.8 * trials or not spread)


def test_languages_with_one_row_each_give_the_variance_no_interval(run, function_reward):
    rows = [
        {"prompt": code, "chosen": "a" * n, "rejected": "b", "language": code} for n, code in [(1, "de"), (2, "th")]
    ]
    summary = run("bench", *function_reward("len(r)"), data=tiny.write_rows(Path("rows.jsonl"), rows)).summary
    assert summary["variance_across_languages"] == {"value": 5000, "low": None, "high": None, "n": 2}


def test_a_source_for_each_row_makes_no_categories(run, function_reward):
    keys = ["bench", *function_reward("len(r)"), f"data={pairs_of_many_lengths(source='page ')}"]
    summary = run(*keys).summary
    assert list(summary["categories"]) == ["all"] and "300 categories" in summary["note"]
    with pytest.raises(UserError, match="the limit is 200"):
        run(*keys, benchmark="m_rewardbench")


def test_a_text_of_very_many_brackets_is_not_tried_for_links(monkeypatch):
    text = "**Bold**, and then " + "[" * 50_000
    monkeypatch.setattr(style_features, "MARKDOWN", None)
    assert style_features.style_features(text)["bold"] == 1
    assert "markdown_stripped" in dict(restyled(text))
