"""What a page opens with: whether the run worked, what is wrong, what to try next, and the plot that shows it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from ...core.job import Summary, load_job
from ..findings import caveats, conclusions, stages_of
from ..summaries import is_loop, is_unfinished
from ..verdicts import Outcome, Verdict, faults, overall, verdict
from .main_plot import main_plot

HEADINGS = {
    "worked": "It worked",
    "partly": "It worked in part",
    "failed": "It did not work",
    "unclear": "It is not clear that it worked",
    "unmeasured": "It has not been measured",
}
STATES = {"running": "Still running", "interrupted": "Interrupted", "failed": "Stopped by an error"}
# What to try where a summary has counted one of these.
ADVICE = {
    "failures": "Find why the reward failed in the `error` of its rows. A rerun retries a server's faults.",
    "truncated": "Raise `max_length`, so that the model sees whole rows.",
    "cut_off": "Raise `sampling.max_new_tokens`, unless responses are meant to be cut off.",
    "contradictions": "Run `inspect` to see the rows whose labels contradict one another.",
    "bad_rows": "Mend the rows in bad_rows.jsonl.",
}


class StageLine(NamedTuple):
    name: str
    outcome: Outcome
    said: str


@dataclass(frozen=True)
class Answer:
    heading: str
    outcome: Outcome
    said: list[str]
    wrong: list[str]
    advice: list[str]
    plot: Figure | None
    stages: list[StageLine] = field(default_factory=list)


def answer(job: str, folder: Path, summary: Summary) -> Answer:
    if is_loop(summary):
        return _of_loop(job, folder, summary)
    found = verdict(load_job(job), summary)
    said = [*_state(summary), *found.said]
    wrong = [*faults(summary), *(line.removeprefix(f"{job}: ") for line in caveats(job, job, summary))]
    outcome = "done" if is_unfinished(summary) else found.outcome
    return Answer(_heading(outcome, summary), outcome, said, wrong, _advice(found, summary), main_plot(folder, summary))


def _of_loop(job: str, folder: Path, summary: Summary) -> Answer:
    """A loop is judged by the stages that it concludes with, or else by those of its policy's round, or else by all."""
    stages = summary["stages"]
    verdicts = {name: verdict(load_job(stage_job), stage) for name, stage_job, stage in stages_of(summary)}
    rounds = summary.get("rounds", [])
    policys_round = next((one for one in reversed(rounds) if one["promoted"]), rounds[-1] if rounds else None)
    deciding = list(summary.get("conclusions", policys_round["stages"].values() if policys_round else stages))
    outcome = overall(verdicts[name].outcome for name in deciding)
    if rounds and not summary["policy"]:
        outcome = "failed"
    elif is_unfinished(summary):
        outcome = "done"
    lines = []
    for name in deciding if "conclusions" not in summary else ():
        said = [*summary["stages"][name].get("unfinished", {}).get("doing", []), *verdicts[name].said, "Finished."]
        is_begun = is_unfinished(stages[name]) and len(said) == 1
        lines.append(StageLine(name, verdicts[name].outcome, "Begun." if is_begun else said[0]))
    wrong = [f"round {one['round']}: {gate['reason']}" for one in rounds for gate in one["gates"] if not gate["passed"]]
    wrong += [f"{name}: {line}" for name in deciding for line in faults(stages[name])]
    wrong += sorted(caveats(job, job, summary), key=lambda line: line.partition(":")[0] not in deciding)
    advised = [name for name in deciding if verdicts[name].outcome != "unmeasured" or outcome == "unmeasured"]
    advice = [f"{name}: {line}" for name in advised for line in _advice(verdicts[name], stages[name])]
    latest_first = deciding[::-1]
    by_weight = sorted(latest_first, key=lambda name: verdicts[name].outcome in ("done", "unmeasured"))
    plots = (main_plot(folder / name, stages[name], f"{name}: ") for name in by_weight)
    said = [*_state(summary), *(conclusions(summary) or summary.get("findings", []))]
    return Answer(_heading(outcome, summary), outcome, said, wrong, advice, next(filter(None, plots), None), lines)


def _heading(outcome: Outcome, summary: Summary) -> str:
    return STATES[summary["unfinished"]["status"]] if is_unfinished(summary) else HEADINGS.get(outcome, "The result")


def _state(summary: Summary) -> list[str]:
    """What an unfinished run was last seen doing, and why it stopped."""
    state = summary.get("unfinished")
    if not state:
        return []
    said = [state["error"]] if "error" in state else []
    doing = "; ".join(state["doing"])
    if state["status"] == "failed":
        return [*said, "Once that is mended, the same command goes on from what was saved."]
    if state["at"]:
        said.append(f"At {state['at']}: {doing}." if doing else f"Last seen at {state['at']}.")
    return said + ([] if state["status"] == "running" else ["The same command goes on from what was saved."])


def _advice(found: Verdict, summary: Summary) -> list[str]:
    cut_off = sum(policy.get("cut_off", 0) for policy in summary.get("policies", {}).values())
    counts = {"cut_off": cut_off} | summary
    too_early = is_unfinished(summary) and found.outcome == "unclear"
    return list(filter(None, ["" if too_early else found.advice, *(ADVICE[key] for key in ADVICE if counts.get(key))]))
