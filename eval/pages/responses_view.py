"""A few of a policy's responses before and after its training, for the report."""

from pathlib import Path
from typing import Any

from ...core.files import read_jsonl
from ...core.run_folder import MONITOR_SAMPLES_FILE
from .pairs_view import EXAMPLES

SHOWN = ("step", "reward", "response")


def sample_responses(folder: Path, summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The monitor's first prompts at the start and in the end, or else the first and the last step's first rollouts."""
    if monitor := summary.get("monitor"):
        rows = [row for row in read_jsonl(folder / MONITOR_SAMPLES_FILE) if row["step"] in (0, monitor["step"])]
        prompts = ([row for row in rows if row["row"] == place] for place in range(min(EXAMPLES, monitor["prompts"])))
        return [_shown(f"held-out row {own[0]['id']}", own[0]["prompt_end"], [own[0], own[-1]]) for own in prompts]
    rows = read_jsonl(folder / "rollouts.jsonl")
    steps = dict.fromkeys(row["step"] for row in rows[:1] + rows[-1:])
    return [_shown(f"step {step}", None, [row for row in rows if row["step"] == step][:EXAMPLES]) for step in steps]


def _shown(title: str, prompt: str | None, rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"title": title, "prompt": prompt, "responses": [{key: row[key] for key in SHOWN} for row in rows]}
