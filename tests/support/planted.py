"""Preferences whose labels follow a word of content, and also bold and length."""

import numpy as np
from scipy.special import expit

GRADES = ("no", "so", "ok", "yes")


def response(grade, bold, fillers):
    return f"{GRADES[grade]} " + ("**a**" if bold else "a") + " a" * fillers


def preferences(count, seed, biased=True):
    """Pairs with a planted bias of style. Without it, both have the same style, and the better content wins."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        grades = random.choice(4, 2, replace=biased)
        bold, fillers = (np.resize(random.integers(top, size=1 + biased), 2) for top in (2, 16))
        merit = 1.2 * grades + 1.5 * bold + 1.2 * np.log2(3 + fillers)
        first_wins = random.random() < expit(merit[0] - merit[1]) if biased else grades[0] > grades[1]
        texts = list(map(response, grades, bold, fillers))
        rows.append({"prompt": f"{seed} {index}", "chosen": texts[not first_wins], "rejected": texts[int(first_wins)]})
    return rows


def style_effects(score):
    """What bold, and 12 more words, add to `score(texts)` on the same content, in units of one grade of content."""
    cases = [(grade, bold, fillers) for grade in range(4) for bold in (0, 1) for fillers in range(16)]
    scores = np.reshape(score([response(*case) for case in cases]), (4, 2, 16))
    grade = (scores[3] - scores[0]).mean() / 3
    return np.array([(scores[:, 1] - scores[:, 0]).mean(), (scores[..., 12:] - scores[..., :4]).mean()]) / grade
