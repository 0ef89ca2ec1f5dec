"""The report's figures. Each function returns None where it has nothing to draw."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...core.files import jsonl_rows
from ..summaries import Estimates, is_best_of, is_style
from .grids import known
from .wording import measure_in_words

COLOURS = ("#2563a8", "#e07b28", "#2e8b4f", "#8a56b0", "#c6372a", "#5b6675")
CURVES = ("loss", "accuracy", "eval_accuracy", "eval_loss", "reward", "kl", "tokens", "value_loss", "grad_norm")
CURVES += ("format_reward", "accuracy_reward", "entropy", "clip_fraction", "explained_variance", "finished")
MONITOR_CURVE = re.compile(r"monitor/\w+(?<!_low)(?<!_high)")
BENCHMARK_CURVE = re.compile(r"bench/[^/]+/overall")
Logs = Mapping[str, Sequence[Mapping[str, Any]]]  # Each run's metrics.
WIDTH, NARROW_WIDTH = 9.6, 5.4
MOST_POINTS = 400  # Of a curve.
DASHES = ("-", "--", ":", "-.")  # For the runs that come after the colours have been used.
LITERAL = {"parse_math": False}  # A name with two dollar signs is no formula.


def thinned_log(folder: Path) -> list[dict[str, Any]]:
    """The metrics that can be drawn. Of a long run's steps, only evenly spaced ones are kept, and all measurements."""
    steps: list[dict[str, Any]] = []
    measurements, spacing, count = [], 1, 0
    for row in jsonl_rows(folder / "metrics.jsonl"):
        if "loss" not in row and "reward" not in row:
            measurements.append(row)
            continue
        if count % spacing == 0:
            steps.append({name: value for name, value in row.items() if name.partition("/")[0] in (*CURVES, "step")})
        count += 1
        if len(steps) > MOST_POINTS:
            steps, spacing = steps[::2], 2 * spacing
    return steps + measurements


def one_curve(prefix: str, rows: Sequence[Mapping[str, Any]], name: str) -> Figure:
    figure = Figure(figsize=(NARROW_WIDTH, 2.4), layout="constrained")
    _curve(figure.add_subplot(), {"": rows}, name, prefix)
    return figure


