"""The few lines that say how a run turned out, for the terminal and the top of its report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..stats.intervals import Estimate
from .faults import FAULTS


class Finding(NamedTuple):
    stage: str
    measure: str
    estimate: Estimate


# Counts that are worth a line whenever they are not zero.
TROUBLES = {
    "failures": "failed to score",
    "truncated": "truncated",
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
    "rating": "rating",
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    "supported": "% of facts supported",
    "length": "words",
}


def is_estimate(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"value", "low", "high", "n"}


def findings(stage: str, job: str, summary: dict[str, Any]) -> list[Finding]:
    if job == "loop":
        stages = summary["stages"].items()
        return [found for name, own in stages for found in findings(name, summary["jobs"][name], own)]
    return [Finding(stage, measure, estimate) for measure, estimate in _estimates(job, summary)]


def caveats(stage: str, job: str, summary: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the findings."""
    if job == "loop":
        return [line for name, own in summary["stages"].items() for line in caveats(name, summary["jobs"][name], own)]
    parts = [f"{summary[key]} {wording}" for key, wording in TROUBLES.items() if summary.get(key)]
    problems = [f"{summary[key]} {wording}" for key, wording in PROBLEMS.items() if summary.get(key)]
    if problems and job in ("inspect", "rm", "genrm", "dpo"):
        parts.append(", ".join(problems) + ("" if job == "inspect" else " left out"))
    if job == "pairs" and (equal := summary["ties"] + summary.get("identical", 0)):
        parts.append(f"{equal} prompts unpaired for equal scores or responses")
    for fault, own in summary.get("faults", {}).items():
        parts += [f"{own['no_place']} answers had no place for {fault}"] if own["no_place"] else []
    policies = summary.get("policies", {}).values()
    if cut_off := sum(policy["cut_off"] for policy in policies):
        total = sum(policy["responses"] for policy in policies)
        parts.append(f"{cut_off} of {total} sampled responses cut off, which caps their length")
    return [f"{stage}: {line}" for line in (", ".join(parts), summary.get("note")) if line]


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
            main = "rating" if "rating" in policy["mean"] else "f1"
            yield f"{name}: {COMPARED[main]}", policy["mean"][main]
            for key in (key for key in COMPARED if key in policy.get("change", {})):
                yield f"{name}: change in {COMPARED[key]}", policy["change"][key]
    if job == "genrm":
        for reward in ("format", "accuracy"):
            for part in ("first", "last"):
                yield f"{reward} reward, {part} quarter", summary[f"{part}_quarter"][f"{reward}_reward"]
    if job == "ppo":
        yield "reward, first quarter", summary["first_quarter"]["reward"]
        yield "reward, last quarter", summary["last_quarter"]["reward"]
    if job == "bench":
        yield "accuracy", summary["overall"]
    if "order_disagreement" in summary:
        yield "winner changes with the order", summary["order_disagreement"]
    if job == "style":
        for part in ("data", "reward"):
            for feature, estimate in summary.get(part, {}).items():
                if feature == "length" or _excludes_zero(estimate):
                    yield f"{feature} in the {part} (log-odds/SD)", estimate
        for name, policy in summary.get("policies", {}).items():
            if "change" in policy:
                yield f"{name}: change in words", policy["change"]["length"]


def _excludes_zero(estimate: Estimate) -> bool:
    low, high = estimate["low"], estimate["high"]
    return low is not None and high is not None and (low > 0 or high < 0)


def number(value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def interval(estimate: Estimate) -> str:
    return "–" if estimate["low"] is None else f"{number(estimate['low'])} to {number(estimate['high'])}"
