"""What a round's policy must pass to be promoted, judged from the summaries of that round's stages."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

from pydantic import Field, field_validator

from ..core.config import Config
from ..core.errors import UserError
from ..core.job import Summary
from ..data.sources import Names
from ..stats.significance import LEVEL
from ..stats.wording import figure, listed
from .findings import is_estimate
from .summaries import LanguageChange

CONDITION = re.compile(r"\s*(?P<path>\S+?)\s*(?P<relation>[<>]=?)\s*(?P<bound>[-+]?\d*\.?\d+(e[-+]?\d+)?)\s*")
RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Candidate(NamedTuple):
    """The policy that a round may promote."""

    stage: str
    monitored: dict[str, bool]
    """Whether each aligning stage that led to it has a monitor. `stage` is the last."""
    compared: tuple[str, str] | None
    """The `compare` stage that holds it against a baseline, and its name there."""


class Verdict(TypedDict):
    name: str
    passed: bool
    reason: str


class Gates(Config):
    no_language_worse: bool = False
    """In `compare`, no language may be worse than with the baseline beyond chance."""
    max_length_growth: float | None = Field(default=None, ge=0)
    """Answers may be longer by at most this share in `compare`, or else in the stage's monitor."""
    no_warnings: bool = False
    """No aligning stage's monitor may have a warning about the weights that were kept."""
    require: Names = []
    """Conditions on any figure of a stage's summary, such as "bench.overall.low > 0.6"."""

    @field_validator("require")
    @classmethod
    def _readable(cls, conditions: list[str]) -> list[str]:
        if wrong := next((text for text in conditions if not CONDITION.fullmatch(text)), None):
            raise ValueError(f'"{wrong}" is not a figure, one of {", ".join(RELATIONS)}, and a number')
        return conditions

    def check(self, candidate: Candidate, stages: list[str]) -> None:
        """Refuse a gate that asks about what the loop does not measure."""
        compare = f"a `compare` stage with stage:{candidate.stage} among its `policies`"
        unmonitored = [f"stages.{name}.monitor.data" for name, is_on in candidate.monitored.items() if not is_on]
        if self.no_language_worse and not candidate.compared:
            raise UserError(f"needs {compare}", key="gates.no_language_worse")
        if self.max_length_growth is not None and not candidate.compared:
            if len(candidate.monitored) > 1:
                raise UserError(
                    f"needs {compare}, since a monitor sees only its own stage", key="gates.max_length_growth"
                )
            if unmonitored:
                raise UserError(f"needs {unmonitored[0]}, or {compare}", key="gates.max_length_growth")
        if self.no_warnings and unmonitored:
            raise UserError(f"needs {listed(unmonitored)}", key="gates.no_warnings")
        for condition in self.require:
            if condition.strip().partition(".")[0] not in stages:
                raise UserError(f'"{condition}" must start with a stage: {", ".join(stages)}', key="gates.require")

    def verdicts(self, candidate: Candidate, summaries: Mapping[str, Summary]) -> list[Verdict]:
        """Judge the candidate by each gate that is set. What could not be measured fails."""
        return [
            {"name": name, "passed": passed, "reason": reason}
            for name, passed, reason in self._verdicts(candidate, summaries)
        ]

    def _verdicts(self, candidate: Candidate, summaries: Mapping[str, Summary]) -> Iterator[tuple[str, bool, str]]:
        monitor: Any = summaries[candidate.stage].get("monitor")
        compared: Any = candidate.compared and summaries[candidate.compared[0]]["policies"][candidate.compared[1]]
        if self.no_language_worse:
            yield "no language worse", *_languages(compared["languages"])
        if (limit := self.max_length_growth) is not None:
            growth = (compared or monitor)["length_growth"]
            reason = f"length changed by {figure(growth, '+.0f', '%', 100)}, and the limit is {100 * limit:+g}%"
            yield "length", growth["value"] is not None and growth["value"] <= limit, reason
        if self.no_warnings:
            yield "no warnings", *_warnings([summaries[name]["monitor"] for name in candidate.monitored])
        for condition in self.require:
            yield condition, *_holds(condition, summaries)


def _warnings(monitors: list[dict[str, Any]]) -> tuple[bool, str]:
    if messages := [warning["message"] for monitor in monitors for warning in monitor["warnings"]]:
        return False, f"the monitor warns that {listed(messages)}"
    if any(monitor["too_few"] for monitor in monitors):
        return False, "the monitor has too few prompts to warn"
    return True, "none"


def _languages(languages: dict[str, LanguageChange]) -> tuple[bool, str]:
    changes = {code: language["change"] for code, language in languages.items()}
    if unscored := [code for code, change in changes.items() if 2 * change["n"] < languages[code]["prompts"]]:
        return False, f"most answers in {listed(unscored)} could not be scored"
    measured = {code: change["value"] or 0 for code, change in changes.items() if change["low"] is not None}
    if not measured:
        return False, "no language has enough scored prompts to tell"
    if worse := [code for code in measured if measured[code] < 0 and languages[code]["p_holm"] < LEVEL]:
        return False, "worse beyond chance in " + listed([f"{code} by {figure(changes[code])}" for code in worse])
    lowest = min(measured, key=measured.__getitem__)
    reason = f"none is worse beyond chance, and the lowest change is {figure(changes[lowest])} in {lowest}"
    untested = [code for code in changes if code not in measured]
    return True, reason + (f"; too few prompts to tell in {listed(untested)}" if untested else "")


def _holds(condition: str, summaries: Mapping[str, Summary]) -> tuple[bool, str]:
    """Test a condition of `require` on the figure that it names."""
    parts: Any = CONDITION.fullmatch(condition)
    found: Any = summaries
    for name in parts["path"].split("."):
        if not isinstance(found, Mapping) or name not in found:
            others = f" There are {', '.join(found)}" if isinstance(found, Mapping) else ""
            raise UserError(f'"{condition}" names `{name}`, which the summary lacks.{others}', key="gates.require")
        found = found[name]
    estimate: Any = found if is_estimate(found) else {"value": found, "low": None, "high": None}
    if not isinstance(value := estimate["value"], int | float | None):
        raise UserError(f"{parts['path']} is no number", key="gates.require")
    passed = value is not None and RELATIONS[parts["relation"]](value, float(parts["bound"]))
    return passed, f"{parts['path']} is {figure(estimate, '.4g')}"
