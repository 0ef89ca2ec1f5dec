"""A benchmark's summary: accuracy in each part of its items, and how the languages differ."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...core.errors import UserError
from ...data.records import one_spelling
from ...data.text.language_names import in_words
from ...stats.bootstrap import Outcomes, p_of_difference
from ...stats.intervals import Estimate
from ...stats.significance import LEVEL, holm
from ...stats.wording import listed, percent, points
from ..summaries import Accuracies, AcrossLanguages, CorrectedDifference, Estimates
from .languages import language_of
from .records import Item, LabelledRow
from .results import Results, labels
from .rules.base import Rule

MOST_GROUPS = 200
NO_VALUE = "none"


def accuracies(items: Sequence[Item], rule: Rule, group_by: Sequence[str] = ()) -> Accuracies:
    results = Results(items, rule)
    counted, failed = results.counted, np.isnan(results.correct)
    truncated = np.array([item["truncated"] for item in items], dtype=float)

    def by_category(part: NDArray) -> Estimates:
        return {name: results.accuracy(part & category) for name, category in results.categories.items()}

    figures: Accuracies = {
        "failures": int(failed.sum()),
        "equal_scores": sum(not item["error"] and len(set(np.array(item["scores"]).flat)) == 1 for item in items),
        "truncated": int(truncated.sum()),
        "overall": results.accuracy(counted),
        "categories": by_category(counted),
        "languages": {code: results.accuracy(language) for code, language in results.languages.items()},
        "cells": {code: by_category(language) for code, language in results.languages.items()},
        "truncated_share": {
            code: results.bootstrap.rate(Outcomes.alike(truncated[language], results.cluster[language]))
            for code, language in results.languages.items()
        },
    }
    if difficulty := _by_difficulty(results):
        figures["difficulty"] = difficulty
    if results.translation.any():
        subsets = results.by(results.subset, results.translation)
        figures["translation"] = {"overall": results.accuracy(results.translation), "subsets": subsets}
    if failed.any() and (credit := rule.failure_credit):
        figures[credit.key] = results.accuracy(counted, np.where(failed, credit.earns, results.correct))
    if len(results.languages) > 1:
        figures = {**figures, **_across_languages(results), **_against_english(results)}
    if group_by:
        figures["by"] = by_columns(results, group_by)
    if rule.title:
        missing = rule.missing([item for item, counts in zip(items, counted, strict=True) if counts])
        figures["comparable"] = not missing
        if missing:
            note = f"not comparable. This is not the whole of {rule.title} ({'; '.join(missing)})"
            figures["note"] = f"{note}, so do not compare it with published scores."
    return figures


def by_columns(results: Results, columns: Sequence[str]) -> dict[str, Estimates]:
    """The accuracy for each value of each of these columns."""
    return {name: results.by(np.array(_column(results.items, name)), results.counted) for name in columns}


def check_columns(rows: Sequence[LabelledRow], columns: Sequence[str]) -> None:
    """Refuse a column to group by that no row has, or that has too many values."""
    for name in columns:
        if (values := set(_column(rows, name))) == {NO_VALUE}:
            known = sorted({column for row in rows for column in row.get("columns", ())} | {"language", "category"})
            raise UserError(f"no row has a short value in `{name}`. There are {', '.join(known)}", key="group_by")
        if len(values) > MOST_GROUPS:
            raise UserError(
                f"`{name}` has {len(values):,} values, and at most {MOST_GROUPS} can be shown", key="group_by"
            )


def corrected_differences(
    results: Results, sides: dict[str, tuple[Outcomes, Outcomes]]
) -> dict[str, CorrectedDifference]:
    """For each name, its first side less its second, with Holm's correction across all names."""
    p_values = {name: p_of_difference(*both) for name, both in sides.items()}
    return {
        name: {"difference": results.bootstrap.difference(*sides[name]), "p": p_values[name], "p_holm": adjusted}
        for name, adjusted in holm(p_values).items()
    }


def beyond_chance(differences: dict[str, CorrectedDifference], sign: int) -> str:
    """List, in words and the largest first, the languages whose difference has this sign beyond chance."""
    sizes = {}
    for name, tested in differences.items():
        size = sign * (tested["difference"]["value"] or 0)
        if size > 0 and tested["p_holm"] < LEVEL:
            sizes[name] = size
    return listed(
        [f"{in_words(name)} by {100 * sizes[name]:.1f}" for name in sorted(sizes, key=lambda name: -sizes[name])]
    )


