"""The report's figures, as SVG images that need no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE = "#2563a8"
CURVES = ("loss", "accuracy", "eval_accuracy", "reward", "kl", "tokens", "value_loss", "grad_norm")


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
        axes.set_title(name.replace("_", " "), fontsize=10, loc="left")
        axes.set_xlabel("step", fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
