"""Which of a data set's preferences are trained on, and how often. Every row that is left out is counted."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self, TypedDict

from pydantic import Field, model_validator

from ...core.config import Fingerprint
from ...core.errors import UserError, under_key
from ...core.store import Lazy, subset
from ..labels import comparisons, labelled_comparisons, support
from ..ratings import awaits_rating, is_rated
from ..records import Group, clusters
from ..sources import DataConfig, repeated
from ..text.style_features import FEATURES, Feature
from ..turns import without_reasoning
from . import hygiene
from .loss_columns import unused_columns
from .suspects import suspects_among, suspects_fingerprint
from .votes import VotesConfig, awaits_vote

log = logging.getLogger(__name__)

Problem = Literal["duplicates", "near_duplicates", "leaks", "near_leaks", "contradictions"]


class SelectionConfig(VotesConfig):
    data: DataConfig
    """The training rows."""
    eval_data: DataConfig | None = None
    """Held-out preferences, scored after training and as trainer.eval_strategy asks."""
    validation_share: float = Field(default=0, ge=0, lt=1)
    """In place of `eval_data`: hold out this share of the prompts, each with all its rows."""
    benchmark_data: DataConfig | None = None
    """A benchmark's rows, whose prompts are leaks just as the held-out ones are."""
    remove: list[Problem] = ["duplicates", "leaks"]
    """What training leaves out, of duplicates, near_duplicates, leaks, near_leaks and contradictions."""
    min_agreement: float = Field(default=0, ge=0, le=1)
    """Leave out a pair if less than this share of its `individual_preference` is for the chosen response."""
    suspects: Annotated[str | None, Fingerprint(suspects_fingerprint)] = None
    """An `audit` run, or its suspects.jsonl. The rows at the top of its list are left out."""
    suspect_share: float = Field(default=0.05, gt=0, le=1)
    """That top, as a share of the list. Only rows whose label the audit's model disputes are left out."""
    language_temperature: float = Field(default=1, gt=0)
    """Draw each language in proportion to its rows to the power 1/T. Above 1, rare languages count more."""
    rebalance: bool = False
    """Draw the pairs again, so that style no longer tells which response is chosen."""
    style_features: list[Feature] = Field(default=list(FEATURES), min_length=1)
    """What the removal of style bias removes, of length, headings, bold, lists, tables, code_blocks and emoji."""

    @property
    def removes_style(self) -> bool:
        """Whether anything uses `style_features`."""
        return self.rebalance

    @property
    def uses_margin(self) -> bool:
        """Whether the loss takes a row's `margin`."""
        return False

    @property
    def takes_ratings(self) -> bool:
        """Whether the job learns from thumbs and ratings on single responses."""
        return False

    def with_targets(self, rows: Sequence[Group], key: str) -> tuple[Sequence[Group], str | None]:
        """The rows under this key with the targets of their thumbs and ratings, and a note on any scale's guess."""
        return rows, None

    @property
    def reads_reasoning(self) -> bool:
        """Whether the model is given the responses' reasoning. If not, rows that differ only in it are the same."""
        return True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval_data and self.validation_share:
            raise ValueError("set `eval_data` or `validation_share`, and not both")
        if set(self.style_features) != set(FEATURES) and not self.removes_style:
            raise ValueError("`style_features` has no effect without `rebalance`, or `style_term` in `rm`")
        if self.suspect_share != SelectionConfig.model_fields["suspect_share"].default and not self.suspects:
            raise ValueError("`suspect_share` has no effect without `suspects`")
        return self


class LeftOutRow(TypedDict):
    id: int | str
    reason: str


@dataclass(frozen=True)
class Selection:
    train: Sequence[Group]
    """Pairs, ties, ranked lists and rated responses, each as often as its source's weight says."""
    held_out: Sequence[Group] | None
    left_out: list[LeftOutRow]
    """The `id` and the first `reason` of each row that passed the filters and is not trained on."""
    counts: dict[str, int]
    """The number of rows for each reason."""
    language_temperature: float
    note: str | None
    balanced: Sequence[Feature] = ()
    """The features that rebalancing evens out."""


