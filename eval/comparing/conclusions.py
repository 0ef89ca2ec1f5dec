"""A comparison in sentences, which give a figure only for what is beyond chance."""

from collections.abc import Iterator

from ...stats.significance import sign_beyond_chance
from ...stats.wording import counted, figure, listed
from ..summaries import ComparedPolicy, CompareSummary
from .comparison import PERCENTAGES, standing
from .records import BASELINE

# The measures that get a sentence, beside the one that decides the wins.
SUBJECTS = {
    "reward": "the reward",
    "rating": "the judge's rating",
    "supported": "the share of statements that the document supports",
    "has_answer": "the share of answers that hold the right one",
    "supported_statements": "the number of supported statements in an answer",
    "length": "the number of words in an answer",
}
OVERLAPS = {"f1": "F1", "rouge_l": "ROUGE-L"}
SHARES = ("supported", "has_answer")


def conclusions(summary: CompareSummary) -> Iterator[str]:
    """For each policy, one paragraph: how it stands to the baseline, and what changed."""
    for name, policy in summary["policies"].items():
        if name != BASELINE:
            opening = f"On {counted(summary['prompts'], 'prompts')}, {name} {standing(policy)} the baseline."
            yield " ".join([opening, *_changes(summary["policies"][BASELINE], policy, summary["prompts"])])


def _changes(baseline: ComparedPolicy, policy: ComparedPolicy, prompts: int) -> Iterator[str]:
    assert "change" in policy
    deciding, *others = policy["change"]
    unchanged, untested = [], []
    for measure in [deciding, *(other for other in others if other in SUBJECTS)]:
        subject, change = (SUBJECTS | OVERLAPS)[measure], policy["change"][measure]
        if not (sign := sign_beyond_chance(change)):
            (untested if change["low"] is None else unchanged).append(subject)
            continue
        form, unit = ".0f" if measure in PERCENTAGES else ".2f", "%" * (measure in SHARES)
        before, after = baseline["mean"][measure], policy["mean"][measure]
        said = f"{subject[0].upper()}{subject[1:]} {'rises' if sign > 0 else 'falls'}"
        if before["n"] == after["n"] == change["n"]:  # Otherwise the two means are of different prompts.
            said += f" from {before['value']:{form}}{unit} to {after['value']:{form}}{unit},"
        said += f" by {figure(change, form, ' points' if unit else '', factor=sign)}"
        yield f"{said}." if change["n"] == prompts else f"{said}, on the {change['n']:,} that have it for both."
    if unchanged:
        yield f"There is no change beyond chance in {listed(unchanged)}."
    if untested:
        yield f"Too few prompts were measured to test {listed(untested)}."
