"""Getting each prompt's candidates scored, and pairing them by those scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...core.files import write_jsonl
from ...core.run_folder import RunFolder
from ...data.readers.samples import SCORED_FILE
from ...data.records import Group, Sample
from ...rewards.interface import RewardKind, Score, Scorer
from ...rewards.saved_scores import UNJUDGED, is_unjudged, scored_rows
from .rules import Outcome, Pair, PairingRules, choose, obstacle
from .summary import ScoreTally, ScoringSummary

Candidates = Sequence[list[Sample]]
"""Each prompt's samples."""

# Saved progress goes by a prompt's place among those that are scored, so each choice of prompts has its own label.
ALL, PAIRABLE = "scoring", "scoring the prompts that can give a pair"


def worth_scoring(candidates: Candidates, rules: PairingRules | None) -> list[int]:
    """The indices of the prompts that can give a pair under the rules. Without rules, those that have a candidate."""
    return [index for index, samples in enumerate(candidates) if samples and not (rules and obstacle(samples, rules))]


def score_candidates(
    candidates: Candidates,
    groups_at: Callable[[Sequence[int]], Sequence[Group]],
    reward: RewardKind,
    rules: PairingRules | None,
    run: RunFolder,
) -> Iterator[list[Score]]:
    """Score the prompts that are `worth_scoring`, and return the scores of every prompt, in order."""
    answered, indices = worth_scoring(candidates, None), worth_scoring(candidates, rules)
    if run.has_saved(ALL) or run.has_saved(f"{ALL} by document"):  # A run that began by scoring all goes on so.
        indices = answered
    results = Scorer(reward, run).score_all(groups_at(indices), ALL if indices == answered else PAIRABLE)
    places = {index: place for place, index in enumerate(indices)}
    return (
        results[places[index]] if index in places else [UNJUDGED] * len(samples)
        for index, samples in enumerate(candidates)
    )


def pair_by_score(
    prompts: Sequence[Group], candidates: Candidates, scores: Iterable[list[Score]], rules: PairingRules, run: RunFolder
) -> tuple[list[Outcome], ScoringSummary]:
    """Pair each prompt's candidates, and write scored.jsonl.

    The scores may not fit in memory, so all of this takes one pass over them.
    """
    outcomes: list[Outcome] = []
    tally, lacking_scores = ScoreTally(), 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal lacking_scores
        for index, (prompt, samples, sample_scores) in enumerate(zip(prompts, candidates, scores, strict=True)):
            if sample_scores and all(map(is_unjudged, sample_scores)):
                reason = obstacle(samples, rules)
                lacking_scores += reason is None
                outcomes.append(reason or "too_few_scores")
            else:
                outcomes.append(_best_pair(samples, sample_scores, rules))
            for score in sample_scores:
                tally.add(score, index)
            yield from scored_rows(prompt, samples, sample_scores)

    write_jsonl(run.path / SCORED_FILE, rows())
    summary = tally.summary()
    if lacking_scores:
        summary["note"] = (
            f"these rules could pair {lacking_scores} of the prompts that the earlier run did not judge. "
            "Set `reward` to have them judged"
        )
    return outcomes, summary


def _best_pair(samples: list[Sample], scores: Sequence[Score], rules: PairingRules) -> Outcome:
    values: list[Any] = [score.value for score in scores]  # `choose` takes none that is None.
    if isinstance(choice := choose(samples, values, rules), str):
        return choice
    chosen, rejected = choice
    return Pair(
        samples[chosen], samples[rejected], {"chosen_score": values[chosen], "rejected_score": values[rejected]}
    )
