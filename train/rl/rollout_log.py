"""rollouts.jsonl, which has a line for each sampled response, and the metrics and the summary that come from it."""

from statistics import fmean
from typing import Any

from ...core.files import read_jsonl
from ...core.job import Findings
from ...core.run_folder import RunFolder
from ...models.sampling.rollouts import Rollout
from ...rewards.interface import Score
from ...stats.intervals import mean
from ..summary import Quarter, TrainingSummary, quarters

FILE = "rollouts.jsonl"
HOW_TO_READ = (
    "The quarters' figures are of the training rollouts, whose prompts differ from step to step. KL is in nats for a "
    "whole response, and entropy for a token."
)

Row = dict[str, Any]


def row(step: int, row_id: int | str, rollout: Rollout, score: Score) -> Row:
    """A rollout's line. It has `kl` where there is a reference, and `parts` where the reward is a mix."""
    line = {"step": step, "id": row_id, "response": rollout.text, "reward": score.value, "error": score.error}
    line |= {"finished": rollout.finished, "reward_truncated": score.truncated, "tokens": len(rollout.ids)}
    if len(rollout.log_ref):
        line["kl"] = rollout.kl
    if parts := score.parts():
        line["parts"] = parts
    return line


def metrics(rows: list[Row]) -> dict[str, float]:
    """A step's means. Those of the reward and its parts are over the rollouts that have a reward."""
    means = {name: fmean(row[name] for row in rows) for name in ("kl", "tokens", "finished") if name in rows[0]}
    rewarded = [row for row in rows if row["reward"] is not None]
    means["reward_failures"] = len(rows) - len(rewarded)
    if rewarded:
        means["reward"] = fmean(row["reward"] for row in rewarded)
        for part in rewarded[0].get("parts", ()):
            means[f"reward/{part}"] = fmean(row["parts"][part] for row in rewarded)
    return means


def summary(run: RunFolder, steps: int) -> TrainingSummary:
    rows = read_jsonl(run.path / FILE)
    first, last = quarters([row for row in rows if row["reward"] is not None], steps)
    return {
        "rollouts": len(rows),
        "failures": sum(row["reward"] is None for row in rows),
        "cut_off": sum(not row["finished"] for row in rows),
        "scored_truncated": sum(row["reward_truncated"] for row in rows),
        "first_quarter": _quarter(first),
        "last_quarter": _quarter(last),
    }


def _quarter(rows: list[Row]) -> Quarter:
    """A run that was resumed with other settings may have `kl` or a part in some rows only."""
    ids = [row["id"] for row in rows]
    quarter: Quarter = {"reward": mean([row["reward"] for row in rows], ids)}
    if all("kl" in row for row in rows):
        quarter["kl"] = mean([row["kl"] for row in rows], ids)
    quarter["tokens"] = mean([row["tokens"] for row in rows], ids)
    if rows and "parts" in rows[0]:
        in_every_row = [part for part in rows[0]["parts"] if all(part in row.get("parts", ()) for row in rows)]
        quarter["parts"] = {part: mean([row["parts"][part] for row in rows], ids) for part in in_every_row}
    return quarter


def findings(summary: Any) -> Findings:
    yield "reward, first quarter", summary["first_quarter"]["reward"]
    yield "reward, last quarter", summary["last_quarter"]["reward"]
