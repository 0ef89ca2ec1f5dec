"""The `best_of` job: keep each prompt's best response, and show what more candidates are worth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import ranks
from ..core.errors import RunError
from ..core.files import write_jsonl
from ..core.job import Findings, Job, Summary
from ..core.run_folder import RunFolder
from ..core.store import subset
from ..data.cleaning.loss_columns import without_labels
from ..data.readers.rows import BEST_FILE
from ..data.readers.samples import SCORED_FILE
from ..data.records import Group, Sample, clusters
from ..llm.spending import Forecast
from ..rewards.interface import RewardKind, Score, Scorer, moved_key, reward_at
from ..rewards.registry import RewardConfig
from ..rewards.saved_scores import scored_rows
from ..stats.best_of_n import chances_of_winning
from ..stats.intervals import Estimate, mean
from ..stats.significance import sign_beyond_chance
from ..stats.wording import figure
from .pairing.candidates import CandidatesConfig, Pool, usable_ones
from .pairing.rules import length
from .pairing.summary import count_samples


class BestOfConfig(CandidatesConfig):
    reward: RewardConfig
    second_reward: RewardConfig | None = None
    """A reward that has no part in the choice, given as `reward` is. Its curve shows where optimising stops helping."""
    allow_cut_off: bool = False
    """Also keep candidates that were cut off at sampling.max_new_tokens."""

    def rewards(self) -> Mapping[str, RewardKind]:
        return {"reward": self.reward} | ({"second_reward": self.second_reward} if self.second_reward else {})


class _Ranked(NamedTuple):
    """A prompt's candidates that have a reward."""

    prompt: int
    draws: int
    """All its candidates, with those that failed or were cut off."""
    places: list[int]
    """Among its usable ones."""
    measures: dict[str, NDArray]
    """Each is [places]: `reward`, `words`, and any `second_reward`, which is NaN where it failed."""


def best_of(config: BestOfConfig, run: RunFolder) -> Mapping[str, Any]:
    """All ranks sample and score. The first alone returns a summary."""
    pool = Pool(config)
    for key, reward in config.rewards().items():
        with reward_at(key):
            reward.check(pool.bare_prompts())
    sampled = pool.candidates(run)
    usable = usable_ones(sampled, config.allow_cut_off)
    if not (answered := [index for index, samples in enumerate(usable) if samples]):
        run.forget("sampling")
        raise RunError("Every candidate was cut off. Raise sampling.max_new_tokens, or set allow_cut_off=true.")
    scores: dict[str, Sequence[list[Score]]] = {}
    for key, reward in config.rewards().items():
        with reward_at(key):
            scores[key] = Scorer(reward, run).score_all(
                pool.groups(usable, answered), f"scoring by the {key.replace('_', ' ')}"
            )
    if not ranks.is_first():
        return {}

    scored = map(scored_rows, subset(pool.prompts, answered), subset(usable, answered), scores["reward"])
    write_jsonl(run.path / SCORED_FILE, chain.from_iterable(scored))
    ranked = []
    for place, index in enumerate(answered):
        values = {
            key: np.array([score.value for score in by_prompt[place]], dtype=float) for key, by_prompt in scores.items()
        }
        values["words"] = np.array(list(map(length, usable[index])), dtype=float)
        if places := np.flatnonzero(~np.isnan(values["reward"])).tolist():
            ranked.append(
                _Ranked(index, len(sampled[index]), places, {key: row[places] for key, row in values.items()})
            )
    write_jsonl(
        run.path / BEST_FILE, (_best(pool.prompts[one.prompt], usable[one.prompt], one).to_row() for one in ranked)
    )

    all_scores = [chain.from_iterable(by_prompt) for by_prompt in scores.values()]
    troubles = np.array([(score.value is None, score.truncated) for score in chain(*all_scores)]).sum(0).tolist()
    counts = {"rows": len(pool.rows), "prompts": len(pool.prompts), **count_samples(sampled), "kept": len(ranked)}
    counts |= {"unanswered": len(pool.prompts) - len(ranked), "failures": troubles[0], "scored_truncated": troubles[1]}
    return (
        counts
        | _Curves(ranked, clusters(subset(pool.prompts, (one.prompt for one in ranked)), Group.document_key)).summary()
    )


