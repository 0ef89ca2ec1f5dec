"""What the best of n draws is worth, for every n, from one set of N draws."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import comb


def chances_of_winning(scores: NDArray, draws: int, n: int) -> NDArray:
    """[scores]: the probability that each is the highest of n of the `draws`, taken without replacement.

    The i-th lowest of N wins in C(i − 1, n − 1) of the C(N, n) choices, and equal scores share alike. Draws beyond the
    scores were of no use. They lose to all, and a choice of them alone does not count.
    """
    _, level, counts = np.unique(scores, return_inverse=True, return_counts=True)
    up_to = draws - len(scores) + np.cumsum(counts)
    choices = [comb(int(top), min(n, draws), exact=True) for top in (up_to[0] - counts[0], *up_to)]
    shares = np.diff([choice / choices[-1] for choice in choices])  # Python's integers do not overflow.
    return (shares / shares.sum() / counts)[level]