def in_sentences(figures: Accuracies) -> Iterator[str]:
    languages = {in_words(code): accuracy for code, accuracy in figures["languages"].items()}
    for noun, parts in {"language": languages, "category": figures["categories"]}.items():
        values = {name: accuracy["value"] for name, accuracy in parts.items() if accuracy["value"] is not None}
        if len(values) > 1:
            worst, *_, best = sorted(values, key=values.__getitem__)
            if values[worst] < values[best]:
                yield (
                    f"By {noun}, accuracy runs from {percent(parts[worst])} in {worst} "
                    f"to {percent(parts[best])} in {best}."
                )
    if (drop := figures.get("drop_from_english")) and drop["overall"]["n"]:
        yield f"From English to the other languages, it changes by {points(drop['overall'], -1)}."
        if worse := beyond_chance(drop["languages"], 1):
            yield f"It is worse than in English, beyond chance, in {worse} points."
        if better := beyond_chance(drop["languages"], -1):
            yield f"It is better than in English, beyond chance, in {better} points."
        if not worse and not better:
            yield "No single language differs from English beyond chance."
    if levels := figures.get("difficulty"):
        yield (
            f"It wins {percent(levels['easy'])} of the pairs whose right answer is the finer in style, "
            f"and {percent(levels['hard'])} of those whose wrong answer is."
        )


def _column(rows: Sequence[LabelledRow], name: str) -> list[str]:
    """Each row's value in a column, however the column's name was typed."""
    values = []
    for row in rows:
        columns = {key: row[key] for key in ("id", "language", "category", "subset")} | row.get("columns", {})
        by_plain_name = {key.strip().lower(): value for key, value in columns.items()}
        values.append(str(by_plain_name.get(name.strip().lower(), "")).strip() or NO_VALUE)
    return one_spelling(values)


def _by_difficulty(results: Results) -> Estimates:
    shares = [item.get("difficulty", {}) for item in results.items]
    by_level = {}
    for level in next(filter(None, shares), ()):
        by_level[level] = results.accuracy(results.counted, np.array([won.get(level) for won in shares], dtype=float))
    return by_level


def _across_languages(results: Results) -> AcrossLanguages:
    """The variance of the languages' accuracies, and the accuracy of each group of languages."""
    figures: AcrossLanguages = {}
    languages = [results.outcomes(language & results.counted) for language in results.languages.values()]
    languages = [outcomes for outcomes in languages if len(outcomes.values)]
    if len(languages) > 1:
        in_percent = [outcomes._replace(values=100 * outcomes.values) for outcomes in languages]
        figures["variance_across_languages"] = results.bootstrap.variance(in_percent)
    known = {code: language_of(code) for code in labels(results.language)}
    if any(known.values()):
        groups = figures["language_groups"] = {}
        for trait in ("resource_class", "script", "family"):
            names = [str(getattr(known[item["language"]], trait, "unknown")) for item in results.items]
            groups[trait] = results.by(np.array(names), results.counted)
    return figures


def _against_english(results: Results) -> AcrossLanguages:
    """Compare each language with English on the items that both have.

    Where those are under half of its items, a multilingual benchmark compares the whole scores, and others nothing.
    """
    english, sides, kappas = results.english, {}, {}
    if not english.any():
        return {}
    originals, places = results.places(english, "subset"), np.arange(len(english))
    all_english, all_translated = np.zeros((2, len(english)), dtype=bool)
    for code, language in results.languages.items():
        original, translated = results.shared(originals, results.places(language, "subset"))
        is_paired = 2 * len(translated) >= language.sum()
        if (language & english).any() or not (is_paired or results.rule.languages):
            continue
        english_part = np.isin(places, original) if is_paired else english
        translated_part = np.isin(places, translated) if is_paired else language
        all_english |= english_part
        all_translated |= translated_part
        sides[code] = results.outcomes(english_part), results.outcomes(translated_part)
        decisions = results.correct[original] > 0.5, results.correct[translated] > 0.5
        kappas[code] = results.bootstrap.kappa(*decisions, results.cluster[original])
    if not sides:
        return {}

    def drop(part: NDArray) -> Estimate:
        return results.bootstrap.difference(
            results.outcomes(all_english & part), results.outcomes(all_translated & part)
        )

    return {
        "drop_from_english": {
            "overall": drop(results.main),
            "categories": {name: drop(category) for name, category in results.categories.items()},
            "languages": corrected_differences(results, sides),
        },
        "kappa_with_english": kappas,
    }
