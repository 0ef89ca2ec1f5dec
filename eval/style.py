"""The `style` job: how length and markdown weigh in the data, in a reward, and in what policies write."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from heapq import nsmallest
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from ..core.config import JobConfig, QuantizationConfig
from ..core.errors import RunError, UserError
from ..core.files import write_jsonl
from ..core.job import Findings, Job
from ..core.progress import progress
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.records import Group, Sample, clusters
from ..data.sources import DataConfig, weighted_prompts
from ..data.text.style_features import FEATURES, style_counts, style_features
from ..data.turns import Response, as_text
from ..llm.failures import ServerError, by_cause, is_servers_fault
from ..llm.policies import Policy, PolicyConfig
from ..models.chat.template import ChatConfig
from ..models.loading.locations import WEIGHTS, OptionalModelName
from ..models.sampling.generation import SamplingConfig, derived_seed
from ..rewards.interface import NothingAnswered, NothingScored, Score, Scorer
from ..rewards.registry import RewardConfig
from ..stats.rounding import differences
from .comparing.comparison import BESIDE_BASELINE
from .comparing.records import BASELINE
from .styles.chain import Pairs, Probes, Responses, analyse
from .styles.findings import conclusions
from .styles.restyling import is_one_answer, restyled_responses
from .summaries import StyleRowCounts, StyleSummary

log = logging.getLogger(__name__)


class StyleConfig(QuantizationConfig, ChatConfig, JobConfig):
    data: DataConfig
    """Preference pairs."""
    reward: RewardConfig | None = None
    probes: int = Field(default=100, ge=0)
    """Responses of each language that the reward scores again with their style changed, in up to six ways each."""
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


class _Case(NamedTuple):
    """One change of style to one of a row's responses."""

    row: int
    change: str
    texts: tuple[Response, Response]
    """The changed response, and the original."""


def style(config: StyleConfig, run: RunFolder) -> StyleSummary:
    groups = config.data.read_preferences()
    pairs = _measure(groups)
    decided = int(pairs.decided.sum())
    counts: StyleRowCounts = {"rows": len(groups), "pairs": decided, "ties": len(groups) - decided}

    scorer = Scorer(config.reward, run) if config.reward else None
    names = ({BASELINE: config.model} if config.model else {}) | config.policies
    # Every policy gets the same random numbers, which takes much of the noise out of their differences.
    policies = {
        name: Policy(name, PolicyConfig(model=model), config.sampling, config, config.max_length, config.seed)
        for name, model in names.items()
    }
    prompts = _draw_prompts(config) if policies else []
    for policy in policies.values():
        policy.check(prompts)
    if config.reward:
        config.reward.check(groups)
        config.reward.check(prompts)
    # Samples are saved by their prompt's place, and those saved as "sampling" are of prompts drawn without weights.
    weighted = any(source.weight != 1 for source in (config.eval_data or config.data).sources)
    label = "weighted sampling" if weighted else "sampling"
    # Sampling comes first, so that a policy and the reward are never in memory together.
    samples = {name: policy.respond(prompts, run, f"{label} {name}") for name, policy in policies.items()}

    probes = None
    if scorer:
        margins, truncated = _margins(scorer.score_all(groups))
        pairs = replace(pairs, margins=margins)
        counts["failures"], counts["truncated"] = int(np.isnan(margins).sum()), int(truncated.sum())
        if probes := _probe(config, groups, pairs, scorer, run):
            counts["probes"], counts["probes_left_out"] = len(probes.effects), int(np.isnan(probes.effects).sum())
    responses = _measure_policies(prompts, samples, scorer, run) if samples else None

    analysis = analyse(pairs, probes, responses, None)
    for name, figures in analysis.get("policies", {}).items():
        sampled = [sample for of_prompt in samples[name] for sample in of_prompt]
        figures["responses"] = len(sampled)
        figures["cut_off"] = sum(not sample.finished for sample in sampled)
        figures["truncated"] = sum(sample.truncated for sample in sampled)
    if len(languages := sorted({*pairs.language.tolist(), *(group.language for group in prompts)})) > 1:
        analysis["languages"] = {code: analyse(pairs, probes, responses, code) for code in languages}
    return {**counts, **analysis, **conclusions(analysis)}


def findings(summary: StyleSummary) -> Findings:
    yield "length in the data (log-odds/SD)", summary["data"]["length"]
    if "reward" in summary:
        yield "length in the reward (log-odds/SD)", summary["reward"]["length"]
    for name, policy in summary.get("policies", {}).items():
        if "change" in policy:
            yield f"{name}: change in words", policy["change"]["length"]


def _measure(groups: Sequence[Group]) -> Pairs:
    rows = []
    with progress("measuring style", len(groups)) as advance:
        for group in groups:
            chosen, rejected = (len(as_text(response)) for response in group.responses)
            rows.append((group.language, style_counts(group.responses), chosen > rejected, bool(group.strength)))
            advance(1)
    language, counts, longer, decided = map(np.array, zip(*rows, strict=True))
    return Pairs(language, np.array(clusters(groups)), counts, longer, decided)


