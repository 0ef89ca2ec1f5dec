"""The style regression: P(a beats b) = σ(w · s(a, b) + u · quality)."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from .intervals import Estimate, Z, cluster_codes, unknown

# A weak normal prior keeps a coefficient finite when one feature decides every pair, as with a length reward.
PRIOR_SD = 5.0


def normalised_difference(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """(f_a − f_b) / (f_a + f_b), and 0 where neither response has the feature."""
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    return np.divide(a - b, a + b, out=np.zeros_like(a), where=a + b > 0)


def style_coefficients(
    s: ArrayLike, wins: ArrayLike, clusters: Sequence[Hashable] | None = None, quality: ArrayLike | None = None
) -> list[Estimate]:
    """Each style feature's log-odds per standard deviation.

    Args:
        s: [pairs, features], normalised differences between responses a and b.
        wins: [pairs], 1 where a wins, 0 where b does and 0.5 for a tie.
        clusters: [pairs], equal for pairs that are not independent.
        quality: [pairs], a's known advantage over b, held fixed.

    Which response is called a is arbitrary, so there is no intercept and deviations are measured about zero. A
    feature that never differs has no estimate.
    """
    s, y = np.asarray(s, dtype=float), np.asarray(wins, dtype=float)
    estimates = [unknown(len(y)) for _ in range(s.shape[1])]
    varying = np.flatnonzero(s.any(axis=0))
    if not len(varying):
        return estimates
    x = (s / deviations(s))[:, varying]
    if quality is not None:
        x = np.column_stack([x, np.asarray(quality, dtype=float)])
    w, errors = _logistic(x, y, cluster_codes(clusters, len(y)), np.ones(len(y)))
    for feature, value, error in zip(varying, w.tolist(), errors.tolist(), strict=False):
        estimates[feature] = Estimate(value=value, low=value - Z * error, high=value + Z * error, n=len(y))
    return estimates


def controlled_win_rate(s: ArrayLike, wins: ArrayLike, clusters: Sequence[Hashable], weights: ArrayLike) -> Estimate:
    """How often a would beat b if they did not differ in style: the fit of σ(u + w · s), at s = 0.

    `s` and `wins` are as for `style_coefficients`, but a is always the same side. `weights` is [pairs].
    """
    y, weights = np.asarray(wins, dtype=float), np.asarray(weights, dtype=float)
    if not len(y):
        return unknown()
    x = np.column_stack([np.ones(len(y)), s / deviations(np.asarray(s, dtype=float))])
    # Scaled to sum to the number of equally weighted pairs that would tell as much.
    w, errors = _logistic(x, y, cluster_codes(clusters, len(y)), weights * weights.sum() / (weights @ weights))
    value, low, high = expit(w[0] + Z * errors[0] * np.array([0, -1, 1])).tolist()
    return Estimate(value=value, low=low, high=high, n=len(y))


def deviations(s: NDArray) -> NDArray:
    """Each feature's deviation about zero, or 1 where it never differs."""
    return np.where(s.any(axis=0), np.sqrt(np.sum(s**2, axis=0) / max(1, len(s))), 1)


def style_slopes(s: NDArray, margins: NDArray, imagined: NDArray | float = 1) -> NDArray:
    """[features]: by least squares, what a unit of each adds to a reward's margin. `s` is [pairs, features].

    More pairs are `imagined` for each feature, in which it has no effect, so that a rare one gets no wild slope.
    """
    return np.linalg.solve(s.T @ s + imagined * np.eye(s.shape[1]), s.T @ margins)


def winning_log_odds(
    s: NDArray,
    weights: NDArray,
    known: NDArray | float = 0,
    prior_sd: NDArray | float = PRIOR_SD,
    sums: NDArray | None = None,
) -> tuple[NDArray, NDArray]:
    """The w of σ(known + w · s) and half the width of its interval, from [pairs, features] whose first response won.

    With `sums`, [any, features], the intervals are those of `sums @ w`.
    """
    w, errors = _logistic(s, np.ones(len(s)), np.arange(len(s)), weights, known, prior_sd, sums)
    return w, Z * errors


def _logistic(
    x: NDArray,
    y: NDArray,
    codes: NDArray,
    weights: NDArray,
    offset: NDArray | float = 0,
    prior_sd: NDArray | float = PRIOR_SD,
    sums: NDArray | None = None,
) -> tuple[NDArray, NDArray]:
    """The posterior mode, and the larger of the model-based and the cluster-robust standard errors."""
    precision = prior_sd**-2

    def objective(w: NDArray) -> tuple[float, NDArray]:
        z = x @ w + offset
        loss = -weights @ (y * log_expit(z) + (1 - y) * log_expit(-z)) + (precision * w) @ w / 2
        return float(loss), x.T @ (weights * (expit(z) - y)) + precision * w

    def hessian(w: NDArray) -> NDArray:
        p = expit(x @ w + offset)
        return (x.T * (weights * p * (1 - p))) @ x + precision * np.eye(len(w))

    w = minimize(objective, np.zeros(x.shape[1]), jac=True, hess=hessian, method="trust-exact").x
    covariance = np.linalg.inv(hessian(w))
    gradients = np.zeros((codes.max() + 1, len(w)))
    np.add.at(gradients, codes, x * (weights * (y - expit(x @ w + offset)))[:, None])
    robust = covariance @ gradients.T @ gradients @ covariance
    if sums is not None:
        covariance, robust = sums @ covariance @ sums.T, sums @ robust @ sums.T
    return w, np.sqrt(np.maximum(np.diag(covariance), np.diag(robust)))
