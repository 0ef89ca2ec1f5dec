"""The few lines that say how a run turned out, for the terminal and the top of its report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..stats.intervals import Estimate
from .faults import FAULTS
from .wording import counted


class Finding(NamedTuple):
    stage: str
    measure: str
    estimate: Estimate


ALIGNING = ("dpo", "ppo", "rloo")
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
}
COMPARED = {
    "reward": "reward",
    "rating": "rating",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "supported": "% of facts supported",
    "length": "words",
}
WIN_RATES = {
    "win_rate": "win rate",
    "win_rate_length_controlled": "win rate at equal length",
    "win_rate_style_controlled": "win rate at equal style",
}


def is_estimate(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"value", "low", "high", "n"}


def findings(stage: str, job: str, summary: dict[str, Any]) -> list[Finding]:
    if job == "loop":
        stages = summary["stages"].items()
        return [found for name, own in stages for found in findings(name, summary["jobs"][name], own)]
    return [Finding(stage, measure, estimate) for measure, estimate in _estimates(job, summary)]


def sentences(stage: str, job: str, summary: dict[str, Any]) -> dict[str, list[str]]:
    """What was found, in words, by stage."""
    stages = {stage: summary} | (summary["stages"] if job == "loop" else {})
    return {name: own["findings"] for name, own in stages.items() if own.get("findings")}


def caveats(stage: str, job: str, summary: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the findings."""
    if job == "loop":
        return [line for name, own in summary["stages"].items() for line in caveats(name, summary["jobs"][name], own)]
    parts = [counted(summary[key], wording) for key, wording in TROUBLES.items() if summary.get(key)]
    problems = [counted(summary[key], wording) for key, wording in PROBLEMS.items() if summary.get(key)]
    if problems and job in ("inspect", "rm", "genrm", "dpo"):
        parts.append(", ".join(problems) + ("" if job == "inspect" else " left out"))
    if job == "pairs" and (equal := summary["ties"] + summary.get("identical", 0)):
        parts.append(counted(equal, "prompts unpaired for equal scores or responses"))
    for fault, own in summary.get("faults", {}).items():
        parts += [counted(own["no_place"], f"answers had no place for {fault}")] if own["no_place"] else []
    if failures := summary.get("monitor", {}).get("failures"):
        parts.append(f"{failures} of the monitor's answers failed to score")
    policies = summary.get("policies", {}).values()
    if cut_off := sum(policy["cut_off"] for policy in policies):
        total = sum(policy["responses"] for policy in policies)
        parts.append(f"{cut_off} of {total} sampled responses cut off, which caps their length")
    lines = [f"{stage}: {line}" for line in (", ".join(parts), summary.get("note")) if line]
    benchmarks = summary.get("benchmarks", {}).items()
    return lines + [line for name, own in benchmarks for line in caveats(f"{stage}, {name}", "bench", own)]


def _estimates(job: str, summary: dict[str, Any]) -> Iterator[tuple[str, Estimate]]:
    if job == "inspect" and summary["pairs"]:
        yield "longer response wins", summary["longer_wins"]
    if job == "sft":
        losses = {"last_steps": "training loss, last steps", "validation": "validation loss"}
        yield from ((measure, summary[key]["loss"]) for key, measure in losses.items() if key in summary)
    elif "validation" in summary:
        yield "validation accuracy", summary["validation"]["accuracy"]
        if job != "dpo" and "longer" in summary["validation"]:
            yield "accuracy of picking the longer", summary["validation"]["longer"]["accuracy"]
    elif "last_steps" in summary:
        yield "training margin, last steps", summary["last_steps"]["margin"]
    if job == "score":
        yield "mean score", summary["score"]
    if job == "pairs":
        gaps = {"score_gap": "score gap, best to worst", "length_gap": "words, chosen less rejected"}
        yield from ((measure, summary[key]) for key, measure in gaps.items() if key in summary)
    if job == "judge_check":
        for fault, own in summary["faults"].items():
            yield f"{fault}: {FAULTS[fault]} fell", own["noticed"]
            yield f"{fault}: {FAULTS[fault]} rose", own["reversed"]
    if job == "compare":
        for name, policy in summary["policies"].items():
            main = next(key for key in COMPARED if key in policy["mean"])
            yield f"{name}: {COMPARED[main]}", policy["mean"][main]
            for key in (key for key in COMPARED if key in policy.get("change", {})):
                yield f"{name}: change in {COMPARED[key]}", policy["change"][key]
            yield from ((f"{name}: {wording}", policy[key]) for key, wording in WIN_RATES.items() if key in policy)
    if job == "genrm":
        for reward in ("format", "accuracy"):
            for part in ("first", "last"):
                yield f"{reward} reward, {part} quarter", summary[f"{part}_quarter"][f"{reward}_reward"]
    if job in ("ppo", "rloo"):
        yield "reward, first quarter", summary["first_quarter"]["reward"]
        yield "reward, last quarter", summary["last_quarter"]["reward"]
    if monitor := summary.get("monitor"):
        for key in (key for key in ("reward", "second_reward") if key in monitor["change"]):
            yield f"held out: change in {key.replace('_', ' ')}", monitor["change"][key]
        yield "held out: growth in length", monitor["length_growth"]
        yield "held out: KL", monitor["mean"]["kl"]
    if job == "bench":
        yield "accuracy", summary["overall"]
        yield from ((f"on {name} pairs", own) for name, own in summary.get("difficulty", {}).items())
        if "translation" in summary:
            yield "on the translation task", summary["translation"]["overall"]
    for name, own in summary.get("benchmarks", {}).items():
        yield f"accuracy on {name}", own["overall"]
    for name, own in summary.get("differences", {}).items():
        yield f"accuracy, {name} less {own['against']}", own["overall"]["difference"]
    if "order_disagreement" in summary:
        yield "winner changes with the order", summary["order_disagreement"]
    if job == "style":
        for part in ("data", "reward"):
            if part in summary:
                yield f"length in the {part} (log-odds/SD)", summary[part]["length"]
        for name, policy in summary.get("policies", {}).items():
            if "change" in policy:
                yield f"{name}: change in words", policy["change"]["length"]


def number(value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:z.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def interval(estimate: Estimate) -> str:
    return "–" if estimate["low"] is None else f"{number(estimate['low'])} to {number(estimate['high'])}"