def _margins(scores: Sequence[list[Score]]) -> tuple[np.ndarray, np.ndarray]:
    """The first response's score less the second's, which is NaN for a failure, and whether the pair was truncated."""
    rows = [(a.value, b.value, a.truncated or b.truncated) for a, b in scores]
    first, second, truncated = np.array(rows, dtype=float).T
    return differences(first, second), truncated > 0


def _probe(config: StyleConfig, groups: Sequence[Group], pairs: Pairs, scorer: Scorer, run: RunFolder) -> Probes | None:
    """Measure what changes of style do to the score. Each is paired with its original, so that a judge sees both."""
    assert pairs.margins is not None
    random, cases = np.random.default_rng(config.seed), []
    for language in np.unique(pairs.language):
        seen: set[str] = set()
        in_language = np.flatnonzero(pairs.language == language).tolist()
        for place in random.permutation(2 * len(in_language)).tolist():
            if len(seen) == config.probes:
                break
            row = in_language[place // 2]
            response = groups[row].responses[place % 2]
            if is_one_answer(response) and (answer := as_text(response)) not in seen:
                seen.add(answer)
                cases += [_Case(row, name, (changed, response)) for name, changed in restyled_responses(response)]
    if not cases:
        return None
    changed = Lazy[Group](lambda case: groups[case.row].with_responses(case.texts), cases)
    try:
        effects, truncated = _margins(_probe_scores(scorer, changed, run))
    except (NothingAnswered, ServerError):  # They say nothing about the reward, and the same command goes on.
        raise
    except (NothingScored, UserError) as error:  # Such as from a function that looks up the texts that it knows.
        log.warning("The reward's response to changes of style was not measured. %s", error)
        effects, truncated = np.full(len(cases), np.nan), np.full(len(cases), False)
    effects[truncated] = np.nan  # What was cut off is a change of content.
    rows, typical = [case.row for case in cases], np.sqrt(np.nanmean(pairs.margins**2))
    names = np.array([case.change for case in cases])
    return Probes(pairs.language[rows], pairs.cluster[rows], names, effects / (typical or 1))


def _probe_scores(scorer: Scorer, changed: Sequence[Group], run: RunFolder) -> Sequence[list[Score]]:
    """Score the probes, and stop if a server has lost most of them: the few that are left would show no bias."""
    label = "scoring changes of style"
    scores = scorer.score_all(changed, label)
    faults = [[score.error for score in pair if is_servers_fault(score.error)] for pair in scores]
    if 2 * (lost := sum(map(bool, faults))) > len(changed):
        run.forget(label)
        causes = by_cause(chain.from_iterable(faults))
        raise RunError(f"the server failed on {lost} of {len(changed)} changes of style: {causes}", key="reward")
    return scores


def _draw_prompts(config: StyleConfig) -> list[Group]:
    """Draw distinct prompts by lot. A prompt has as many lots as its source's weight gives it."""
    prompts, draws = weighted_prompts(config.eval_data or config.data)
    lots = Counter(draws)

    def best_lot(index: int) -> int:
        parts = (config.seed, "draw", prompts[index].prompt_key())
        return min([derived_seed(*parts), *(derived_seed(*parts, lot) for lot in range(1, lots[index]))])

    return [prompts[index] for index in nsmallest(config.prompts, lots, key=best_lot)]


def _measure_policies(
    prompts: list[Group], samples: dict[str, Sequence[list[Sample]]], scorer: Scorer | None, run: RunFolder
) -> Responses:
    """Count the style of each sampled response, score it if there is a reward, and write samples.jsonl."""
    keys = [*FEATURES, *(["reward"] if scorer else [])]
    all_rows, tables = [], {}
    for name, by_prompt in samples.items():
        rows, groups = [], []
        for prompt, of_prompt in zip(prompts, by_prompt, strict=True):
            rows += [_sample_row(name, prompt, sample) for sample in of_prompt]
            groups.append(prompt.with_responses([sample.text for sample in of_prompt]))
        if scorer:
            scores = chain.from_iterable(scorer.score_all(groups, f"scoring {name}"))
            for row, score in zip(rows, scores, strict=True):
                row["reward"] = score.value
        all_rows += rows
        tables[name] = np.array([[row[key] for key in keys] for row in rows], dtype=float)
    write_jsonl(run.path / "samples.jsonl", all_rows)

    per_prompt = len(next(iter(tables.values()))) // len(prompts)
    language = np.repeat([prompt.language for prompt in prompts], per_prompt)
    return Responses(language, np.repeat(clusters(prompts), per_prompt), keys, tables)


def _sample_row(policy: str, prompt: Group, sample: Sample) -> dict[str, Any]:
    row = {"policy": policy, "id": prompt.id, "response": sample.text, "finished": sample.finished}
    return row | {"prompt_truncated": sample.truncated} | style_features(as_text(sample.text))


INTRODUCTION = (
    "For the data and the reward: log-odds of winning for each standard deviation of a feature, the other features "
    "held fixed. These are associations. A change of style to the same content shows a cause, and its effect is "
    "in the reward's typical margin on these pairs. Skew and the policies' figures are counts per response."
)
JOB = Job("style", StyleConfig, style, findings, introduction=INTRODUCTION)
