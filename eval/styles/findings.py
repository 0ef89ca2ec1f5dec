"""What a style analysis found, in plain sentences. It makes hundreds of estimates, so each must survive Holm's test."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ...data.text.style_features import FEATURES
from ...stats.intervals import Estimate
from ...stats.significance import holm, p_value
from ..wording import figure, listed, percent

# The chance of any false finding is 5%, of which the many estimates by language get the smaller part.
LEVEL_OVERALL, LEVEL_BY_LANGUAGE = 0.04, 0.01
SMALLEST_EFFECT = 0.05  # In typical margins. An exact reward moves with every character, which is no finding.
NOUNS = {
    "length": "words", "headings": "headings", "bold": "bold spans", "lists": "list items", "tables": "tables",
    "code_blocks": "code blocks", "emoji": "emoji",
}  # fmt: skip
ACTIONS = {
    "padded": "Repeating half of a response",
    "heading_added": "Making the first sentence a heading",
    "bold_added": "Setting sentences in bold",
    "list_added": "Making a list of the sentences",
    "emoji_added": "Adding emoji",
    "markdown_stripped": "Stripping the markdown",
}

Path = tuple[str, ...]
Found = dict[Path, Estimate]
Tested = tuple[Estimate, float | None]  # With its p-value.


def conclusions(summary: dict[str, Any]) -> dict[str, Any]:
    """The `findings`, and with a reward its `reward_bias`: the feature that it weighs most, if any is beyond chance."""
    overall = _beyond_chance(dict(_tested(summary)), LEVEL_OVERALL)
    each = {(code, *path): own for code, part in summary.get("languages", {}).items() for path, own in _tested(part)}
    by_language = _beyond_chance(each, LEVEL_BY_LANGUAGE)

    def said(*part: str) -> list[str]:
        paths = dict.fromkeys([*_strongest_first(overall), *(path[1:] for path in by_language)])
        lines = []
        for path in (path for path in paths if path[: len(part)] == part):
            found = {key[0]: own for key, own in by_language.items() if key[1:] == path}
            sign = _sign(overall[path]) if path in overall else 0
            if sign:
                alike = listed([code for code, own in found.items() if _sign(own) == sign])
                lines.append(_claim(path, overall[path], summary) + (f" This shows in {alike}." if alike else ""))
            lines += [
                f"In {code}: {_claim(path, own, summary['languages'][code])}"
                for code, own in found.items()
                if _sign(own) != sign
            ]
        return lines

    lines, result = said("data") or ["The labels show no taste in length or markdown beyond chance."], {}
    if "reward" in summary:
        result["reward_bias"] = next((path[1] for path in _strongest_first(overall) if path[0] == "reward"), None)
        lines += [f"The reward's strongest bias is {result['reward_bias']}."] if result["reward_bias"] else []
        tastes = said("reward") + said("reward_accuracy") + said("changes")
        lines += tastes or ["The reward shows no taste in length or markdown beyond the labels' and chance."]
    for name, policy in summary.get("policies", {}).items():
        if "change" in policy:
            drifts = said("policies", name, "change")
            # A policy that does not follow the data's skew differs from it too, and that is no finding.
            drifts += [_claim(path, own, summary) for path, own in overall.items() if _overshoots(path, name, overall)]
            lines += drifts or [f"{name} does not differ from the baseline in length or markdown beyond chance."]
    return result | {"findings": lines}


def _tested(part: dict[str, Any]) -> Iterator[tuple[Path, Tested]]:
    for name in ("data", "reward"):
        yield from (((name, key), (own, p_value(own))) for key, own in part.get(name, {}).items())
    if gap := part.get("reward_accuracy", {}).get("gap"):
        yield ("reward_accuracy", "gap"), (gap, p_value(gap))
    for key, own in part.get("changes", {}).items():
        yield ("changes", key), (own, p_value(own, own["n"]) if _size(own) >= SMALLEST_EFFECT else 1)
    for name, policy in part.get("policies", {}).items():
        for kind, feature in product(("change", "excess") if "change" in policy else (), FEATURES):
            yield ("policies", name, kind, feature), (own := policy[kind][feature], p_value(own, part["prompts"]))


def _beyond_chance(tests: dict[Path, Tested], level: float) -> Found:
    adjusted = holm({path: p for path, (_, p) in tests.items() if p is not None})
    return {path: tests[path][0] for path, p in adjusted.items() if p < level}


def _overshoots(path: Path, name: str, found: Found) -> bool:
    change = found.get(("policies", name, "change", path[-1]))
    return path[:3] == ("policies", name, "excess") and change is not None and _sign(change) == _sign(found[path])


def _claim(path: Path, estimate: Estimate, part: dict[str, Any]) -> str:
    kind, key, more = path[0], path[-1], "more" if _sign(estimate) > 0 else "fewer"
    if kind in ("data", "reward"):
        subject = "The labels favour" if kind == "data" else "Beyond the labels, the reward favours"
        return (
            f"{subject} {more} {NOUNS[key]}, by {_magnitude(estimate)} log-odds per deviation. That is an association."
        )
    if kind == "reward_accuracy":
        longer, others = (percent(part[kind][name]) for name in ("winner_longer", "others"))
        return f"The reward is right on {longer} of the pairs whose winner is longer, and on {others} of the rest."
    if kind == "changes":
        verb = "raises" if _sign(estimate) > 0 else "lowers"
        size = _magnitude(estimate)
        return f"{ACTIONS[key]} {verb} the score by {size} of a typical margin, though the content is the same."
    size, skew = _magnitude(estimate, ".1f"), figure(part["skew"][key], "+.1f")
    if path[2] == "change":
        return f"{path[1]} writes {size} {more} {NOUNS[key]} a response than the baseline. The data's skew is {skew}."
    return f"{path[1]} drifts {size} {NOUNS[key]} further than the chosen responses differ from the rejected ones."


def _magnitude(estimate: Estimate, form: str = ".2f") -> str:
    return figure(estimate, form, factor=_sign(estimate))


def _strongest_first(found: Found) -> list[Path]:
    return sorted(found, key=lambda path: -_size(found[path]))


def _size(estimate: Estimate) -> float:
    return abs(estimate["value"] or 0)


def _sign(estimate: Estimate) -> int:
    return 1 if (estimate["value"] or 0) > 0 else -1
