"""A few of a policy's responses before and after its training, for the report."""

from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypedDict

from ...core.files import jsonl_rows
from ...core.job import Summary
from ...core.run_folder import MONITOR_SAMPLES_FILE
from .pairs_view import EXAMPLES

SHOWN = ("step", "reward", "response")


class SampledResponses(TypedDict):
    title: str
    prompt: str | None
    responses: list[dict[str, Any]]
    """Each has the keys of `SHOWN`. The reward is None where it failed, or where the run has none."""


def sample_responses(folder: Path, summary: Summary) -> list[SampledResponses]:
    """The monitor's first prompts at the start and in the end, or else the first and the last step's first rollouts."""
    shown = []
    if monitor := summary.get("monitor"):
        rows = [
            row
            for row in jsonl_rows(folder / MONITOR_SAMPLES_FILE)
            if row["step"] in (0, monitor["step"]) and row["row"] < EXAMPLES
        ]
        for place in sorted({row["row"] for row in rows}):
            samples = [row for row in rows if row["row"] == place]
            first, last = samples[0], samples[-1]
            shown.append(_shown(f"held-out row {first['id']}", first["prompt_end"], [first, last]))
        return shown
    for step, of_step in groupby(jsonl_rows(folder / "rollouts.jsonl"), lambda row: row["step"]):
        shown[1:] = [_shown(f"step {step}", None, list(islice(of_step, EXAMPLES)))]  # The first one stays.
    return shown


def _shown(title: str, prompt: str | None, rows: list[dict[str, Any]]) -> SampledResponses:
    return {"title": title, "prompt": prompt, "responses": [{key: row.get(key) for key in SHOWN} for row in rows]}
