"""The few lines that say how a run turned out, for the terminal and the top of its report.

What only one job has to say is beside that job, in its record. Here is what any job's summary may hold.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from ..core.job import Findings, Job, Summary, load_job
from ..stats.intervals import Estimate
from ..stats.wording import counted
from .summaries import is_inspect, is_loop, is_unfinished


class Finding(NamedTuple):
    stage: str
    measure: str
    estimate: Estimate


# Counts that are worth a line whenever they are not zero.
TROUBLES = {
    "bad_rows": "rows skipped as unreadable (see bad_rows.jsonl)",
    "failures": "failed to score",
    "truncated": "truncated to `max_length`",
    "probes_left_out": "changes of style left out as unscored or truncated",
    "not_drawn": "rows not drawn in rebalancing",
    "cut_off": "responses cut off",
    "sampling_failures": "responses failed to sample",
    "unanswered": "prompts left without an answer",
    "scored_truncated": "scored on shortened text or cut-off judge notes",
    "no_statements": "responses without a factual statement, scored on the other dimensions",
    "too_few_finished": "prompts unpaired for too few finished responses",
    "too_few_scores": "prompts unpaired for too few scores",
    "no_length_match": "prompts unpaired for no match in length",
    "small_gap": "prompts unpaired for too small a gap",
}
PROBLEMS = {
    "duplicates": "duplicates",
    "near_duplicates": "near duplicates",
    "contradictions": "rows with contradictory labels",
    "leaks": "rows with a held-out prompt",
    "near_leaks": "rows with nearly a held-out prompt",
    "disputed": "pairs under min_agreement",
    "suspects": "suspects of the audit",
    "unvoted": "rows without a vote",
}


def is_estimate(value: Any) -> TypeGuard[Estimate]:
    return isinstance(value, dict) and value.keys() == {"value", "low", "high", "n"}


def stages_of(summary: Summary) -> Iterator[tuple[str, str, Summary]]:
    """The name, the job and the summary of each stage of a loop."""
    return ((name, summary["jobs"][name], stage) for name, stage in summary["stages"].items())


def findings(stage: str, job: str, summary: Summary) -> list[Finding]:
    """A run's headline estimates, or those of each stage of a loop."""
    if is_loop(summary):
        return [finding for inner in stages_of(summary) for finding in findings(*inner)]
    of_job = _findings_so_far if is_unfinished(summary) else load_job(job).findings
    estimates = [*of_job(summary), *_common_findings(summary)]
    return [Finding(stage, measure, estimate) for measure, estimate in estimates]


def sentences(stage: str, job: str, summary: Summary) -> dict[str, list[str]]:
    """What was found, in words, by stage."""
    summaries = {stage: summary} | summary.get("stages", {})
    return {name: part["findings"] for name, part in summaries.items() if part.get("findings")}


def conclusions(summary: Summary) -> list[str]:
    """What a loop with `conclude_with` comes to, with any monitor's warnings and what became of any rounds."""
    if "conclusions" not in summary:
        return []
    named, stages = summary["conclusions"], summary["stages"]
    warned = {name: stage["findings"] for name, stage in stages.items() if stage.get("monitor", {}).get("warnings")}
    stages_of_job = Counter(summary["jobs"].values())
    said = []
    for name, lines in (named | warned).items():
        needs_name = name in warned or stages_of_job[summary["jobs"][name]] > 1
        said += [f"{name}: {line}" if needs_name else line for line in lines]
    return said + summary.get("findings", [])


def caveats(stage: str, job: str, summary: Summary) -> list[str]:
    """What a reader must know before trusting the findings."""
    if is_loop(summary):
        return [line for inner in stages_of(summary) for line in caveats(*inner)]
    of_job = [] if is_unfinished(summary) else _troubles_of_job(load_job(job), summary)
    lines = _with_note(stage, _counts(summary, TROUBLES) + of_job, summary)
    for name, benchmark in summary.get("benchmarks", {}).items():
        lines += _with_note(f"{stage}, {name}", _counts(benchmark, TROUBLES), benchmark)
    return lines


def number(value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:z.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def interval(estimate: Estimate) -> str:
    return "–" if estimate["low"] is None else f"{number(estimate['low'])} to {number(estimate['high'])}"


def says_nothing(estimate: Estimate) -> bool:
    """Whether it is unknown, or exactly 0 with no doubt, as for a feature that never occurs."""
    return estimate["value"] is None or estimate["value"] == estimate["low"] == estimate["high"] == 0


def _findings_so_far(summary: Summary) -> Findings:
    if "accuracy" in summary.get("validation", {}):
        yield "validation accuracy", summary["validation"]["accuracy"]
    for quarter in ("first", "last") if "last_quarter" in summary else ():
        yield f"reward, {quarter} quarter", summary[f"{quarter}_quarter"]["reward"]


def _common_findings(summary: Summary) -> Findings:
    """Those of a monitor, of benchmarks during training, and of a reward that compares in both orders."""
    if monitor := summary.get("monitor"):
        for key in ("reward", "second_reward"):
            if key in monitor["change"]:
                yield f"held out: change in {key.replace('_', ' ')}", monitor["change"][key]
        yield "held out: growth in length", monitor["length_growth"]
        if "kl" in monitor["mean"]:  # Only a policy with a reference has one.
            yield "held out: KL", monitor["mean"]["kl"]
    for name, benchmark in summary.get("benchmarks", {}).items():
        yield f"accuracy on {name}", benchmark["overall"]
    if "order_disagreement" in summary:
        yield "winner changes with the order", summary["order_disagreement"]


def _troubles_of_job(job: Job, summary: Summary) -> list[str]:
    """Word the problems in its data, the counts that its record names, and its sampled answers that were no use."""
    troubles = []
    if problems := ", ".join(_counts(summary, PROBLEMS)):
        if job.leaves_out_problems:
            troubles.append(f"{problems} left out")
        elif is_inspect(summary):
            troubles.append(problems)
    troubles += [counted(count, wording) for count, wording in job.caveats(summary) if count]
    if failures := summary.get("monitor", {}).get("failures"):
        troubles.append(f"{failures} of the monitor's answers failed to score")
    policies = summary.get("policies", {}).values()
    if cut_off := sum(policy["cut_off"] for policy in policies):
        total = sum(policy["responses"] for policy in policies)
        troubles.append(f"{cut_off} of {total} sampled responses cut off, which caps their length")
    return troubles


def _counts(summary: Summary, wordings: Mapping[str, str]) -> list[str]:
    return [counted(summary[key], wording) for key, wording in wordings.items() if summary.get(key)]


def _with_note(stage: str, troubles: list[str], summary: Summary) -> list[str]:
    """A line for the troubles and one for the summary's note, where there are any."""
    return [f"{stage}: {line}" for line in (", ".join(troubles), summary.get("note")) if line]
