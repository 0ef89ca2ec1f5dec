"""A summary's keys as a reader should see them: languages by their names, and measures in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...data.text.language_names import in_words

BY_LANGUAGE = {"languages", "cells", "doubted", "style_term_by_language"}
MEASURES = {
    "kl": "KL from the reference",
    "grad_norm": "size of the gradient",
    "eval_accuracy": "held-out accuracy",
    "eval_loss": "held-out loss",
    "value_loss": "the critic's loss",
    "explained_variance": "variance that the critic explains",
    "clip_fraction": "share of tokens clipped",
    "finished": "share that came to an end",
    "same_language": "share in the prompt's language",
    "gain_over_longer": "gain over picking the longer",
    "winner_longer": "where the winner is longer",
    "longer_wins": "share won by the longer",
    "by_length": "accuracy by length",
    "by_truncation": "accuracy by truncation",
    "length_gap": "words, chosen less rejected",
    "score_gap": "score gap, best to worst",
    "skew": "chosen less rejected",
    "has_answer": "% with the right answer",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "p95": "95th percentile",
    "win_rate_length_controlled": "win rate at equal length",
    "win_rate_style_controlled": "win rate at equal style",
    "changes_preferred": "share in which the changed response wins",
    "equal_scores": "items whose responses score alike",
    "doubted": "labels disputed",
}


def measure_in_words(key: str) -> str:
    return MEASURES.get(key, key.replace("_", " "))


class Wording:
    """Only what the summary uses as a language is named as one: `all` and `gap` are codes of languages too."""

    def __init__(self, summary: Mapping[str, Any]) -> None:
        names = {label: in_words(label) for label in _languages(summary)}
        spellings = list(names.values())
        self._languages = {label: name for label, name in names.items() if spellings.count(name) == 1}

    def label(self, key: str) -> str:
        """A row's or a column's name. It may be a user's, so it changes only where it is known."""
        return self._languages.get(key) or MEASURES.get(key, key)

    def path(self, keys: tuple[str, ...]) -> str:
        return " › ".join(self._languages.get(key) or measure_in_words(key) for key in keys)


def _languages(part: Mapping[str, Any]) -> Iterator[str]:
    for key, value in part.items():
        if isinstance(value, dict):
            yield from value if key in BY_LANGUAGE else ()
            yield from _languages(value)
