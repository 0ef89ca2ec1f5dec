"""How far each rater can be trusted, judged by the other raters alone."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

# A rater of whom nothing is known counts as one who was right in 6 votes of 8.
PRIOR_RIGHT, PRIOR_VOTES = 6, 8
MOST_ROUNDS, SETTLED = 500, 1e-6


def rater_log_odds(pair: NDArray, rater: NDArray, side: NDArray) -> NDArray:
    """[raters]: the log-odds that a rater's vote is right, and 0 for one who does no better than a coin.

    The arguments are [votes]: pairs and raters are numbered from 0, and `side` is 1, -1, or 0 for a tie. This is Dawid
    and Skene's model with one accuracy for each rater, fitted by expectation maximisation.
    """
    raters = rater.max() + 1
    telling = (side != 0) & (np.bincount(pair, side != 0)[pair] > 1)
    pair, rater, side = pair[telling], rater[telling], side[telling]
    votes = np.bincount(rater, minlength=raters) + PRIOR_VOTES
    log_odds = np.full(raters, logit(PRIOR_RIGHT / PRIOR_VOTES))
    for _ in range(MOST_ROUNDS):
        is_right = expit(side * np.bincount(pair, side * log_odds[rater])[pair])
        before, log_odds = log_odds, logit((np.bincount(rater, is_right, raters) + PRIOR_RIGHT) / votes)
        if np.abs(log_odds - before).max() < SETTLED:
            break
    return log_odds.clip(0)
