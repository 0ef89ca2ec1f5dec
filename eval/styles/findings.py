"""What a style analysis found, in plain sentences. It makes hundreds of estimates, so each must survive Holm's test."""

from collections.abc import Iterator

from ...data.text.language_names import in_words
from ...data.text.style_features import FEATURES
from ...stats.intervals import Estimate
from ...stats.significance import holm, p_value
from ...stats.wording import figure, listed, percent
from ..summaries import StyleAnalysis, StyleConclusions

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

Path = tuple[str, ...]  # The keys that lead to an estimate, such as ("reward", "bold").
Found = dict[Path, Estimate]
Tested = tuple[Estimate, float | None]  # With its p-value.


def conclusions(analysis: StyleAnalysis) -> StyleConclusions:
    """Say what is beyond chance in the labels, in the reward and in each policy."""
    found = _BeyondChance(analysis)
    lines = found.sentences("data") or ["The labels show no taste in length or markdown beyond chance."]
    bias = next((path[1] for path in _strongest_first(found.overall) if path[0] == "reward"), None)
    if "reward" in analysis:
        lines += [f"The reward's strongest bias is {bias}."] if bias else []
        tastes = found.sentences("reward") + found.sentences("reward_accuracy") + found.sentences("changes")
        lines += tastes or ["The reward shows no taste in length or markdown beyond the labels' and chance."]
    for name, policy in analysis.get("policies", {}).items():
        if "change" in policy:
            drifts = found.sentences("policies", name, "change") + found.overshoots(name)
            lines += drifts or [f"{name} does not differ from the baseline in length or markdown beyond chance."]
    return {"reward_bias": bias, "findings": lines} if "reward" in analysis else {"findings": lines}


class _BeyondChance:
    """The estimates of an analysis that survive Holm's test, overall and in single languages."""

    def __init__(self, analysis: StyleAnalysis) -> None:
        self._analysis, self._languages = analysis, analysis.get("languages", {})
        self.overall = _survivors(dict(_tested(analysis)), LEVEL_OVERALL)
        tests = {(code, *path): test for code, part in self._languages.items() for path, test in _tested(part)}
        self._by_language: dict[Path, dict[str, Estimate]] = {}
        for (code, *path), estimate in _survivors(tests, LEVEL_BY_LANGUAGE).items():
            self._by_language.setdefault(tuple(path), {})[code] = estimate

    def sentences(self, *prefix: str) -> list[str]:
        """State those whose path starts so. A language gets a sentence only where it differs from the whole."""
        lines = []
        for path in dict.fromkeys([*_strongest_first(self.overall), *self._by_language]):
            if path[: len(prefix)] != prefix:
                continue
            languages = self._by_language.get(path, {})
            sign = _sign(self.overall[path]) if path in self.overall else 0
            if sign:
                alike = listed([in_words(code) for code, estimate in languages.items() if _sign(estimate) == sign])
                claim = _claim(path, self.overall[path], self._analysis)
                lines.append(f"{claim} This shows in {alike}." if alike else claim)
            for code, estimate in languages.items():
                if _sign(estimate) != sign:
                    lines.append(f"In {in_words(code)}: {_claim(path, estimate, self._languages[code])}")
        return lines

    def overshoots(self, policy: str) -> list[str]:
        """State where a policy drifts beyond the data's skew. To fall short of the skew is no finding."""
        lines = []
        for path, excess in self.overall.items():
            change = self.overall.get(("policies", policy, "change", path[-1]))
            if path[:3] == ("policies", policy, "excess") and change and _sign(change) == _sign(excess):
                lines.append(_claim(path, excess, self._analysis))
        return lines


def _tested(part: StyleAnalysis) -> Iterator[tuple[Path, Tested]]:
    """Each estimate that could be a finding, with its p-value."""
    for name, coefficients in {"data": part["data"], "reward": part.get("reward", {})}.items():
        for feature, coefficient in coefficients.items():
            yield (name, feature), (coefficient, p_value(coefficient))
    if gap := part.get("reward_accuracy", {}).get("gap"):
        yield ("reward_accuracy", "gap"), (gap, p_value(gap))
    for change, effect in part.get("changes", {}).items():
        yield ("changes", change), (effect, p_value(effect, effect["n"]) if _size(effect) >= SMALLEST_EFFECT else 1)
    for name, policy in part.get("policies", {}).items():
        for kind in ("change", "excess"):
            for feature, drift in policy.get(kind, {}).items():
                if feature in FEATURES:  # A change in reward is no matter of style.
                    yield ("policies", name, kind, feature), (drift, p_value(drift, part.get("prompts")))


def _survivors(tests: dict[Path, Tested], level: float) -> Found:
    adjusted = holm({path: p for path, (_, p) in tests.items() if p is not None})
    return {path: tests[path][0] for path, p in adjusted.items() if p < level}


def _claim(path: Path, estimate: Estimate, part: StyleAnalysis) -> str:
    """State one estimate of this part of the analysis in a sentence."""
    kind, key, more = path[0], path[-1], "more" if _sign(estimate) > 0 else "fewer"
    if kind in ("data", "reward"):
        subject = "The labels favour" if kind == "data" else "Beyond the labels, the reward favours"
        return (
            f"{subject} {more} {NOUNS[key]}, by {_magnitude(estimate)} log-odds per deviation. That is an association."
        )
    if kind == "reward_accuracy":
        assert "reward_accuracy" in part
        longer, others = (percent(part["reward_accuracy"][name]) for name in ("winner_longer", "others"))
        return f"The reward is right on {longer} of the pairs whose winner is longer, and on {others} of the rest."
    if kind == "changes":
        verb = "raises" if _sign(estimate) > 0 else "lowers"
        size = _magnitude(estimate)
        return f"{ACTIONS[key]} {verb} the score by {size} of a typical margin, though the content is the same."
    _, policy, drift, _ = path
    size, skew = _magnitude(estimate, ".1f"), figure(part["skew"][key], "+.1f")
    if drift == "change":
        return f"{policy} writes {size} {more} {NOUNS[key]} a response than the baseline. The data's skew is {skew}."
    return f"{policy} drifts {size} {NOUNS[key]} further than the chosen responses differ from the rejected ones."


def _magnitude(estimate: Estimate, form: str = ".2f") -> str:
    return figure(estimate, form, factor=_sign(estimate))


def _strongest_first(found: Found) -> list[Path]:
    return sorted(found, key=lambda path: -_size(found[path]))


def _size(estimate: Estimate) -> float:
    return abs(estimate["value"] or 0)


def _sign(estimate: Estimate) -> int:
    return 1 if (estimate["value"] or 0) > 0 else -1
