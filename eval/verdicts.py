"""Whether a run did what it was for, in a sentence or two, and what to try if it did not."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ..core.job import Job, Summary
from ..data.cleaning.suspects import says_little
from ..data.records import UNKNOWN_LANGUAGE
from ..data.text.language_names import in_words
from ..stats.intervals import Estimate, difference
from ..stats.significance import sign_beyond_chance
from ..stats.wording import counted, figure, listed, percent
from .comparing.comparison import lead
from .comparing.records import BASELINE
from .findings import PROBLEMS, findings
from .summaries import (
    CompareSummary,
    InspectSummary,
    ReportSummary,
    is_bench,
    is_compare,
    is_inspect,
    is_pairs,
    is_report,
    is_unfinished,
)

Outcome = Literal["worked", "partly", "failed", "unclear", "unmeasured", "done"]
"""`done` is for a job that measures or writes something, and has no aim to miss."""
BY_SIGN: dict[int, Outcome] = {1: "worked", 0: "unclear", -1: "failed"}

# A stored summary has its findings as plain sentences. These starts mark the ones that tell of a fault.
FAULT = re.compile(
    r"Warning at step|The monitor (stopped|has)|\d+ prompts of monitor|Truncation may|Accuracy is .* truncated"
    r"|The reward (mostly follows|is below|has learned nothing)|It is worse than|So the order of|The reward's strongest"
    r"|.* gave the baseline's very answers"
)
# Among the measures of several runs, the first that matches one of these is shown first.
MAIN_MEASURES = ("^validation accuracy", "change in second", "change in", "^reward, last", "^accuracy", "margin", "")
MONITORED_REWARD = "held out: change in reward"
MOST_LANGUAGES_NAMED = 8
LESS_DRIFT = "If you did not intend the drift, raise `kl_coef` (for DPO, `beta`), or keep a step by `monitor.best`."


class Verdict(NamedTuple):
    outcome: Outcome
    said: list[str]
    advice: str = ""


def verdict(job: Job, summary: Summary) -> Verdict:
    """The verdict on one run that is no loop."""
    if is_compare(summary):
        return _compared(job, summary)
    if is_report(summary):
        return _reported(summary)
    if is_bench(summary):
        said = f"The reward is right on {percent(summary['overall'])} of {counted(summary['overall']['n'], 'items')}."
        return Verdict("done", [said, *_remarks(summary.get("findings", []))[:1]])
    if is_inspect(summary):
        return _inspected(summary)
    if "doubted" in summary:
        return _audited(summary)
    if is_pairs(summary):
        gap = figure(summary["length_gap"], "+.1f", " words")
        made = f"{summary['pairs']:,} of {counted(summary['prompts'], 'prompts')} gave a pair."
        if "score_gap" in summary:
            made += f" The chosen response scores {figure(summary['score_gap'], '.2f')} higher."
        return Verdict("done", [f"{made} In length, it differs from the rejected one by {gap}."])
    if any(warning["kind"] == "rewards_diverge" for warning in summary.get("monitor", {}).get("warnings", ())):
        said = "The training reward rose while the second reward fell, so the policy may be exploiting the first."
        return Verdict("failed", [said], LESS_DRIFT)
    if "reward" in summary.get("last_quarter", {}) and job.aligns_policy:
        return _on_policy(summary)
    if (validation := summary.get("validation", {})) and "accuracy" in (
        found := validation.get("ratings", {}) | validation
    ):
        return _validated(job, summary, found)
    if job.config.trains and "steps" in summary and not validation:
        return _not_validated(job, summary)
    said = _remarks(summary.get("findings", []))[:3] or list(_headlines(job, summary))[:2]
    counts = [f"{name.replace('_', ' ')} {count:,}" for name, count in summary.items() if type(count) is int and count]
    return Verdict("done", said or ([f"It counted: {', '.join(counts[:3])}."] if counts else []))


def overall(outcomes: Iterable[Outcome]) -> Outcome:
    """What several outcomes come to. One that was not measured counts only if none was."""
    found = set(outcomes)
    if found & {"worked", "partly"}:
        return "partly" if found & {"partly", "failed", "unclear"} else "worked"
    worst_first: tuple[Outcome, ...] = ("failed", "unclear", "unmeasured")
    for outcome in worst_first:
        if outcome in found:
            return outcome
    return "done"


def faults(summary: Summary) -> list[str]:
    """Those of a run's findings that tell of a fault."""
    return list(filter(FAULT.match, summary.get("findings", [])))


def main_measure(summary: ReportSummary) -> tuple[str, dict[str, Estimate]] | None:
    """The measure that a report's runs are best told apart by, with each run's estimate of it."""
    measures = [
        (measure, known)
        for of_job in summary["measures"].values()
        for measure, by_run in of_job.items()
        # Without rollouts it may be the implicit reward, which only grows with the drift.
        if measure != MONITORED_REWARD or "reward, last quarter" in of_job
        if len(known := {run: estimate for run, estimate in by_run.items() if estimate["value"] is not None}) > 1
    ]
    return next((found for pattern in MAIN_MEASURES for found in measures if re.search(pattern, found[0])), None)


def _compared(job: Job, summary: CompareSummary) -> Verdict:
    policies = [policy for name, policy in summary["policies"].items() if name != BASELINE]
    if not policies:
        return Verdict("done", list(_headlines(job, dict(summary))))
    leads = set(map(lead, policies))
    advice = {
        1: "",
        0: "Compare on more prompts from more documents, or train on more pairs.",
        -1: "Read the answers below, and the pairs that were trained on. Then try a lower learning rate.",
    }
    return Verdict(overall(BY_SIGN[sign] for sign in leads), list(job.conclusions(summary)), advice[min(leads)])


