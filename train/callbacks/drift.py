"""What the monitor makes of its measurements: changes since the start, and warnings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...core.config import Config
from ...stats.intervals import Estimate, growth, mean, rate
from ...stats.significance import LEVEL, p_value

MEASURES = ("reward", "second_reward", "kl", "length", "markdown", "same_language", "finished")
SHARES = ("same_language", "finished")
# Each measure as [prompts]: the mean over a prompt's samples, or NaN where none has it.
Measurement = Mapping[str, NDArray[np.float64]]


class DriftLimits(Config):
    length_limit: float = Field(default=0.2, gt=0)
    """Warn when the words of an answer have grown or shrunk by more than this share."""
    markdown_limit: float = Field(default=1.0, gt=0)
    """Warn when an answer has this many more or fewer headings, bold spans, list items, tables and code blocks."""
    language_limit: float = Field(default=0.05, gt=0)
    """Warn when the share of answers in their prompt's language has fallen by more than this."""


class History:
    """Measurements of the same prompts by step. Every change is paired, and prompts on one document count as one.

    `planned` is the number of measurements after the first, among which the chance of a false alarm is split.
    """

    def __init__(self, clusters: Sequence[int], limits: DriftLimits, planned: int) -> None:
        self._clusters, self._limits, self._planned = np.asarray(clusters), limits, planned
        self.steps: dict[int, Measurement] = {}

    def figures(self, step: int) -> dict[str, Any]:
        """Each measure's mean at this step, and after the first step its change since the start."""
        now, start = self.steps[step], self.steps[0]
        figures: dict[str, Any] = {"mean": {}}
        for name, values in now.items():
            known = ~np.isnan(values)
            figures["mean"][name] = (rate if name in SHARES else mean)(values[known], self._clusters[known].tolist())
        if step:
            figures["change"] = {name: self._change(name, 0, step)[0] for name in now}
            figures["length_growth"] = growth(now["length"], start["length"], self._clusters.tolist())
        return figures

    def warnings(self, step: int) -> list[dict[str, str]]:
        return [{"kind": kind, "message": message} for kind, message in self._warnings(step)] if step else []

    def is_measured(self, name: str, step: int) -> bool:
        """Whether the measure is known for at least half as many prompts as at the start."""
        before, now = (np.count_nonzero(~np.isnan(self.steps[at][name])) for at in (0, step))
        return bool(now and 2 * now >= before)

    def _warnings(self, step: int) -> Iterator[tuple[str, str]]:
        """Yield the kind and the message of each warning."""
        for name, words in {"reward": "training reward", "second_reward": "second reward"}.items():
            if name in self.steps[step] and not self.is_measured(name, step):
                yield "unscored", f"the {words} fails on most of the prompts that it scored at the start"
        if "second_reward" in self.steps[step] and (divergence := self._divergence(step)):
            yield "rewards_diverge", divergence
        yield from self._style_warnings(step)

    def _divergence(self, step: int) -> str | None:
        """Describe the longest span up to `step` in which the training reward rose and the second reward fell."""
        spans = self._planned * (self._planned + 1) // 2
        for earlier in sorted(earlier for earlier in self.steps if earlier < step):
            rise, _ = self._change("reward", earlier, step)
            fall = self._beyond_chance("second_reward", earlier, step, spans)
            if fall < 0 < (rise["low"] or 0):
                return (
                    f"since step {earlier}, the training reward has risen by {rise['value']:.3g} "
                    f"while the second has fallen by {-fall:.3g}"
                )
        return None

    def _style_warnings(self, step: int) -> Iterator[tuple[str, str]]:
        limits = self._limits
        length, markdown, language = (
            self._beyond_chance(name, 0, step, self._planned) for name in ("length", "markdown", "same_language")
        )
        before = float(self.steps[0]["length"].mean())
        if abs(length) > limits.length_limit * before:
            yield "length", f"answers have gone from {before:.1f} to {before + length:.1f} words"
        if abs(markdown) > limits.markdown_limit:
            yield "markdown", f"an answer's markdown elements have changed by {markdown:+.1f}"
        if -language > limits.language_limit:
            yield (
                "language",
                f"the share of answers in their prompt's language has fallen by {-100 * language:.0f} points",
            )

    def _change(self, name: str, earlier: int, step: int) -> tuple[Estimate, int]:
        """A measure's mean change between two steps, and the number of clusters that it rests on."""
        changes = self.steps[step][name] - self.steps[earlier][name]
        known = ~np.isnan(changes)
        clusters = self._clusters[known].tolist()
        return mean(changes[known], clusters), len(set(clusters))

    def _beyond_chance(self, name: str, earlier: int, step: int, tests: int) -> float:
        """The change, or 0 if it may be chance in so many tests."""
        change, clusters = self._change(name, earlier, step)
        p = p_value(change, clusters)
        return (change["value"] or 0) if p is not None and p * tests < LEVEL else 0
