"""From a benchmark's rows to the groups that a reward scores, and from the scores to one item for each row."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import UserError
from ...core.store import Lazy
from ...core.user_code import CODE
from ...data.benchmarks import TRANSLATION, BenchmarkConfig
from ...data.cases import first_of_each, shortened
from ...data.labels import as_pairs, comparisons
from ...data.records import UNKNOWN_LANGUAGE, Group, clusters, one_spelling
from ...data.sources import DataConfig
from ...data.text.language_names import in_words
from ...data.turns import as_text
from ...rewards.interface import RewardKind, Score, order_disagreement
from ...stats.diagnosis import Diagnosis
from ..summaries import BenchSummary, GradedBy, RowCounts
from .accuracy import MOST_GROUPS, accuracies, check_columns, in_sentences
from .languages import ENGLISH, is_english
from .records import Item, LabelledRow, Mistake, Row
from .rules import load_rule
from .rules.base import Order, RowScores, margins
from .rules.grader import GraderRule

log = logging.getLogger(__name__)

ID_COLUMNS = {"id", "idx", "pair_id"}
LONGEST_LABEL = 100
MOST_LANGUAGES = 500


class _Place(NamedTuple):
    """Where a row is kept. Rows are read when they are needed, since all of them may not fit in memory."""

    rows: Sequence[Group]
    row: int
    from_translation_source: bool


class Benchmark:
    """A benchmark's rows as `groups` to score, and what follows from those groups' scores."""

    def __init__(self, config: BenchmarkConfig, reward: RewardKind | None = None) -> None:
        """Read and check the rows. Without a `reward`, the groups are for one that scores each response by itself."""
        self._config = config
        self._rule = GraderRule(config.grader) if config.grader else load_rule(config.benchmark)
        self._counts: RowCounts = {"rows": 0}
        self._note: str | None = None
        places = self._read(config.data)
        data_rows = len(places)
        if limit := next((source.limit for source in config.data.sources if source.limit), None):
            log.warning("limit=%d takes a benchmark's first rows, which may all be of one subset. Use `sample`.", limit)
        if companions := config.companions():
            places += self._read(companions)
        self._rows = Lazy[Group](lambda place: place.rows[place.row], places)
        self._labels = self._label(places)
        check_columns(self._labels, config.group_by)
        self._has_ids = all(next(source.rows()).columns.keys() & ID_COLUMNS for source in config.data.sources)
        reward = reward or RewardKind()
        self._orders = [(n, order) for n, row in enumerate(self._rows) for order in self._rule.orders(row, reward)]
        self.groups = Lazy[Group](self._group, self._orders)
        self.data_groups = sum(n < data_rows for n, _ in self._orders)
        """How many of the groups, from the first, are those of `data`. The rest are its companions'."""

    def items(self, scores: Sequence[list[Score]]) -> list[Item]:
        items = [self._item(self._labels[n], self._rows[n], row_scores) for n, row_scores in self._by_row(scores)]
        self._rule.grade_together(items)
        return items

    def summarise(self, scores: Sequence[list[Score]], items: list[Item]) -> BenchSummary:
        graded_by: GradedBy = {"benchmark": self._config.benchmark, "has_ids": self._has_ids}
        if self._config.grader:
            graded_by["grader"] = CODE.of(self._config.grader)
        figures = accuracies(items, self._rule, self._config.group_by)
        summary: BenchSummary = {**graded_by, **self._counts, **figures, "findings": list(in_sentences(figures))}
        self._explain(summary, items)
        if self._note:
            summary["note"] = self._note
        if found := order_disagreement(scores, [self._labels[n]["cluster"] for n, _ in self._orders]):
            summary["order_disagreement"] = found["order_disagreement"]
        return summary

    def _explain(self, summary: BenchSummary, items: list[Item]) -> None:
        """Add the accuracy by truncation, and sentences on what a poor result means."""
        graded = [n for n, item in enumerate(items) if item["correct"] is not None and "task" not in item]
        if not graded:
            return
        wins, truncated, languages, independent = (
            np.array([items[n][key] for n in graded]) for key in ("correct", "truncated", "language", "cluster")
        )
        diagnosis = Diagnosis(
            wins.astype(float).clip(0, 1), truncated, list(map(in_words, languages.tolist())), independent.tolist()
        )
        if by_truncation := diagnosis.by_truncation():
            summary["by_truncation"] = by_truncation
        if not self._rule.has_lists and not self._config.grader:  # Chance is one half only for pairs.
            lengths = np.array([[len(as_text(response)) for response in self._rows[n].responses] for n in graded])
            summary["findings"] += diagnosis.on_learning(lengths[:, 0] > lengths[:, 1])
        summary["findings"] += diagnosis.on_truncation()

    def summary(self, scores: Sequence[list[Score]]) -> dict[str, Any]:
        """The summary for a trainer, which sees a benchmark as an `Evaluation` and keeps no items."""
        return dict(self.summarise(scores, self.items(scores)))

    def mistakes(self, scores: Sequence[list[Score]]) -> Iterator[Mistake]:
        """Each wrong row's worst pair, from the worst on. Each language's worst comes before any language's second."""
        wrong = []
        for n, row_scores in self._by_row(scores):
            if not _failure(row_scores):
                margin, pair = min((margin, pair) for pair, margin in margins(self._rows[n], row_scores).items())
                if margin <= 0:
                    wrong.append((margin, pair, n))
        wrong.sort()
        for place in first_of_each([self._labels[n]["language"] for *_, n in wrong], len(wrong)):
            margin, (chosen, rejected), n = wrong[place]
            row, label = self._rows[n], self._labels[n]
            yield {
                "item": n,
                "id": label["id"],
                "language": label["language"],
                "category": label["category"],
                "margin": margin,
                "prompt": shortened(row.prompt[-1]["content"]),
                "chosen": shortened(as_text(row.responses[chosen])),
                "rejected": shortened(as_text(row.responses[rejected])),
            }

    def _read(self, data: DataConfig) -> list[_Place]:
        """Find the rows to grade, and count them. Where the rule grades pairs, ties are left out."""
        loaded = data.load()
        taken = data.mixture(loaded)
        spans = [span for source, span in zip(data.sources, loaded.spans, strict=True) if source.config == TRANSLATION]
        rows = Lazy[Group](loaded.groups.__getitem__, taken)
        if self._rule.has_lists:
            self._counts["rows"] += len(rows)
            return [_Place(rows, index, False) for index in range(len(rows))]
        try:
            pairs = as_pairs(rows)
        except UserError as error:
            raise UserError(f"{', '.join(source.path for source in data.sources)}: {error}") from error
        decided, pair_index = [], 0
        for row, index in zip(rows, taken, strict=True):
            from_translation_source = any(index in span for span in spans)
            for comparison in comparisons(row):
                if comparison.strength:
                    decided.append(_Place(pairs, pair_index, from_translation_source))
                pair_index += 1
        if not decided:
            raise UserError(f"{data.sources[0].path}: every pair is a tie")
        self._counts["rows"] += len(pairs)
        self._counts["pairs"] = self._counts.get("pairs", 0) + len(decided)
        self._counts["ties"] = self._counts.get("ties", 0) + len(pairs) - len(decided)
        return decided

    def _label(self, places: list[_Place]) -> list[LabelledRow]:
        """Give each row its language, subset, category and cluster."""
        rule, rows = self._rule, list[Row]()
        cluster_of = clusters(Lazy(self._as_item, self._rows))
        for group, cluster, place in zip(self._rows, cluster_of, places, strict=True):
            subset = rule.subset_name(group)
            row: Row = {"id": group.id, "language": rule.language(group), "subset": subset, "cluster": cluster}
            if (subset := rule.translation_subset(group, place.from_translation_source)) is not None:
                row["subset"], row["task"] = subset, TRANSLATION
            row["columns"] = {name: value for name, value in group.meta.items() if _is_label(value)}
            if row["language"] != group.language:
                row["columns"]["programming_language"] = group.language
            rows.append(row)
        # The English benchmarks have no column for their language.
        named_languages = {row["language"] for row in rows if "task" not in row} - {UNKNOWN_LANGUAGE}
        unknown_is_english = rule.title and (named_languages or not rule.languages)
        english = min(filter(is_english, named_languages), default=ENGLISH)
        labels, cluster_of_key = [], dict[str, int]()
        if len(named_languages) > MOST_LANGUAGES:
            raise UserError(f"has {len(named_languages):,} languages, and the limit is {MOST_LANGUAGES}", key="data")
        for row, subset in zip(rows, self._subsets(rows), strict=True):
            label: LabelledRow = {**row, "subset": subset, "category": rule.subset(subset).category}
            if unknown_is_english and label["language"] == UNKNOWN_LANGUAGE and "task" not in label:
                label["language"] = english
            if (key := rule.cluster_key(label)) is not None:
                label["cluster"] = cluster_of_key.setdefault(key, label["cluster"])
            labels.append(label)
        return labels

    def _subsets(self, rows: list[Row]) -> list[str]:
        """Each row's subset. A column with very many values, such as each row's URL in `source`, names none."""
        subsets = one_spelling([row["subset"] for row in rows])
        if (count := len(set(subsets))) <= MOST_GROUPS:
            return subsets
        columns = ", ".join(self._rule.subset_columns)
        too_many = f"the rows name {count:,} categories (by the first of {columns}), and the limit is {MOST_GROUPS}"
        if self._rule.title:
            raise UserError(too_many, key="data")
        self._note = f"{too_many}, so all count as one"
        return ["all"] * len(rows)

    def _as_item(self, row: Group) -> Group:
        """The row as `clusters` should see it. A published benchmark may number each of its subsets from the start."""
        if not self._rule.title:
            return row
        return replace(row, id=f"{self._rule.subset_name(row).lower()} {row.id}", language=self._rule.language(row))

    def _item(self, label: LabelledRow, row: Group, scores: RowScores) -> Item:
        values = [[score.value for score in order_scores] for order_scores in scores.values()]
        item: Item = {
            **label,
            "scores": values[0] if len(values[0]) == len(row.responses) else values,
            "correct": None,
            "error": _failure(scores),
            "truncated": any(score.truncated for score in _flat(scores)),
        }
        return item if item["error"] else {**item, **self._rule.grade(row, scores)}

    def _group(self, row_and_order: tuple[int, Order]) -> Group:
        n, order = row_and_order
        row = self._rows[n]
        return replace(row, responses=tuple(row.responses[place] for place in order))

    def _by_row(self, scores: Sequence[list[Score]]) -> Iterator[tuple[int, RowScores]]:
        """Gather the groups' scores by the number of their row."""
        for n, scored in groupby(zip(self._orders, scores, strict=True), lambda entry: entry[0][0]):
            yield n, {order: order_scores for (_, order), order_scores in scored}


def _flat(scores: RowScores) -> Iterator[Score]:
    return (score for order_scores in scores.values() for score in order_scores)


def _failure(scores: RowScores) -> str | None:
    """Why the first response without a score has none, or None if all have one."""
    return next((score.error or "no score" for score in _flat(scores) if score.value is None), None)


def _is_label(value: Any) -> bool:
    """Whether a column's value is short, and not NaN."""
    return isinstance(value, str | int | float) and value == value and len(str(value)) <= LONGEST_LABEL
