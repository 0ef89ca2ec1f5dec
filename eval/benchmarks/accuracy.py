"""A benchmark's summary: accuracy in each part of its items, and how the languages differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import UserError
from ...data.records import one_spelling
from ...stats.bootstrap import Outcomes, p_of_difference, percentiles
from ...stats.intervals import Estimate
from ...stats.significance import LEVEL, holm
from ..wording import listed, percent, points
from .languages import language_of
from .results import Results, labels
from .rules import Item, Rule

MOST_GROUPS = 200
NO_VALUE = "none"


def summarise(items: Sequence[Item], rule: Rule, group_by: Sequence[str] = ()) -> dict[str, Any]:
    results = Results(items, rule)
    counted, failed = results.counted, np.isnan(results.correct)
    truncated = np.array([item["truncated"] for item in items], dtype=float)
    summary: dict[str, Any] = {
        "failures": int(failed.sum()),
        "equal_scores": sum(not item["error"] and len(set(np.ravel(item["scores"]))) == 1 for item in items),
        "truncated": int(truncated.sum()),
        "overall": results.accuracy(counted),
        "categories": {name: results.accuracy(counted & own) for name, own in results.categories.items()},
        "languages": {code: results.accuracy(own) for code, own in results.languages.items()},
        "cells": {
            code: {name: results.accuracy(own & category) for name, category in results.categories.items()}
            for code, own in results.languages.items()
        },
        "truncated_share": {
            code: results.bootstrap.rate(Outcomes.alike(truncated[own], results.cluster[own]))
            for code, own in results.languages.items()
        },
    }
    if names := next((item["difficulty"] for item in items if "difficulty" in item), None):
        columns = {name: [item.get("difficulty", {}).get(name) for item in items] for name in names}
        summary["difficulty"] = {name: results.accuracy(counted, np.array(own, float)) for name, own in columns.items()}
    if results.translation.any():
        subsets = results.by(results.subset, results.translation)
        summary["translation"] = {"overall": results.accuracy(results.translation), "subsets": subsets}
    if failed.any() and rule.failure_earns:
        word, earned = rule.failure_earns
        summary[f"overall_with_failures_as_{word}"] = results.accuracy(
            counted, np.where(failed, earned, results.correct)
        )
    if len(results.languages) > 1:
        summary |= _across_languages(results) | _against_english(results)
    summary |= {"by": grouped(results, group_by)} if group_by else {}
    if rule.title:
        missing = rule.missing([item for item, counts in zip(items, counted, strict=True) if counts])
        summary["comparable"] = not missing
        if missing:
            note = f"not comparable. This is not the whole of {rule.title} ({'; '.join(missing)})"
            summary["note"] = f"{note}, so do not compare it with published scores."
    return summary | {"findings": list(_sentences(summary))}


def grouped(results: Results, columns: Sequence[str]) -> dict[str, dict[str, Estimate]]:
    return {name: results.by(np.array(_column(results.items, name)), results.counted) for name in columns}


def check_columns(items: Sequence[Item], columns: Sequence[str]) -> None:
    for name in columns:
        if (values := set(_column(items, name))) == {NO_VALUE}:
            known = sorted({own for item in items for own in item.get("columns", ())} | {"language", "category"})
            raise UserError(f"no row has a short value in `{name}`. There are {', '.join(known)}", key="group_by")
        if len(values) > MOST_GROUPS:
            raise UserError(
                f"`{name}` has {len(values):,} values, and at most {MOST_GROUPS} can be shown", key="group_by"
            )


def tested(results: Results, couples: dict[str, tuple[Outcomes, Outcomes]]) -> dict[str, dict[str, Any]]:
    """The first less the second of each couple, with Holm's correction across all of them."""
    p_values = {name: p_of_difference(*couple) for name, couple in couples.items()}
    return {
        name: {"difference": results.bootstrap.difference(*couples[name]), "p": p_values[name], "p_holm": adjusted}
        for name, adjusted in holm(p_values).items()
    }


def differing(tests: dict[str, dict[str, Any]], sign: int) -> str:
    """Those of `tested` that are beyond chance in this direction, the largest first."""
    found = {name: sign * own["difference"]["value"] for name, own in tests.items() if own["p_holm"] < LEVEL}
    largest = sorted((name for name in found if found[name] > 0), key=lambda name: -found[name])
    return listed([f"{name} by {100 * found[name]:.1f}" for name in largest])