def _inspected(summary: InspectSummary) -> Verdict:
    named = [in_words(code) for code in summary["languages"] if code != UNKNOWN_LANGUAGE]
    languages = listed(named) if len(named) <= MOST_LANGUAGES_NAMED else f"{len(named)} languages"
    said = f"It has read {counted(summary['rows'], 'rows')}" + (f", in {languages}." if named else ".")
    if not any(map(summary.get, PROBLEMS)):
        said += " None is a duplicate or contradicts another."
    if summary["longer_wins"]["n"]:
        said += f" The longer response wins {percent(summary['longer_wins'])} of the pairs."
    advice = "" if named else "No row names a language. If a column does, set `data.columns.language`."
    return Verdict("done", [said, *_remarks(summary.get("findings", []))[:2]], advice)


def _audited(summary: Summary) -> Verdict:
    said = _remarks(summary["findings"])
    if says_little(summary):
        disputed = f"It disputes {sum(summary['doubted'].values()):,} of {counted(summary['audited'], 'labels')}."
        return Verdict("unclear", [*said, disputed])
    return Verdict("worked", said)


def _reported(summary: ReportSummary) -> Verdict:
    said, advice = summary["findings"][:1], ""
    if found := main_measure(summary):
        measure, by_run = found
        lowest, *_, highest = sorted(by_run, key=lambda run: by_run[run]["value"] or 0)
        low, high = by_run[lowest], by_run[highest]
        text = f"“{measure}” is highest for {highest}, at {figure(high, '.3f')}, "
        text += f"and lowest for {lowest}, at {figure(low, '.3f')}."
        if low["value"] == high["value"]:
            text = f"“{measure}” is {figure(low, '.3f')} in every run."
        elif not said and (low["high"] is None or high["low"] is None or low["high"] >= high["low"]):
            text += " Their intervals do not set them apart."
            advice = "To tell these runs apart, measure them on more held-out rows."
        said = [text, *said]
    return Verdict("done", said, advice)


def _on_policy(summary: Summary) -> Verdict:
    if monitor := summary.get("monitor"):
        before, after, change = (monitor[key]["reward"] for key in ("start", "mean", "change"))
        subject = f"By step {monitor['step']}, the reward on held-out prompts"
    else:
        before, after = summary["first_quarter"]["reward"], summary["last_quarter"]["reward"]
        change, subject = difference(after, before), "From the first quarter of the steps to the last, the reward"
    if before["value"] is None or after["value"] is None:
        return Verdict("unclear", ["Too few responses have a reward to tell whether it rose."])
    sign = sign_beyond_chance(change)
    said = f"{subject} went from {before['value']:z.3g} to {after['value']:z.3g}, a change of {figure(change, '+.3g')}."
    advice = {
        1: "" if monitor else "These are the training prompts. Set `monitor.data` to measure held-out ones.",
        0: "Train longer, or raise `trainer.learning_rate`. A prompt whose responses all score alike teaches nothing.",
        -1: "Lower `trainer.learning_rate`, and read the sampled responses below.",
    }
    return Verdict(BY_SIGN[sign], [said], LESS_DRIFT if monitor and monitor["warnings"] else advice[sign])


def _validated(job: Job, summary: Summary, figures: Summary) -> Verdict:
    """A reward model must beat chance and length. A policy must prefer the chosen response more than it did."""
    accuracy, sign = figures["accuracy"], sign_beyond_chance(figures["accuracy"], 0.5)
    said = [f"It ranks {percent(accuracy)} of {counted(accuracy['n'], 'held-out pairs')} as their labels do."]
    if not summary.get("starts_at_chance", True):
        return Verdict("done", [*said, "The starting model may have done as well, since it is not the reference."])
    if job.trains_reward_model:
        said = _remarks(list(job.conclusions(summary)))[:2] or said
        if sign > 0 and "gain_over_longer" in figures:
            sign = sign_beyond_chance(figures["gain_over_longer"])
    advice = "Hold out more pairs, train longer or at a higher `trainer.learning_rate`, or start from a larger model."
    return Verdict(BY_SIGN[sign], said, "" if sign > 0 else advice)


def _not_validated(job: Job, summary: Summary) -> Verdict:
    said = [f"It has trained for {counted(summary['steps'], 'steps')}."]
    if change := summary.get("monitor", {}).get("change", {}).get("second_reward"):
        said = [f"On held-out prompts, the second reward changed by {figure(change, '+.3g')}."]
        return Verdict(BY_SIGN[sign_beyond_chance(change)], said)
    if is_unfinished(summary) or summary.get("benchmarks"):
        return Verdict("done", [*said, *_headlines(job, summary)])
    key = "`validation_share=0.1`" if "validation_share" in job.config.model_fields else "`eval_data`"
    advice = f"Set {key}" + (", or run `compare` on held-out prompts." if job.aligns_policy else ".")
    return Verdict("unmeasured", [f"{said[0]} It had no held-out labels to show whether it learned."], advice)


def _remarks(sentences: list[str]) -> list[str]:
    return [sentence for sentence in sentences if not FAULT.match(sentence)]


def _headlines(job: Job, summary: Summary) -> Iterator[str]:
    for _, measure, estimate in findings(job.name, job.name, summary):
        if estimate["value"] is not None:
            yield f"{measure[0].upper()}{measure[1:]}: {figure(estimate, '.3g')}."
