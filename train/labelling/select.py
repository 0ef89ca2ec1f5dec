"""The `select` job: choose the unlabelled pairs that are most worth a vote, and write them as a spreadsheet."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, zip_longest
from random import Random
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ...core import ranks
from ...core.errors import MissingKeyError, UserError
from ...core.files import digest, write_jsonl
from ...core.job import Findings, Job, Summary
from ...core.run_folder import RunFolder
from ...core.store import Lazy
from ...data.cases import CASES_FILE, SHOWN_CASES, case_of
from ...data.cleaning.hygiene import leak_key
from ...data.cleaning.loss_columns import without_labels
from ...data.cleaning.similarity import folded
from ...data.labels import comparisons
from ...data.readers.rows import SHEET_FILE
from ...data.readers.vote_sheets import is_shortened, write_sheet
from ...data.records import Group, Sample, clusters
from ...data.sources import DataConfig
from ...data.turns import as_text
from ...llm.spending import Forecast
from ...rewards.interface import Score, Scorer
from ...rewards.registry import RewardConfig
from ...stats.intervals import mean
from ...stats.wording import counted
from ..pairing.candidates import CandidatesConfig, Pool, usable_ones
from ..pairing.summary import count_samples


class SelectConfig(CandidatesConfig):
    data: DataConfig
    """Prompts with two or more responses each, or with `model` or `samples` just prompts."""
    reward: RewardConfig | None = None
    count: int = Field(default=200, ge=1)
    """How many pairs to choose."""
    method: Literal["uncertain", "random"] | None = None
    """`uncertain` takes the pairs whose two scores are nearest. It is the default where there is a `reward`."""
    labelled: DataConfig | None = None
    """The votes that you have. Their pairs are not chosen again."""

    @model_validator(mode="after")
    def _can_be_uncertain(self) -> Self:
        if self.method == "uncertain" and not self.reward:
            raise MissingKeyError("is required with method=uncertain", key="reward")
        return self


class _Pair(NamedTuple):
    group: int
    a: int
    b: int
    gap: float | None
    """The distance between the two scores, where there is a reward."""


def select(config: SelectConfig, run: RunFolder) -> Mapping[str, Any]:
    """All ranks sample and score. The first alone returns a summary."""
    if (run.path / "summary.json").is_file():  # It was reopened for a server's faults, and the sheet may hold votes.
        return run.summary()
    pool, voted = Pool(config), _voted_pairs(config.labelled)
    if config.reward:
        config.reward.check(pool.bare_prompts())
    sampled = pool.candidates(run)
    groups = _groups(pool, sampled)
    if not groups:
        run.forget("sampling")
        raise UserError("no prompt has two responses that came to their end. Raise it", key="sampling.max_new_tokens")
    scores = Scorer(config.reward, run).score_all(groups) if config.reward else None
    if not ranks.is_first():
        return {}

    left_out: Counter[str] = Counter(single=len(pool.prompts) - len(groups))
    pairs = list(_open_pairs(groups, scores, voted, left_out))
    if not pairs:
        raise UserError(f"no pair is left to choose from: {dict(+left_out)}", key="data")
    random = Random(config.seed)
    random.shuffle(pairs)
    if config.method != "random":  # Without a reward, all gaps are alike.
        pairs.sort(key=lambda pair: pair.gap or 0)
    independent = clusters(groups)
    chosen = _spread(pairs, [group.language for group in groups], independent, config.count)
    # Which response comes first must tell a rater nothing.
    shown = [pair._replace(a=pair.b, b=pair.a) if random.random() < 0.5 else pair for pair in chosen]
    selected = Lazy(lambda pair: _as_row(groups[pair.group], pair), shown)
    write_sheet(run.path, selected)
    cases = (
        case_of(row, "The first pairs to vote on", "A or B?", dict(zip("AB", row.responses, strict=True)))
        for row in selected[:SHOWN_CASES]
    )
    write_jsonl(run.path / CASES_FILE, cases)

    summary: Summary = {"rows": len(pool.rows), **(count_samples(sampled) if config.has_source else {})}
    summary |= {
        "pairs": len(pairs),
        "selected": len(chosen),
        "shortened": sum(map(is_shortened, selected)),
        **+left_out,
    }
    summary["languages"] = dict(Counter(row.language for row in selected).most_common())
    if scores:
        summary["scored_truncated"] = sum(score.truncated for group_scores in scores for score in group_scores)
        summary["score_gap"] = {
            name: mean([pair.gap or 0 for pair in part], [independent[pair.group] for pair in part])
            for name, part in {"selected": chosen, "all": pairs}.items()
        }
    summary["findings"] = [
        f"{SHEET_FILE} has {counted(len(chosen), 'pairs')} of {len(pairs):,}. Write a, b or tie under `winner`, and a "
        "name under `rater`. `inspect` and training then read it as `data`."
    ]
    if not config.has_source and (with_label := sum(bool(comparisons(row)) for row in pool.rows)):
        summary["note"] = f"{counted(with_label, 'rows')} of `data` had a label, which was neither used nor shown"
    return summary


def _groups(pool: Pool, sampled: Sequence[list[Sample]]) -> Sequence[Group]:
    """The prompts that have two or more whole responses, with those."""
    usable = usable_ones(sampled, allow_cut_off=False)
    return pool.groups(usable, [index for index, samples in enumerate(usable) if len(samples) > 1])


def _texts(group: Group) -> list[str]:
    return [folded(as_text(response, reasoning=True)) for response in group.responses]


def _pair_key(prompt_key: str, a: str, b: str) -> str:
    return digest([prompt_key, sorted((a, b))])


def _voted_pairs(labelled: DataConfig | None) -> set[str]:
    keys = set()
    for row in labelled.read() if labelled else ():
        prompt, texts = leak_key(row), _texts(row)
        keys |= {_pair_key(prompt, texts[better], texts[worse]) for better, worse, _ in comparisons(row)}
    return keys


def _open_pairs(
    groups: Sequence[Group], scores: Sequence[list[Score]] | None, voted: set[str], left_out: Counter[str]
) -> Iterator[_Pair]:
    """Any two responses to a prompt that are worth a vote. The others are counted in `left_out`."""
    seen = set()
    for index, group in enumerate(groups):
        prompt, texts = leak_key(group), _texts(group)
        values = [score.value for score in scores[index]] if scores else []
        for a, b in combinations(range(len(texts)), 2):
            key = _pair_key(prompt, texts[a], texts[b])
            first, second = (values[a], values[b]) if values else (None, None)
            if texts[a] == texts[b] or key in seen:
                left_out["identical" if texts[a] == texts[b] else "repeated"] += 1
            elif key in voted:
                left_out["already_labelled"] += 1
            elif values and (first is None or second is None):
                left_out["failures"] += 1
            else:
                seen.add(key)
                yield _Pair(index, a, b, None if first is None or second is None else abs(first - second))


def _spread(pairs: list[_Pair], languages: list[str], independent: list[int], count: int) -> list[_Pair]:
    """The first `count` pairs, where languages take turns, and no prompt gets a second pair before all have one.

    `languages` and `independent` are by group. Translations of one item count as one prompt.
    """
    waiting: dict[str, list[_Pair]] = {}
    for pair in pairs:
        waiting.setdefault(languages[pair.group], []).append(pair)
    chosen: list[_Pair] = []

    def one_for_each_prompt(language: str, taken: set[int]) -> Iterator[_Pair]:
        queue, waiting[language] = waiting[language], []
        for pair in queue:
            if independent[pair.group] in taken:
                waiting[language].append(pair)
            else:
                taken.add(independent[pair.group])
                yield pair

    while len(chosen) < min(count, len(pairs)):
        taken: set[int] = set()
        for turn in zip_longest(*(one_for_each_prompt(language, taken) for language in waiting)):
            chosen += filter(None, turn)
    return chosen[:count]


def _as_row(group: Group, pair: _Pair) -> Group:
    meta = without_labels(group.meta) | ({} if pair.gap is None else {"score_gap": pair.gap})
    return replace(group, responses=(group.responses[pair.a], group.responses[pair.b]), meta=meta)


def forecast(config: SelectConfig) -> dict[str, Forecast]:
    pool = Pool(config)
    candidates, spent = pool.rehearse()
    return spent | (config.reward.forecast(_groups(pool, candidates)) if config.reward else {})


def findings(summary: Summary) -> Findings:
    for name, gap in summary.get("score_gap", {}).items():
        yield f"score gap of {name} pairs", gap


JOB = Job(
    "select",
    SelectConfig,
    select,
    findings,
    forecast=forecast,
    inherits_policy=False,
    introduction="Pairs for people to vote on, spread over languages and prompts, with the sides in a random order.",
    caveats=lambda summary: [
        (summary.get("single", 0), "prompts passed over for lack of two whole responses"),
        (summary["shortened"], "pairs shown to raters without the middle of a long text"),
    ],
)
