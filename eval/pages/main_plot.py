"""The one plot that shows a run's result. It is narrow, so that it can be read on a phone."""

from pathlib import Path

from matplotlib.figure import Figure

from ...core.job import Summary
from ..comparing.comparison import MEASURE_NAMES
from ..summaries import Estimates, is_bench, is_compare, is_judge_check, is_report, is_style
from ..verdicts import main_measure
from . import plots
from .grids import known
from .wording import Wording

MOST_ROWS = 30


def main_plot(folder: Path, summary: Summary, prefix: str = "") -> Figure | None:
    """`prefix` comes before its title."""
    if found := _estimates(summary):
        title, rows, no_effect = found
        shown = {Wording(summary).label(name): row for name, row in list(known(rows).items())[:MOST_ROWS]}
        title += f" (the first {MOST_ROWS})" if len(known(rows)) > MOST_ROWS else ""
        return plots.one_of_intervals(prefix + title, shown, no_effect) if shown else None
    logged = plots.thinned_log(folder)
    curves = (
        ["monitor/reward", "reward"]
        if any("reward" in row for row in logged)
        else ["monitor/second_reward", "eval_loss"]
    )
    for name in [*curves, "loss"]:
        if sum(row.get(name) is not None for row in logged) > 1:
            return plots.one_curve(prefix, logged, name)
    return None


def _estimates(summary: Summary) -> tuple[str, Estimates, float | None] | None:
    """A title, the estimates to set side by side, and the value that means no effect."""
    if is_report(summary):
        return (*found, None) if (found := main_measure(summary)) else None
    if is_bench(summary):
        parts = summary["languages"] if len(summary["languages"]) > 1 else summary["categories"]
        return "accuracy", {"overall": summary["overall"]} | (parts if len(parts) > 1 else {}), 0.5
    if is_compare(summary):
        means = {name: policy["mean"] for name, policy in summary["policies"].items()}
        deciding = next(iter(next(iter(means.values()))))
        return MEASURE_NAMES[deciding], {name: mean[deciding] for name, mean in means.items()}, None
    if is_style(summary):
        whose = "reward" if "reward" in summary else "labels"
        return (
            f"what the {whose} favour{'s' * (whose == 'reward')}, in log-odds",
            summary.get("reward", summary["data"]),
            0,
        )
    if is_judge_check(summary):
        return "share of faults noticed", {name: fault["noticed"] for name, fault in summary["faults"].items()}, None
    validation = summary.get("validation", {})
    if "accuracy" in validation:
        rows = {"picking the longer": validation["longer"]["accuracy"]} if "longer" in validation else {}
        rows["the model"] = validation["accuracy"]
        languages = validation.get("languages", {})
        return "accuracy on held-out pairs", rows | (languages if len(languages) > 1 else {}), 0.5
    return None
