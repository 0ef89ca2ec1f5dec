"""The `inspect` job: read, check and profile a data set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from ..core.config import JobConfig
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Findings, Job
from ..core.progress import progress
from ..core.run_folder import RunFolder
from ..core.store import subset
from ..data.cleaning import hygiene
from ..data.cleaning.votes import VotesConfig
from ..data.labels import annotations, comparisons, domain_of, unread_columns
from ..data.ratings import is_rated
from ..data.records import Group, clusters, one_spelling
from ..data.sources import DataConfig
from ..data.text.segmentation import words
from ..data.turns import as_text
from ..models.chat.template import ChatConfig
from ..models.loading.locations import OptionalModelName
from ..stats.intervals import Estimate, mean, rate
from ..stats.wording import counted, listed
from . import model_view
from .raters import Votes
from .summaries import (
    SHOWN_ROWS_FILE,
    Agreement,
    InspectSummary,
    ProblemCounts,
    Profile,
    Refusals,
    Spread,
    TokenLengths,
)

TOKENISED_PER_LANGUAGE = 1000


class InspectConfig(VotesConfig, ChatConfig, JobConfig):
    data: DataConfig
    """The rows to check."""
    eval_data: DataConfig | None = None
    """Validation rows, whose prompts are looked for in `data`."""
    benchmark_data: DataConfig | None = None
    """A benchmark's rows, whose prompts are looked for in `data`."""
    model: OptionalModelName = None
    """The model in whose tokens rows are measured, checked and shown. No weights are loaded."""
    max_length: int | None = Field(default=None, ge=16)
    """The token limit to hold those lengths against; by default the model's window."""
    turns: Literal["last", "all"] = "last"
    """The assistant's turns that are marked as trained, as in `sft`: those after the `last` user message, or `all`."""
    reasoning: bool | None = None
    """Whether responses keep their reasoning. By default a policy's do, and a reward model's only if `rm` kept it."""

    @model_validator(mode="after")
    def _tokens_need_a_model(self) -> Self:
        if self.max_length and not self.model:
            raise ValueError("`max_length` needs `model`, whose tokens it counts")
        for key in (*ChatConfig.model_fields, "turns", "reasoning"):
            if not self.model and getattr(self, key) != InspectConfig.model_fields[key].default:
                raise ValueError(f"`{key}` needs `model`, for which it turns rows into tokens")
        return self


class _Problem(NamedTuple):
    """The rows of `data` that have one problem, each with the row that it repeats or contradicts."""

    name: Literal["duplicates", "near_duplicates", "contradictions", "leaks", "near_leaks"]
    key: str
    """That of the data which holds the other rows."""
    others: Sequence[Group]
    rows: hygiene.Found


def inspect(config: InspectConfig, run: RunFolder) -> InspectSummary:
    loaded = config.data.load()
    gathered = config.gathered(config.data, loaded)
    groups = subset(gathered.groups, config.data.mixture(loaded, merged=set(gathered.merged)))
    by_key = {"eval_data": config.eval_data, "benchmark_data": config.benchmark_data}
    held_out = {key: data.read() for key, data in by_key.items() if data}
    cluster = np.array(clusters(groups))
    as_tokens = _as_tokens(config, groups, cluster, run) if config.model else None
    write_jsonl(run.path / "records.jsonl", (group.to_row() for group in groups))
    profile, agreement = _profile(groups, cluster), _agreement(groups, cluster)
    problems = list(_problems(groups, held_out))
    write_jsonl(run.path / "problems.jsonl", _problem_rows(groups, problems))

    counts: ProblemCounts = {"rows": len(groups) + len(gathered.merged)}
    if gathered.merged:
        counts["gathered"] = len(gathered.merged)
    if gathered.repeated:
        counts["repeated_votes"] = gathered.repeated
    if loaded.filtered:
        counts["filtered"] = loaded.filtered
    for problem in problems:  # A row that is in both sets of held-out rows is one leak.
        counts[problem.name] = len({row for alike in problems if alike.name == problem.name for row in alike.rows})
    summary: InspectSummary = {**counts, **profile, **agreement}
    sentences = list(_on_votes(summary))
    if "note" not in agreement and (raters := (votes := Votes(groups, cluster)).raters()):
        summary["raters"] = raters
        sentences += votes.findings(raters)
    if as_tokens:
        summary["tokens"], summary["refused"] = as_tokens
        sentences.append(_on_refusals(as_tokens[1]))
    if sentences:
        summary["findings"] = sentences
    if profile["unlabelled"] == len(groups) > 0 and "rated" not in profile and (advice := unread_columns(groups[0])):
        summary["note"] = f"No row has a preference. {advice}"
    if held_out:
        summary["shared_prompts"] = {key: _share_seen(others, groups) for key, others in held_out.items()}
    return summary


