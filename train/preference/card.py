"""A reward model's card: the README.md in its folder, which may be published with it."""

import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined

from ...core.files import write_text
from ...data.cleaning.selection import describe
from ...stats.intervals import Estimate
from ..summary import TrainingSummary
from .preferences import PreferenceConfig

MARKUP = re.compile(r"[\\`*_\[\]<>|&#!~$:]")


def write_card(
    folder: Path, config: PreferenceConfig, summary: TrainingSummary, max_length: int, generative: bool
) -> None:
    header = {"library_name": "transformers", "tags": ["reward-model", "prefloop"]}
    header |= {"pipeline_tag": "text-generation" if generative else "text-classification"}
    header |= {} if Path(config.model).expanduser().exists() else {"base_model": config.model}
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "name": _public_name, "estimate": _estimate}
    card = environment.from_string(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")).render(
        header=yaml.safe_dump(header, sort_keys=False),
        config=config,
        generative=generative,
        summary=summary,
        counts=describe({key: value for key, value in summary.items() if isinstance(value, int)}),
        validation=summary.get("validation"),
        max_length=max_length,
    )
    write_text(folder / "README.md", card)


def _as_text(value: Any) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def _public_name(name: str) -> str:
    """A hub id, or the last part of a path: the rest tells of its owner's machine."""
    path = Path(name).expanduser()
    return _as_text(path.resolve().name if path.exists() else name)


def _estimate(estimate: Estimate) -> str:
    if estimate["value"] is None:
        return "–"
    ends = "" if estimate["low"] is None else f" ({estimate['low']:.3f} to {estimate['high']:.3f})"
    return f"{estimate['value']:.3f}{ends}"
