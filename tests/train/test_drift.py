import numpy as np
import pytest
from scipy import stats

from prefloop.train.callbacks.drift import DriftLimits, History

PROMPTS = 100


def history_of(random, *shifts, clusters=range(PROMPTS)):
    """A first measurement, and one for each set of shifts. Prompts differ far more than a prompt's samples do."""
    levels = {"reward": 0, "second_reward": 0, "length": 100, "markdown": 20}
    means = {name: level + 5 * random.normal(size=PROMPTS) for name, level in levels.items()}
    history = History(list(clusters), DriftLimits(), len(shifts))
    for step, shift in enumerate([{}, *shifts]):
        history.steps[step] = {name: x + shift.get(name, 0) + random.normal(size=PROMPTS) for name, x in means.items()}
        history.steps[step]["same_language"] = 1.0 * (np.arange(PROMPTS) >= shift.get("foreign", 0))
    return history


def kinds(history, step):
    return [warning["kind"] for warning in history.warnings(step)]


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        ({"reward": 2, "second_reward": -1}, ["rewards_diverge"]),
        ({"reward": 2, "second_reward": 1}, []),
        ({"reward": -2, "second_reward": -1}, []),
        ({"length": 25}, ["length"]),
        ({"length": -25}, ["length"]),
        ({"length": 15}, []),
        ({"markdown": 2}, ["markdown"]),
        ({"markdown": 0.5}, []),
        ({"foreign": 20}, ["language"]),
        ({"foreign": 4}, []),
    ],
)
def test_each_warning_comes_past_its_limit_only(shift, expected):
    assert kinds(history_of(np.random.default_rng(0), shift), 1) == expected


def test_a_second_reward_that_falls_from_its_peak_is_noticed_while_it_is_above_the_start():
    history = history_of(np.random.default_rng(0), {"reward": 2, "second_reward": 3}, {"reward": 4, "second_reward": 1})
    assert kinds(history, 1) == [] and history.warnings(2)[0]["message"].startswith("since step 1, the training")


def test_a_healthy_run_of_many_measurements_seldom_gets_a_warning():
    random = np.random.default_rng(0)
    runs = [history_of(random, *({"reward": step} for step in range(1, 9))) for _ in range(40)]
    assert sum(any(kinds(history, step) for step in history.steps) for history in runs) <= 3


def test_changes_are_paired_and_prompts_on_one_document_count_as_one():
    history = history_of(np.random.default_rng(0), {"reward": 1})
    history.steps[1]["reward"][0] = np.nan
    paired = stats.ttest_rel(history.steps[1]["reward"][1:], history.steps[0]["reward"][1:]).confidence_interval()
    change = history.figures(1)["change"]["reward"]
    assert (change["low"], change["high"], change["n"]) == pytest.approx((*paired, 99))
    assert kinds(history_of(np.random.default_rng(0), {"length": 50}, clusters=[0] * PROMPTS), 1) == []