def findings(summary: InspectSummary) -> Findings:
    if summary["pairs"]:
        yield "longer response wins", summary["longer_wins"]
    if "agreement" in summary:
        yield "two raters agree", summary["agreement"]["same_side"]


def _on_votes(summary: InspectSummary) -> Iterator[str]:
    if "gathered" in summary:
        left = summary["rows"] - summary["gathered"]
        yield f"The votes on each pair are gathered, so {counted(summary['rows'], 'rows')} become {left:,}."
    elif summary.get("duplicates") and summary.get("contradictions"):
        yield (
            "If the duplicates and contradictions are votes, set gather_votes=true. Otherwise training counts votes "
            "that all agree once, and so less than split ones."
        )
    if repeated := summary.get("repeated_votes"):
        yield f"A rater voted on the same pair again {counted(repeated, 'times')}. Their last vote counts."


def _problems(groups: Sequence[Group], held_out: dict[str, Sequence[Group]]) -> Iterator[_Problem]:
    exact = hygiene.repeats(map(hygiene.duplicate_key, groups))
    yield _Problem("duplicates", "data", groups, exact)
    yield _Problem("near_duplicates", "data", groups, hygiene.near_duplicates(groups, exact))
    yield _Problem("contradictions", "data", groups, hygiene.contradictions(groups))
    for key, others in held_out.items():
        leaked = hygiene.leaks(groups, others)
        yield _Problem("leaks", key, others, leaked)
        yield _Problem("near_leaks", key, others, hygiene.near_leaks(groups, others, leaked))


def _problem_rows(groups: Sequence[Group], problems: list[_Problem]) -> Iterator[dict[str, int | str]]:
    for name, key, others, rows in problems:
        for row, other_row in rows.items():
            other = {"in": key, "other_row": other_row, "other_id": others[other_row].id}
            yield {"problem": name, "row": row, "id": groups[row].id} | other


def _share_seen(held_out: Sequence[Group], groups: Sequence[Group]) -> Estimate:
    """The share of held-out rows whose prompt is among the groups."""
    seen = hygiene.leaks(held_out, groups)
    return rate([index in seen for index in range(len(held_out))], clusters(held_out))


def _profile(groups: Sequence[Group], cluster: np.ndarray) -> Profile:
    counts, strengths, domains, languages = Counter(), Counter(), Counter(), Counter()
    prompts, prompt_words, response_words, longer_wins, decided = set(), [], [], [], []
    for index, group in enumerate(_with_progress("profiling", groups)):
        lengths = [len(words(as_text(response))) for response in group.responses]
        label = comparisons(group)
        kind = "pairs" if group.strength else "ties" if group.strength == 0 else "lists" if label else "unlabelled"
        counts[kind] += 1
        counts["rated"] += is_rated(group)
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
    profile: Profile = {
        "pairs": counts["pairs"],
        "ties": counts["ties"],
        "lists": counts["lists"],
        "unlabelled": counts["unlabelled"],
        "identical": counts["identical"],
        "multi_turn": counts["multi_turn"],
        "with_tools": counts["with_tools"],
        "distinct_prompts": len(prompts),
        "longer_wins": rate(longer_wins, cluster[decided].tolist()),
        "domains": dict(Counter(one_spelling(list(domains.elements()))).most_common()),
        "languages": dict(languages.most_common()),
        "strengths": dict(sorted(strengths.items())),
        "prompt_words": _spread(prompt_words),
        "response_words": _spread(response_words),
    }
    if counts["rated"]:
        profile["rated"] = counts["rated"]
    return profile


def _agreement(groups: Sequence[Group], cluster: np.ndarray) -> Agreement:
    """Measure how often any two annotators of a row agree. Each row that has two counts once."""
    rows, figures, unreadable = [], [], []
    for index, group in enumerate(groups):
        try:
            scores = [annotation.score for annotation in annotations(group)]
        except UserError as error:
            unreadable.append(str(error))
            continue
        if couples := list(combinations(scores, 2)):
            rows.append(index)
            agreed = [(np.sign(a) == np.sign(b), a == b, abs(a - b) <= 1) for a, b in couples]
            figures.append(tuple(map(fmean, zip(*agreed, strict=True))))
    found: Agreement = {}
    if rows:
        columns = zip(("same_side", "same_score", "within_one_point"), np.array(figures).T, strict=True)
        found["agreement"] = {name: rate(column, cluster[rows].tolist()) for name, column in columns}
    if unreadable:
        found["note"] = f"Agreement leaves out {counted(len(unreadable), 'rows')}, such as {unreadable[0]}"
    return found