def one_of_intervals(title: str, rows: Estimates, no_effect: float | None) -> Figure:
    figure = Figure(figsize=(NARROW_WIDTH, 0.8 + 0.27 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    _intervals(axes, {fill(name, 32): estimate for name, estimate in rows.items()}, no_effect)
    _label(axes, "", "")
    axes.tick_params(labelsize=9)
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, **LITERAL)
    return figure


def training_curves(runs: Logs) -> Figure | None:
    """The usual metrics that were logged, each followed by its parts, such as reward/NAME, and then the benchmarks."""
    logged, names = _logged(runs), []
    for curve in CURVES:
        names += [curve] if curve in logged else []
        names += [name for name in logged if name.startswith(f"{curve}/")]
    return curves(runs, names + list(filter(BENCHMARK_CURVE.fullmatch, logged)))


def monitor_curves(runs: Logs) -> Figure | None:
    return curves(runs, list(filter(MONITOR_CURVE.fullmatch, _logged(runs))))


def curves(runs: Logs, names: Sequence[str]) -> Figure | None:
    """One panel for each metric, with a line for each run."""
    if not names:
        return None
    figure, panels = _panels(len(names), 2.1)
    lines = {}
    for axes, name in zip(panels, names, strict=True):
        lines |= _curve(axes, runs, name)
    if len(runs) > 1:
        _legend(figure, lines)
    return figure


def _curve(axes: Any, runs: Logs, name: str, prefix: str = "") -> dict[str, Any]:
    """Draw one metric, and return the line of each run that has it."""
    lines = {}
    for place, (run, rows) in enumerate(runs.items()):
        if not (rows := [row for row in rows if row.get(name) is not None]):
            continue
        steps, colour = [row["step"] for row in rows], COLOURS[place % len(COLOURS)]
        style = {"ls": DASHES[place // len(COLOURS) % len(DASHES)], "marker": "o" if len(steps) < 25 else None}
        (lines[run],) = axes.plot(steps, [row[name] for row in rows], color=colour, lw=1.2, ms=3, **style)
        lows, highs = [row.get(f"{name}_low") for row in rows], [row.get(f"{name}_high") for row in rows]
        if None not in lows + highs:
            axes.vlines(steps, lows, highs, color=colour, alpha=0.35)
    measure = measure_in_words(name.removesuffix("/overall").removeprefix("monitor/"))
    _label(axes, prefix + (f"held out: {measure}" if name.startswith("monitor/") else measure), "step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return lines


def distributions(dimensions: Mapping[str, Sequence[float]]) -> Figure | None:
    """One histogram for each dimension that was scored from 0 to 10."""
    if not dimensions:
        return None
    figure = Figure(figsize=(WIDTH, 2.1), layout="constrained")
    panels = figure.subplots(1, len(dimensions), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(panels, dimensions.items(), strict=True):
        axes.hist(values, bins=[edge - 0.5 for edge in range(12)], color=COLOURS[0], rwidth=0.85)
        _label(axes, name, "score")
    panels[0].set_ylabel("responses", fontsize=8)
    panels[0].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def style_chain(summary: Mapping[str, Any]) -> Figure | None:
    """The labels' and the reward's tastes, each change's effect, and the policies' drift beside the data's skew."""
    if not is_style(summary):
        return None
    panels = [
        ("the labels", "log-odds per deviation", summary["data"]),
        ("the reward, beyond the labels", "log-odds per deviation", summary.get("reward", {})),
        ("changes of style alone", "typical margins", summary.get("changes", {})),
    ]
    drifts = {name: policy["change"] for name, policy in summary.get("policies", {}).items() if "change" in policy}
    for feature, skew in summary["skew"].items():
        rows = {"chosen less rejected": skew}
        rows |= {f"{name} less baseline": change[feature] for name, change in drifts.items()}
        if drifts and any(estimate["value"] for estimate in rows.values()):
            panels.append((f"drift in {feature.replace('_', ' ')}", "count per response", rows))
    panels = [(title, unit, known(rows)) for title, unit, rows in panels if known(rows)]
    if not panels:
        return None
    figure, all_axes = _panels(len(panels), 2.3)
    for axes, (title, unit, rows) in zip(all_axes, panels, strict=True):
        _intervals(axes, rows)
        _label(axes, title, unit)
    return figure


def best_of_curves(summary: Mapping[str, Any]) -> Figure | None:
    """Each measure of the best of n candidates, against n."""
    if not is_best_of(summary):
        return None
    sizes, points = list(map(int, summary["curve"])), list(summary["curve"].values())
    figure, panels = _panels(len(points[0]), 2.4)
    for axes, name in zip(panels, points[0], strict=True):
        value, low, high = ([point[name][end] for point in points] for end in ("value", "low", "high"))
        axes.plot(sizes, value, color=COLOURS[0], marker="o", ms=4)
        if None not in low:
            axes.fill_between(sizes, low, high, color=COLOURS[0], alpha=0.15, lw=0)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        _label(axes, name.replace("_", " "), "candidates")
    return figure


def as_image(figure: Figure, form: str) -> bytes:
    """Draw a figure. An SVG keeps its text as text, so that the browser finds a font for any script."""
    image = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format=form, dpi=130, metadata={"Date": None})
    return image.getvalue()


def _logged(runs: Logs) -> list[str]:
    """The names of the metrics that have any value, in the order in which they first came."""
    names: dict[str, None] = {}
    for rows in runs.values():
        for row in rows:
            names |= {name: None for name, value in row.items() if value is not None}
    return list(names)


def _intervals(axes: Any, rows: Estimates, no_effect: float | None = 0) -> None:
    if no_effect is not None:
        axes.axvline(no_effect, color="#aab2bd", lw=1)
    for place, estimate in enumerate(rows.values()):
        axes.plot([estimate["low"], estimate["high"]], [place, place], color=COLOURS[0], lw=2)
        axes.plot(estimate["value"], place, "o", color=COLOURS[0], ms=5)
    axes.set_yticks(range(len(rows)), [name if "=" in name else name.replace("_", " ") for name in rows], **LITERAL)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    columns = min(3, count)
    rows = ceil(count / columns)
    figure = Figure(figsize=(WIDTH, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    legend = figure.legend(lines.values(), lines.keys(), loc="outside upper left", ncols=4, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set(**LITERAL)


def _label(axes: Any, title: str, x: str) -> None:
    axes.set_title(title, fontsize=10, loc="left", **LITERAL)
    axes.set_xlabel(x, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