def _column(items: Sequence[Item], name: str) -> list[str]:
    def value(item: Item) -> Any:
        own = {key: item[key] for key in ("id", "language", "category", "subset")} | item.get("columns", {})
        return {key.strip().lower(): value for key, value in own.items()}.get(name.strip().lower(), "")

    return one_spelling([str(value(item)).strip() or NO_VALUE for item in items])


def _across_languages(results: Results) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    each = [results.outcomes(own & results.counted) for own in results.languages.values()]
    if len(each := [own for own in each if len(own.values)]) > 1:
        variance = float(np.var([100 * own.mean for own in each], ddof=1))
        draws = np.var([100 * results.bootstrap.draws(own) for own in each], axis=0, ddof=1)
        # A draw adds its own noise to the languages' differences, which would lift the whole interval.
        if len(draws := draws[~np.isnan(draws)]):
            centred = (draws - draws.mean() + variance).clip(0)
            summary["variance_across_languages"] = percentiles(variance, centred, len(each))
    known = {code: language_of(code) for code in labels(results.language)}
    if any(known.values()):
        summary["language_groups"] = {
            trait: results.by(_traits(results, known, trait), results.counted)
            for trait in ("resource_class", "script", "family")
        }
    return summary


def _traits(results: Results, known: dict[str, Any], trait: str) -> NDArray:
    return np.array([str(getattr(known[item["language"]], trait, "unknown")) for item in results.items])


def _against_english(results: Results) -> dict[str, Any]:
    """On the items that a language shares with English. With under half shared, only M-RewardBench goes on."""
    english, drops, kappas = results.english, {}, {}
    if not english.any():
        return {}
    originals, places = results.places(english, "subset"), np.arange(len(english))
    sides = np.zeros((2, len(english)), dtype=bool)
    for code, own in results.languages.items():
        ours, theirs = results.shared(originals, results.places(own, "subset"))
        is_paired = 2 * len(theirs) >= own.sum()
        if not (own & english).any() and (is_paired or results.rule.languages):
            parts = [np.isin(places, ours), np.isin(places, theirs)] if is_paired else [english, own]
            sides |= parts
            drops[code] = results.outcomes(parts[0]), results.outcomes(parts[1])
            decisions = results.correct[ours] > 0.5, results.correct[theirs] > 0.5
            kappas[code] = results.bootstrap.kappa(*decisions, results.cluster[ours])
    if not drops:
        return {}

    def drop(part: NDArray) -> Estimate:
        return results.bootstrap.difference(results.outcomes(sides[0] & part), results.outcomes(sides[1] & part))

    figures = {"overall": drop(results.main), "categories": {k: drop(own) for k, own in results.categories.items()}}
    return {"drop_from_english": figures | {"languages": tested(results, drops)}, "kappa_with_english": kappas}


def _sentences(summary: dict[str, Any]) -> Iterator[str]:
    for noun, key in {"language": "languages", "category": "categories"}.items():
        if len(known := {name: own for name, own in summary[key].items() if own["n"]}) > 1:
            worst, *_, best = sorted(known, key=lambda name: known[name]["value"])
            if known[worst]["value"] < known[best]["value"]:
                yield (
                    f"By {noun}, accuracy runs from {percent(known[worst])} in {worst} "
                    f"to {percent(known[best])} in {best}."
                )
    if (drop := summary.get("drop_from_english")) and drop["overall"]["n"]:
        yield f"From English to the other languages, it changes by {points(drop['overall'], -1)}."
        worse, better = (differing(drop["languages"], sign) for sign in (1, -1))
        yield from [f"It is worse than in English, beyond chance, in {worse} points."] if worse else []
        yield from [f"It is better than in English, beyond chance, in {better} points."] if better else []
        yield from [] if worse or better else ["No single language differs from English beyond chance."]
    if levels := summary.get("difficulty"):
        yield (
            f"It wins {percent(levels['easy'])} of the pairs whose right answer is the finer in style, "
            f"and {percent(levels['hard'])} of those whose wrong answer is."
        )