def select(config: SelectionConfig) -> Selection:
    """Read the data, and leave out the rows that the config asks to."""
    rows, note, on_votes = config.data.load(), None, None
    gathered = config.gathered(config.data, rows)
    groups, on_scales = config.with_targets(gathered.groups, "data")
    unvoted = _check_labels("data", groups, config.takes_ratings)
    held_out = config.eval_data and _held_out(config, config.eval_data)
    compared = groups if config.reads_reasoning else Lazy(_with_answers_alone, groups)
    reasons: dict[int, str] = {}
    counts = {"filtered": rows.filtered} if rows.filtered else {}

    def leave_out(reason: str, indices: Iterable[int]) -> None:
        new = {index: reason for index in indices if index not in reasons}
        counts[reason] = counts.get(reason, 0) + len(new)
        reasons.update(new)

    for reason, indices in {"gathered": gathered.merged, "unvoted": unvoted}.items():
        if indices:
            leave_out(reason, indices)
    # Without this, a pair would be a duplicate of its own later votes, or be contradicted by them.
    counted = [index for index in range(len(groups)) if index not in reasons]
    if "duplicates" in config.remove:
        duplicates, on_votes = _duplicates(config.data, compared, counted)
        leave_out("duplicates", duplicates)
    if config.validation_share:
        leave_out("held_out", _split(groups, config.validation_share))
        held_out = subset(groups, (index for index, reason in reasons.items() if reason == "held_out"))
    if "near_duplicates" in config.remove:
        exact = hygiene.repeats(map(hygiene.duplicate_key, subset(compared, counted)))
        near = hygiene.near_duplicates(subset(compared, counted), exact)
        leave_out("near_duplicates", (counted[place] for place in near if not groups[counted[place]].targets))
    if "contradictions" in config.remove:
        leave_out("contradictions", (counted[place] for place in hygiene.contradictions(subset(compared, counted))))
    benchmark = config.benchmark_data and config.benchmark_data.read()
    for key, unseen in {"eval_data": held_out, "benchmark_data": benchmark}.items():
        if not unseen:
            continue
        leaked = hygiene.leaks(groups, unseen)
        if key == "eval_data" and leaked.keys() >= set(counted):  # As when one checks that a model can learn at all.
            note = "Every training prompt is in eval_data too. None was removed, and the accuracy is not held out."
            continue
        if "leaks" in config.remove:
            leave_out("leaks", leaked)
        elif kept := len(leaked.keys() - reasons.keys()):
            note = f"{kept} training rows have a prompt of {key}, which flatters any accuracy on it."
        if "near_leaks" in config.remove:
            leave_out("near_leaks", hygiene.near_leaks(groups, unseen, leaked))
    if config.min_agreement:
        shares = {index: support(group) for index, group in enumerate(groups) if group.strength}
        if all(share is None for share in shares.values()):
            raise UserError("no row of `data` has an `individual_preference`", key="min_agreement")
        leave_out("disputed", (i for i, share in shares.items() if share is not None and share < config.min_agreement))
    if config.suspects:
        leave_out("suspects", suspects_among(groups, config.suspects, config.suspect_share))
    if len(reasons) == len(groups):
        raise UserError(f"no row is left to train on, after {describe(counts)}", key="data")
    if note := " ".join(filter(None, [note, on_votes, gathered.note(), on_scales])):
        log.warning(note)
    with under_key("data"):
        note = " ".join(filter(None, [note, unused_columns(groups, config.uses_margin)])) or None
    train = subset(groups, config.data.mixture(rows, reasons, set(gathered.merged)))
    left_out = [LeftOutRow(id=groups[index].id, reason=reason) for index, reason in sorted(reasons.items())]
    balanced = config.style_features if config.rebalance else ()
    return Selection(train, held_out, left_out, counts, config.language_temperature, note, balanced)


def by_temperature(languages: Sequence[str], temperature: float) -> list[int]:
    """As many places as there are rows, such that each language's share is that of its rows to the power 1/T."""
    if temperature == 1:
        return list(range(len(languages)))
    places: dict[str, list[int]] = {}
    for index, language in enumerate(languages):
        places.setdefault(language, []).append(index)
    largest = max(map(len, places.values()))
    powers = {language: (len(rows) / largest) ** (1 / temperature) for language, rows in places.items()}
    quotas = {language: len(languages) * power / sum(powers.values()) for language, power in powers.items()}
    sizes = Counter({language: int(quota) for language, quota in quotas.items()})
    by_remainder = sorted(quotas, key=lambda language: -(quotas[language] % 1))
    sizes.update(by_remainder[: len(languages) - sizes.total()])
    return sorted(index for language, rows in places.items() for index in repeated(rows, sizes[language]))


def describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def _held_out(config: SelectionConfig, data: DataConfig) -> Sequence[Group]:
    rows = data.load()
    gathered = config.gathered(data, rows, "eval_data")
    if unvoted := _check_labels("eval_data", gathered.groups, config.takes_ratings):
        log.warning("eval_data: %d rows have no vote yet, and are left out.", len(unvoted))
    groups = config.with_targets(gathered.groups, "eval_data")[0]
    return subset(groups, data.mixture(rows, set(unvoted), set(gathered.merged)))


def _check_labels(key: str, groups: Sequence[Group], takes_ratings: bool) -> list[int]:
    """Refuse a row without a label. Returns the places of those that wait for a vote, in a source that has votes."""
    unvoted, voted_sources = {}, set()
    with under_key(key):
        for index, group in enumerate(groups):
            if (awaits_vote(group) and not comparisons(group)) or (takes_ratings and awaits_rating(group)):
                unvoted[index] = group.source
                continue
            if not (takes_ratings and is_rated(group)):
                labelled_comparisons(group)
            voted_sources.add(group.source)
        for index, source in unvoted.items():
            if source not in voted_sources:
                labelled_comparisons(groups[index])
    return list(unvoted)


def _with_answers_alone(group: Group) -> Group:
    return replace(group, responses=list(map(without_reasoning, group.responses)))


def _duplicates(data: DataConfig, groups: Sequence[Group], counted: list[int]) -> tuple[list[int], str | None]:
    """The duplicates among the `counted` rows, and a note if some are kept. `groups` are the rows as they are compared.

    A repeated thumb or rating is one more opinion, and no duplicate.
    """
    lots, groups = data.lots(), subset(groups, counted)
    keys = (
        str(place) if is_rated(group) else f"{lots[group.source]} {hygiene.duplicate_key(group)}"
        for place, group in enumerate(groups)
    )
    found = hygiene.repeats(keys).keys()
    # Where a row is one person's vote, a single copy of four would be cancelled by the one vote against.
    kept = found & hygiene.contradictions(groups).keys() if found else set()
    note = (
        f"{len(kept)} duplicates are kept as votes, since other rows contradict them. Votes that all agree count once, "
        "and so less than split ones. gather_votes=true makes one pair of the votes on each."
    )
    return [counted[place] for place in found if place not in kept], note if kept else None


def independent_lots(groups: Sequence[Group]) -> list[str]:
    """A hash for each row, which it shares with those that are not independent of it. It depends on prompts alone."""
    # An id stands for translations of one item only across languages: files also number their rows alike.
    ids = Counter(name for name, _ in {(str(group.id), group.language) for group in groups})

    def linked(index: int) -> Group:
        group = groups[index]  # Without its file, an id links all its rows: a missed translation would leak.
        return replace(group, file=None) if ids[str(group.id)] > 1 else replace(group, id=f"row {index}")

    cluster_of = clusters(Lazy(linked, range(len(groups))), hygiene.leak_key)
    lots: dict[int, str] = {}  # A cluster's lot is the least hash of its prompts.
    for cluster, key in zip(cluster_of, map(hygiene.leak_key, groups), strict=True):
        lots[cluster] = min(lots.get(cluster, key), key)
    return [lots[cluster] for cluster in cluster_of]


def _split(groups: Sequence[Group], share: float) -> list[int]:
    """The rows to hold out. The seed has no part in it, so that runs with other seeds can be compared."""
    lots = independent_lots(groups)
    distinct = sorted(set(lots))
    drawn = set(distinct[: round(share * len(distinct))])
    if not 0 < len(drawn) < len(distinct):
        raise UserError(f"{share} of {len(distinct)} prompts leaves one side empty", key="validation_share")
    return [index for index, lot in enumerate(lots) if lot in drawn]