def _as_tokens(
    config: InspectConfig, groups: Sequence[Group], cluster: np.ndarray, run: RunFolder
) -> tuple[TokenLengths, Refusals]:
    """Encode a sample of each language as training would, and write the rows that it refuses and a few to read."""
    readers = model_view.readers(str(config.model), config, config.max_length, config.turns == "all", config.reasoning)
    samples, varied = _samples(groups, config.seed), model_view.varied_rows(groups)
    checked = sorted(set(varied.values()).union(*samples.values()))
    reasons: dict[tuple[model_view.Reader, int], list[str]] = {}
    for why, index in varied.items():
        reasons.setdefault((readers[0], index), []).append(why)

    lengths: dict[int, int] = {}
    refused, counts = [], {reader.name: 0 for reader in readers}
    for index, group in zip(checked, _with_progress("tokenising", subset(groups, checked)), strict=True):
        for reader in readers:
            length, refusal = reader.read(group)
            if length is not None:  # A row that a policy leaves out or refuses is measured as a reward model's.
                lengths.setdefault(index, length)
            if refusal:
                refused.append({"row": index, "id": group.id, "by": reader.name, "message": refusal})
                counts[reader.name] += 1
                if counts[reader.name] == 1:
                    reasons.setdefault((reader, index), []).append("the first that is refused")
    write_jsonl(run.path / "refused.jsonl", refused)
    shown = [reader.show(groups[index], ", ".join(why)) for (reader, index), why in reasons.items()]
    write_jsonl(run.path / SHOWN_ROWS_FILE, shown)
    tokens = _token_lengths(samples, lengths, cluster, readers[0].chat.max_length)
    return tokens, {"checked": len(checked), "by": counts}


def _samples(groups: Sequence[Group], seed: int) -> dict[str, list[int]]:
    """The places of the rows to tokenise, by language."""
    places: dict[str, list[int]] = {}
    for index, group in enumerate(groups):
        places.setdefault(group.language, []).append(index)
    return {
        language: Random(seed).sample(rows, min(len(rows), TOKENISED_PER_LANGUAGE))
        for language, rows in sorted(places.items())
    }


def _token_lengths(
    samples: dict[str, list[int]], length_of: dict[int, int], cluster: np.ndarray, limit: int
) -> TokenLengths:
    """Sum up, by language, the lengths of a prompt with its longest response."""
    tokens: TokenLengths = {"max_length": limit, "languages": {}}
    unmeasured = 0
    for language, sample in samples.items():
        measured = [index for index in sample if index in length_of]
        unmeasured += len(sample) - len(measured)
        if not measured:
            continue
        lengths, sample_clusters = [length_of[index] for index in measured], cluster[measured].tolist()
        over = rate([length > limit for length in lengths], sample_clusters)
        tokens["languages"][language] = {**_spread(lengths), "mean": mean(lengths, sample_clusters), "over_limit": over}
    if unmeasured:
        tokens["unmeasured"] = unmeasured
    return tokens


def _on_refusals(refusals: Refusals) -> str:
    counts = [f"{count or 'none'} for a {name}" for name, count in refusals["by"].items()]
    where = " refused.jsonl has the message for each." if any(refusals["by"].values()) else ""
    return f"Of the {counted(refusals['checked'], 'rows')} tried, training would refuse {listed(counts)}.{where}"


def _with_progress(label: str, groups: Sequence[Group]) -> Iterator[Group]:
    with progress(label, len(groups)) as advance:
        for group in groups:
            yield group
            advance(1)


def _spread(values: list[int]) -> Spread:
    if not values:
        return {}
    return {"median": int(np.median(values)), "p95": int(np.percentile(values, 95)), "max": max(values)}


INTRODUCTION = "What the data set holds. Each duplicate, contradiction and leak is a line of problems.jsonl."
JOB = Job("inspect", InspectConfig, inspect, findings, inherits_policy=False, introduction=INTRODUCTION)
