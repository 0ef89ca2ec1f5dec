import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from prefloop.stats.bootstrap import Bootstrap, Outcomes, p_of_difference
from prefloop.stats.regression import controlled_win_rate
from prefloop.stats.significance import holm


def ends(estimate):
    return estimate["low"], estimate["high"]


def rate(hits, clusters):
    return Bootstrap(clusters).rate(Outcomes.alike(hits, clusters))


@pytest.mark.parametrize("translations", [1, 8])
def test_intervals_over_200_prompts_cover_an_accuracy_of_0_7(translations):
    random, clusters, covered = np.random.default_rng(0), np.repeat(np.arange(200), translations), 0
    for _ in range(2000):
        low, high = ends(rate(random.random(len(clusters)) < random.beta(1.4, 0.6, 200)[clusters], clusters))
        covered += low <= 0.7 <= high
    print(f"covered in {covered} of 2000 trials")
    assert 0.93 <= covered / 2000 <= 0.97


@pytest.mark.parametrize("n", [300, 20_000])
def test_the_interval_is_scipys_and_translations_that_agree_count_once(n):
    hits = np.random.default_rng(0).random(n) < 0.7
    oracle = stats.bootstrap([hits], np.mean, method="percentile", n_resamples=2000, batch=100, rng=0)
    found = rate(hits, np.arange(n))
    assert ends(found) == pytest.approx(tuple(oracle.confidence_interval), abs=0.25 * oracle.standard_error)
    assert ends(rate(np.tile(hits, 5), np.tile(np.arange(n), 5))) == pytest.approx(ends(found))


@pytest.mark.parametrize(("hits", "n"), [(7, 10), (0, 5), (500, 500), (497, 500)])
def test_a_small_cell_has_wilsons_interval(hits, n):
    assert ends(rate(np.arange(n) < hits, np.arange(n))) == pytest.approx(proportion_confint(hits, n, method="wilson"))


@pytest.mark.parametrize(("n", "lost", "gained"), [(200, 0.1, 0.2), (200, 0.05, 0.05), (25, 0.05, 0.1), (200, 0, 0.01)])
def test_paired_differences_cover_the_truth_and_seldom_invent_one(n, lost, gained):
    random, clusters, covered, significant = np.random.default_rng(0), np.arange(n), 0, 0
    for _ in range(600):
        kind = random.choice(4, n, p=[lost, gained, 0.6, 0.4 - lost - gained])
        after, before = (Outcomes.alike(np.isin(kind, right_kinds), clusters) for right_kinds in ([1, 2], [0, 2]))
        low, high = ends(Bootstrap(clusters).difference(after, before))
        covered += low <= gained - lost <= high
        significant += p_of_difference(after, before) < 0.05
    assert covered / 600 >= 0.93 and (lost != gained or significant / 600 <= 0.05)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holms_correction_is_statsmodels(p_values):
    with np.errstate(divide="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)  # It collects at every call.
        expected = multipletests(p_values, method="holm")[1]
    assert list(holm(dict(enumerate(p_values))).values()) == pytest.approx(expected)


def test_a_controlled_win_rate_is_the_planted_one_at_equal_style():
    random = np.random.default_rng(0)
    s = random.normal(0.2, 0.25, (4000, 1))
    wins = random.random(4000) < expit(-0.4 + 6 * s[:, 0])
    low, high = ends(controlled_win_rate(s, wins, range(4000), np.ones(4000)))
    assert low < expit(-0.4) < high < 0.45 and wins.mean() > 0.6
