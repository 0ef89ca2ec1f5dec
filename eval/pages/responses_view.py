"""A few of a policy's responses before and after its training, for the report."""

from pathlib import Path
from typing import Any, TypedDict

from ...core.files import read_jsonl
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
        rows = [row for row in read_jsonl(folder / MONITOR_SAMPLES_FILE) if row["step"] in (0, monitor["step"])]
        for place in range(min(EXAMPLES, monitor["prompts"])):
            samples = [row for row in rows if row["row"] == place]
            first, last = samples[0], samples[-1]
            shown.append(_shown(f"held-out row {first['id']}", first["prompt_end"], [first, last]))
        return shown
    rows = read_jsonl(folder / "rollouts.jsonl")
    for step in dict.fromkeys(row["step"] for row in rows[:1] + rows[-1:]):
        shown.append(_shown(f"step {step}", None, [row for row in rows if row["step"] == step][:EXAMPLES]))
    return shown


def _shown(title: str, prompt: str | None, rows: list[dict[str, Any]]) -> SampledResponses:
    return {"title": title, "prompt": prompt, "responses": [{key: row.get(key) for key in SHOWN} for row in rows]}
