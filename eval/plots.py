"""The report's figures, as SVG images that need no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE = "#2563a8"
CURVES = ("loss", "accuracy", "eval_accuracy", "eval_loss", "reward", "kl", "tokens", "value_loss", "grad_norm")
CURVES += ("format_reward", "accuracy_reward")


def training_curves(metrics: Sequence[Mapping[str, Any]]) -> str | None:
    """A data URL of one panel for each main metric, or None if nothing was logged."""
    names = [name for name in CURVES if any(name in row for row in metrics)]
    if not names:
        return None
    columns = min(3, len(names))
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(9.6, 2.1 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        steps, values = zip(*((row["step"], row[name]) for row in metrics if name in row), strict=True)
        axes = figure.add_subplot(rows, columns, place)
        axes.plot(steps, values, color=BLUE, linewidth=1.2, marker="o" if len(steps) < 25 else None, markersize=3)
        _label(axes, name.replace("_", " "), "step")
    return _data_url(figure)


def distributions(dimensions: Mapping[str, Sequence[float]]) -> str | None:
    """A data URL of one histogram for each dimension that was scored from 0 to 10, or None if none was."""
    if not dimensions:
        return None
    figure = Figure(figsize=(9.6, 2.1), layout="constrained")
    panels = figure.subplots(1, len(dimensions), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(panels, dimensions.items(), strict=True):
        axes.hist(values, bins=[edge - 0.5 for edge in range(12)], color=BLUE, rwidth=0.85)
        _label(axes, name, "score")
    panels[0].set_ylabel("responses", fontsize=8)
    panels[0].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _data_url(figure)


def _label(axes: Any, title: str, x: str) -> None:
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlabel(x, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
