import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit
from statsmodels.stats.proportion import proportion_confint

from prefloop.stats.intervals import mean, rate, total
from prefloop.stats.regression import normalised_difference, style_coefficients


def ends(estimate):
    return estimate["low"], estimate["high"]


@pytest.mark.parametrize(("hits", "n"), [(0, 5), (5, 5), (1, 1), (7, 10), (140, 200)])
def test_an_independent_rate_has_wilsons_interval(hits, n):
    estimate = rate(np.arange(n) < hits)
    assert (estimate["value"], estimate["n"]) == (hits / n, n)
    assert ends(estimate) == pytest.approx(proportion_confint(hits, n, method="wilson"), abs=1e-9)


@pytest.mark.parametrize("hits", [14, 20])
def test_translations_that_agree_count_once(hits):
    estimate = rate(np.tile(np.arange(20) < hits, 8), list(range(20)) * 8)
    assert ends(estimate) == pytest.approx(proportion_confint(hits, 20, method="wilson"))


def test_intervals_of_weighted_and_clustered_rates_cover_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        hits = random.random((100, 6)) < random.beta(1.4, 0.6, (100, 1))
        estimate = rate(hits.ravel(), np.repeat(np.arange(100), 6).tolist(), np.repeat(np.arange(100) % 3 + 1, 6))
        covered += estimate["low"] <= 0.7 <= estimate["high"]
    assert 0.93 <= covered / 2000 <= 0.97


def test_a_mean_has_students_interval_over_clusters():
    values = np.random.default_rng(0).normal(size=(9, 4))
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert ends(mean(values.ravel(), np.repeat(np.arange(9), 4).tolist())) == pytest.approx(tuple(expected))
    assert mean([3.0, 5.0], ["a", "a"]) == {"value": 4.0, "low": None, "high": None, "n": 2}


def test_normalised_differences():
    assert normalised_difference([3, 0, 0], [1, 0, 2]).tolist() == [0.5, 0, -1]


def test_planted_style_coefficients_are_recovered_as_statsmodels_does():
    random = np.random.default_rng(0)
    s = random.uniform(-1, 1, (4000, 3)) * [1, 0.2, 0.5]
    x = s / np.sqrt((s**2).mean(0))
    wins = random.random(4000) < expit(x @ [0.8, -0.4, 0])
    oracle = sm.Logit(wins, x).fit(disp=0)
    for estimate, planted, interval in zip(style_coefficients(s, wins), [0.8, -0.4, 0], oracle.conf_int(), strict=True):
        assert estimate["low"] < planted < estimate["high"]
        assert ends(estimate) == pytest.approx(tuple(interval), abs=2e-3)


def test_repeating_each_pair_does_not_narrow_a_style_interval():
    random = np.random.default_rng(1)
    s, wins = random.uniform(-1, 1, (500, 1)), random.random(500) < 0.5
    repeated = style_coefficients(np.tile(s, (5, 1)), np.tile(wins, 5), list(range(500)) * 5)
    assert ends(repeated[0]) == pytest.approx(ends(style_coefficients(s, wins)[0]), abs=2e-3)


def test_a_feature_that_decides_every_pair_is_finite_and_one_that_never_differs_is_unknown():
    s = np.column_stack([np.random.default_rng(0).uniform(-1, 1, 100), np.zeros(100)])
    decisive, absent = style_coefficients(s, s[:, 0] > 0)
    assert 1 < decisive["low"] < decisive["high"] < 30
    assert absent == {"value": None, "low": None, "high": None, "n": 100}


def test_a_weighted_means_error_is_that_of_weighted_least_squares_with_clusters():
    random = np.random.default_rng(0)
    x, weights, clusters = random.normal(size=60), random.uniform(0.1, 2, 60), random.integers(12, size=60)
    fit = sm.WLS(x, np.ones(60), weights).fit(cov_type="cluster", cov_kwds={"groups": clusters}, use_t=True)
    found = mean(x, clusters.tolist(), weights)
    assert [found[key] for key in ("value", "low", "high")] == pytest.approx([fit.params[0], *fit.conf_int()[0]])


def test_a_totals_interval_covers_the_populations_sum_19_times_in_20():
    random = np.random.default_rng(0)
    population = random.gamma(4, size=200)
    found = [total(random.choice(population, 100, replace=False), 200) for _ in range(600)]
    assert 0.92 < np.mean([estimate["low"] < population.sum() < estimate["high"] for estimate in found]) < 0.98
