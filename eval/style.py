"""The `style` job: how length and markdown weigh in the data, in a reward, and in what policies write."""

from collections.abc import Sequence
from dataclasses import replace
from heapq import nsmallest
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ..data.config import JobConfig
from ..data.files import write_jsonl
from ..data.records import Group, Sample, as_text, clusters, distinct_prompts
from ..data.run_folder import RunFolder
from ..data.sources import DataConfig
from ..data.style_features import FEATURES, style_features
from ..models.chat import ChatConfig
from ..models.generation import SamplingConfig, derived_seed
from ..models.locations import WEIGHTS, OptionalModelName
from ..models.policies import Policy, PolicyConfig
from ..rewards.interface import Scorer
from ..rewards.kinds import RewardConfig
from ..stats.intervals import Estimate, mean
from ..stats.regression import normalised_difference, style_coefficients
from .comparison import BASELINE, BESIDE_BASELINE


class StyleConfig(ChatConfig, JobConfig):
    data: DataConfig
    """Preference pairs."""
    reward: RewardConfig | None = None
    policies: Annotated[dict[str, str], WEIGHTS, BESIDE_BASELINE] = {}
    """Policies to sample from, as policies.NAME=MODEL."""
    model: OptionalModelName = None
    """The baseline from which the policies' change is measured."""
    eval_data: DataConfig | None = None
    """The prompts for the policies; by default those of `data`."""
    prompts: int = Field(default=64, ge=1)
    """How many of those prompts are drawn."""
    sampling: SamplingConfig = SamplingConfig()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one sampled response; by default each policy's window."""


def style(config: StyleConfig, run: RunFolder) -> dict[str, Any]:
    groups = config.data.read_preferences()
    chosen, rejected = (_features([as_text(group.responses[side]) for group in groups]) for side in (0, 1))
    s, cluster = normalised_difference(chosen, rejected), np.array(clusters(groups))
    decided = np.array([bool(group.strength) for group in groups])
    summary: dict[str, Any] = {"rows": len(groups), "pairs": int(decided.sum()), "ties": int((~decided).sum())}
    summary["data"] = _by_feature(style_coefficients(s[decided], np.ones(decided.sum()), cluster[decided].tolist()))

    scorer = Scorer(config.reward, run) if config.reward else None
    names = ({BASELINE: config.model} if config.model else {}) | config.policies
    # Every policy gets the same random numbers, which takes much of the noise out of their differences.
    policies = {
        name: Policy(name, PolicyConfig(model=model), config.sampling, config, config.max_length, config.seed)
        for name, model in names.items()
    }
    prompts = _draw_prompts(config, groups) if policies else []
    for policy in policies.values():
        policy.check(prompts)
    if config.reward:
        config.reward.check(groups)
        config.reward.check(prompts)
    # Sampling comes first, so that a policy and the reward are never in memory together.
    samples = {name: policy.respond(prompts, run, f"sampling {name}") for name, policy in policies.items()}

    if scorer:
        scores = scorer.score_all(groups)
        values = np.array([[score.value for score in pair] for pair in scores], dtype=float)
        known = ~np.isnan(values).any(axis=1)
        wins = (np.sign(values[known, 0] - values[known, 1]) + 1) / 2
        # The label is held fixed, so this is the reward's taste beyond agreeing with the data.
        summary["reward"] = _by_feature(style_coefficients(s[known], wins, cluster[known].tolist(), decided[known]))
        summary["failures"] = int((~known).sum())
        summary["truncated"] = sum(any(score.truncated for score in pair) for pair in scores)
    if samples:
        summary["policies"] = _compare_policies(prompts, samples, scorer, run)
    return summary


def _features(texts: Sequence[str]) -> np.ndarray:
    return np.array([list(style_features(text).values()) for text in texts], dtype=float)


def _by_feature(estimates: Sequence[Estimate]) -> dict[str, Estimate]:
    return dict(zip(FEATURES, estimates, strict=True))


def _draw_prompts(config: StyleConfig, groups: Sequence[Group]) -> list[Group]:
    prompts = distinct_prompts(config.eval_data.read() if config.eval_data else groups)
    return nsmallest(config.prompts, prompts, key=lambda group: derived_seed(config.seed, "draw", group.prompt_key()))


def _compare_policies(
    prompts: list[Group], samples: dict[str, Sequence[list[Sample]]], scorer: Scorer | None, run: RunFolder
) -> dict[str, Any]:
    rows: dict[str, list[dict[str, Any]]] = {}
    for name, responses in samples.items():
        rows[name] = [
            {"policy": name, "id": group.id, "response": sample.text, "finished": sample.finished}
            | {"prompt_truncated": sample.truncated}
            | style_features(as_text(sample.text))
            for group, own in zip(prompts, responses, strict=True)
            for sample in own
        ]
        if scorer:
            groups = [replace(g, responses=[s.text for s in own]) for g, own in zip(prompts, responses, strict=True)]
            scores = [score for own in scorer.score_all(groups, f"scoring {name}") for score in own]
            rows[name] = [row | {"reward": score.value} for row, score in zip(rows[name], scores, strict=True)]
    write_jsonl(run.path / "samples.jsonl", (row for own in rows.values() for row in own))

    keys = [*FEATURES, *(["reward"] if scorer else [])]
    tables = {name: np.array([[row[key] for key in keys] for row in own], dtype=float) for name, own in rows.items()}

    def means(table: np.ndarray) -> dict[str, Estimate]:
        cluster, known = np.repeat(clusters(prompts), len(table) // len(prompts)), ~np.isnan(table)
        return {key: mean(table[known[:, i], i], cluster[known[:, i]].tolist()) for i, key in enumerate(keys)}

    return {
        name: {
            "responses": len(table),
            "cut_off": sum(not row["finished"] for row in rows[name]),
            "truncated": sum(row["prompt_truncated"] for row in rows[name]),
            "mean": means(table),
        }
        | ({"change": means(table - tables[BASELINE])} if BASELINE in tables and name != BASELINE else {})
        for name, table in tables.items()
    }