def _best(prompt: Group, samples: list[Sample], ranked: _Ranked) -> Group:
    rewards = ranked.measures["reward"]
    sample = samples[ranked.places[rewards.argmax()]]
    meta = without_labels(prompt.meta) | {"reward": float(rewards.max())}
    return replace(prompt.with_responses([sample.text]), meta=meta, sampled_ids=[sample.ids] if sample.ids else ())


class _Curves:
    """The expected measures of the response with the highest reward among n, for n = 1, 2, 4 and so on."""

    def __init__(self, ranked: list[_Ranked], prompt_clusters: list[int]) -> None:
        most = median_high(one.draws for one in ranked)  # Beyond it, most prompts could add nothing.
        self._sizes = sorted({*(2**power for power in range(most.bit_length())), most})
        self._clusters = np.array(prompt_clusters)
        chances = [[chances_of_winning(one.measures["reward"], one.draws, n) for n in self._sizes] for one in ranked]
        self._expected = {  # [prompts, sizes]
            name: np.array([np.array(rows) @ one.measures[name] for rows, one in zip(chances, ranked, strict=True)])
            for name in ranked[0].measures
        }

    def summary(self) -> Summary:
        curve = {
            str(n): {name: self._mean(values[:, place]) for name, values in self._expected.items()}
            for place, n in enumerate(self._sizes)
        }
        gains = {name: self._gain(name, 0, -1) for name in self._expected}
        return {"curve": curve, "gain": gains, "findings": list(self._sentences(gains))}

    def _mean(self, values: NDArray) -> Estimate:
        known = ~np.isnan(values)
        return mean(values[known], self._clusters[known].tolist())

    def _gain(self, name: str, start: int, end: int) -> Estimate:
        return self._mean(self._expected[name][:, end] - self._expected[name][:, start])

    def _sentences(self, gains: dict[str, Estimate]) -> Iterator[str]:
        sizes, last = self._sizes, len(self._sizes) - 1
        yield (
            f"From one candidate to the best of {sizes[-1]}, the reward changes by {figure(gains['reward'], '+.3f')} "
            f"and the number of words by {figure(gains['words'], '+.1f')}."
        )
        if "second_reward" not in gains:
            yield "The reward that chooses can only rise. Set `second_reward` to see whether the responses get better."
            return
        steps = [self._gain("second_reward", *step) for step in pairwise(range(len(sizes)))]
        helps_until = max((place for place, step in enumerate(steps, 1) if sign_beyond_chance(step) > 0), default=0)
        rise, after = self._gain("second_reward", 0, helps_until), self._gain("second_reward", helps_until, last)
        if helps_until == last > 0 or sign_beyond_chance(after) > 0:
            in_all = figure(gains["second_reward"], "+.3f")
            yield f"The second reward changes by {in_all}, and is still rising at {sizes[-1]}."
        elif helps_until:
            yield (
                f"Optimising stops helping at about {sizes[helps_until]} candidates. The second reward changes by "
                f"{figure(rise, '+.3f')} up to there, and by {figure(after, '+.3f')} from there to {sizes[-1]}."
            )
        else:
            yield f"No doubling raises the second reward beyond chance. In all, it changes by {figure(after, '+.3f')}."
        if sign_beyond_chance(after) < 0:
            yield "So the reward is over-optimised: what it likes most is worse by the second reward."


def forecast(config: BestOfConfig) -> dict[str, Forecast]:
    pool = Pool(config)
    candidates, spent = pool.rehearse()
    usable = usable_ones(candidates, config.allow_cut_off)
    groups = pool.groups(usable, [index for index, samples in enumerate(usable) if samples])
    for place, reward in config.rewards().items():
        spent |= {moved_key(key, place): cost for key, cost in reward.forecast(groups).items()}
    return spent


def findings(summary: Summary) -> Findings:
    for name, gain in summary["gain"].items():
        yield f"change in {name.replace('_', ' ')}, from one candidate to the best of all", gain


INTRODUCTION = (
    "Each prompt's best candidate is in best.jsonl. The curve is the mean over all ways to draw n candidates."
)
JOB = Job("best_of", BestOfConfig, best_of, findings, forecast=forecast, introduction=INTRODUCTION)
