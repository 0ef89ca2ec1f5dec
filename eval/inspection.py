"""The `inspect` job: read, check and profile a data set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from random import Random
from statistics import fmean
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from ..core.config import JobConfig
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.progress import progress
from ..core.run_folder import RunFolder
from ..core.store import subset
from ..data.cleaning import hygiene
from ..data.labels import annotations, comparisons, domain_of, unread_columns
from ..data.records import Group, as_text, clusters, one_spelling
from ..data.sources import DataConfig
from ..data.text.segmentation import words
from ..models.loading.locations import OptionalModelName
from ..stats.intervals import mean, rate
from .wording import counted

TOKENISED_PER_LANGUAGE = 1000


class InspectConfig(JobConfig):
    data: DataConfig
    """The rows to check."""
    eval_data: DataConfig | None = None
    """Validation rows, whose prompts are looked for in `data`."""
    benchmark_data: DataConfig | None = None
    """A benchmark's rows, whose prompts are looked for in `data`."""
    model: OptionalModelName = None
    """The model in whose tokens lengths are measured. No weights are loaded."""
    max_length: int | None = Field(default=None, ge=16)
    """The token limit to hold those lengths against; by default the model's window."""

    @model_validator(mode="after")
    def _tokens_need_a_model(self) -> Self:
        if self.max_length and not self.model:
            raise ValueError("`max_length` needs `model`, whose tokens it counts")
        return self


def inspect(config: InspectConfig, run: RunFolder) -> dict[str, Any]:
    loaded = config.data.load()
    groups = subset(loaded.groups, config.data.mixture(loaded))
    unseen = {key: data.read() for key in ("eval_data", "benchmark_data") if (data := getattr(config, key))}
    cluster = np.array(clusters(groups))
    tokens = {"tokens": _token_lengths(config, groups, cluster)} if config.model else {}
    write_jsonl(run.path / "records.jsonl", (group.to_row() for group in groups))
    summary = _profile(groups, cluster) | _agreement(groups, cluster) | tokens
    if summary["unlabelled"] == len(groups) > 0 and (advice := unread_columns(groups[0])):
        summary["note"] = f"No row has a preference. {advice}"

    exact = hygiene.repeats(map(hygiene.duplicate_key, groups))
    problems = [
        ("duplicates", "data", groups, exact),
        ("near_duplicates", "data", groups, hygiene.near_duplicates(groups, exact)),
        ("contradictions", "data", groups, hygiene.contradictions(groups)),
    ]
    for key, others in unseen.items():
        leaked = hygiene.leaks(groups, others)
        problems += [("leaks", key, others, leaked)]
        problems += [("near_leaks", key, others, hygiene.near_leaks(groups, others, leaked))]
        seen = hygiene.leaks(others, groups)
        shared = rate([index in seen for index in range(len(others))], clusters(others))
        summary.setdefault("shared_prompts", {})[key] = shared
    write_jsonl(
        run.path / "problems.jsonl",
        (
            {"problem": name, "row": row, "id": groups[row].id, "in": key, "other_row": at, "other_id": others[at].id}
            for name, key, others, found in problems
            for row, at in found.items()
        ),
    )
    rows: dict[str, set[int]] = {}
    for name, *_, found in problems:
        rows.setdefault(name, set()).update(found)
    filtered = {"filtered": loaded.filtered} if loaded.filtered else {}
    return {"rows": len(groups)} | filtered | {name: len(own) for name, own in rows.items()} | summary


def _profile(groups: Sequence[Group], cluster: np.ndarray) -> dict[str, Any]:
    kinds = ("pairs", "ties", "lists", "unlabelled", "identical", "multi_turn", "with_tools")
    counts, strengths, domains, languages = Counter(dict.fromkeys(kinds, 0)), Counter(), Counter(), Counter()
    prompts, prompt_words, response_words, longer_wins, decided = set(), [], [], [], []
    for index, group in enumerate(_shown("profiling", groups)):
        lengths = [len(words(as_text(response))) for response in group.responses]
        label = comparisons(group)
        kind = "pairs" if group.strength else "ties" if group.strength == 0 else "lists" if label else "unlabelled"
        counts[kind] += 1
        counts["identical"] += group.strength is not None and group.responses[0] == group.responses[1]
        counts["multi_turn"] += any(message["role"] == "assistant" for message in group.prompt)
        counts["with_tools"] += bool(group.tools)
        strengths.update([f"{group.strength:g}"] if group.strength else [])
        domains[domain_of(group)] += 1
        languages[group.language] += 1
        prompts.add(group.prompt_key())
        prompt_words.append(sum(len(words(message["content"])) for message in group.prompt))
        response_words += lengths
        wins = [lengths[better] > lengths[worse] for better, worse, strength in label if strength]
        longer_wins += wins
        decided += [index] * len(wins)
    return counts | {
        "distinct_prompts": len(prompts),
        "longer_wins": rate(longer_wins, cluster[decided].tolist()),
        "domains": dict(Counter(one_spelling(list(domains.elements()))).most_common()),
        "languages": dict(languages.most_common()),
        "strengths": dict(sorted(strengths.items())),
        "prompt_words": _spread(prompt_words),
        "response_words": _spread(response_words),
    }


def _agreement(groups: Sequence[Group], cluster: np.ndarray) -> dict[str, Any]:
    """Between any two annotators of a row. Each row that has two counts once."""
    rows, figures, unreadable = [], [], []
    for index, group in enumerate(groups):
        try:
            scores = [annotation.score for annotation in annotations(group)]
        except UserError as error:
            unreadable.append(str(error))
            continue
        if couples := list(combinations(scores, 2)):
            rows.append(index)
            each = [(np.sign(a) == np.sign(b), a == b, abs(a - b) <= 1) for a, b in couples]
            figures.append(tuple(map(fmean, zip(*each, strict=True))))
    left_out = counted(len(unreadable), "rows")
    note = {"note": f"Agreement leaves out {left_out}, such as {unreadable[0]}"} if unreadable else {}
    if not rows:
        return note
    names, own = ("same_side", "same_score", "within_one_point"), cluster[rows].tolist()
    columns = zip(names, np.array(figures).T, strict=True)
    return {"agreement": {name: rate(column, own) for name, column in columns}} | note


def _token_lengths(config: InspectConfig, groups: Sequence[Group], cluster: np.ndarray) -> dict[str, Any]:
    """Of a row's prompt with its longest response, as a reward model reads them, on a sample of each language."""
    from ..models.chat.template import ChatTemplate  # It imports torch.

    chat = ChatTemplate(str(config.model), max_length=config.max_length, scorer=True)
    places: dict[str, list[int]] = {}
    for index, group in enumerate(groups):
        places.setdefault(group.language, []).append(index)
    languages = {}
    for language, own in sorted(places.items()):
        sample = Random(config.seed).sample(own, min(len(own), TOKENISED_PER_LANGUAGE))
        lengths, related = [chat.length(groups[index]) for index in sample], cluster[sample].tolist()
        over = rate([length > chat.max_length for length in lengths], related)
        languages[language] = _spread(lengths) | {"mean": mean(lengths, related), "over_limit": over}
    return {"max_length": chat.max_length, "languages": languages}


def _shown(label: str, groups: Sequence[Group]) -> Iterator[Group]:
    with progress(label, len(groups)) as advance:
        for group in groups:
            yield group
            advance(1)


def _spread(values: list[int]) -> dict[str, int]:
    if not values:
        return {}
    return {"median": int(np.median(values)), "p95": int(np.percentile(values, 95)), "max": max(values)}


JOB = Job("inspect", InspectConfig, inspect, inherits_policy=False)
