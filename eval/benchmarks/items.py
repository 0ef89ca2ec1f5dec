"""From a benchmark's rows to the groups that a reward scores, and from the scores to one item for each row."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...core.errors import UserError
from ...core.store import Lazy
from ...core.user_code import CODE
from ...data.benchmarks import TRANSLATION, BenchmarkConfig
from ...data.labels import as_pairs, comparisons
from ...data.records import UNKNOWN_LANGUAGE, Group, as_text, clusters, one_spelling
from ...data.sources import DataConfig
from ...rewards.interface import RewardKind, Score, order_disagreement
from .accuracy import check_columns, summarise
from .languages import ENGLISH
from .rules import RULES, Item, Order, OwnRule, margins

TRANSLATION_SUBSET = re.compile(r"translat|(?<![a-z])(en[\W_2]*(de|zh)|(de|zh)[\W_2]*en)(?![a-z])", re.IGNORECASE)
ID_COLUMNS = {"id", "idx", "pair_id"}
LONGEST_LABEL, WORST_SHOWN, SHOWN_CHARACTERS = 100, 10, 3000


class Benchmark:
    def __init__(self, config: BenchmarkConfig, reward: RewardKind | None = None) -> None:
        """Without a `reward`, it is for one that scores each response by itself."""
        self._config, self._counts = config, Counter(rows=0)
        self._rule = OwnRule(config.grader) if config.grader else RULES[config.benchmark]
        own = list(self._read(config.data))
        places = own + list(self._read(companions) if (companions := config.companions()) else ())
        self._rows = Lazy[Group](lambda place: place[0][place[1]], places)
        self._labels = self._label([is_translation for *_, is_translation in places])
        check_columns(self._labels, config.group_by)
        self._has_ids = all(next(source.rows()).columns.keys() & ID_COLUMNS for source in config.data.sources)
        reward = reward or RewardKind()
        self._orders = [(n, order) for n, row in enumerate(self._rows) for order in self._rule.orders(row, reward)]
        self.groups = Lazy[Group](self._group, self._orders)
        self.own_groups = sum(n < len(own) for n, _ in self._orders)
        """How many of the groups, from the first, are those of `data`."""

    def items(self, scores: Sequence[list[Score]]) -> list[Item]:
        items = []
        for n, row, own in self._by_row(scores):
            flat = [score for each in own.values() for score in each]
            failure = next((score.error or "no score" for score in flat if score.value is None), None)
            values = [[score.value for score in each] for each in own.values()]
            item = {"scores": values[0] if len(values[0]) == len(row.responses) else values, "correct": None}
            item |= {"error": failure, "truncated": any(score.truncated for score in flat)}
            items.append(self._labels[n] | item | ({} if failure else self._rule.grade(row, own)))
        self._rule.settle(items)
        return items

    def summary(self, scores: Sequence[list[Score]], items: list[Item] | None = None) -> dict[str, Any]:
        figures = summarise(items or self.items(scores), self._rule, self._config.group_by)
        disagreement = order_disagreement(scores, [self._labels[n]["cluster"] for n, _ in self._orders])
        grader = {"grader": CODE.of(self._config.grader)} if self._config.grader else {}
        about = {"benchmark": self._config.benchmark, "has_ids": self._has_ids} | grader
        return about | self._counts | figures | disagreement

    def worst(self, scores: Sequence[list[Score]]) -> Iterator[dict[str, Any]]:
        """The pairs that the reward got most wrong. Each language's worst comes before any language's second."""
        wrong = sorted(
            (*min((margin, pair) for pair, margin in margins(row, own).items()), n)
            for n, row, own in self._by_row(scores)
            if all(score.value is not None for each in own.values() for score in each)
        )
        seen: Counter[str] = Counter()
        ranked = []
        for margin, pair, n in (entry for entry in wrong if entry[0] <= 0):
            seen[language := self._labels[n]["language"]] += 1
            ranked.append((seen[language], margin, pair, n))
        for _, margin, (i, j), n in sorted(ranked)[:WORST_SHOWN]:
            row = self._rows[n]
            texts = {"chosen": as_text(row.responses[i]), "rejected": as_text(row.responses[j])}
            yield (
                {key: self._labels[n][key] for key in ("id", "language", "category")}
                | {"margin": margin, "prompt": _shortened(row.prompt[-1]["content"])}
                | {side: _shortened(text) for side, text in texts.items()}
            )

    def _read(self, data: DataConfig) -> Iterator[tuple[Sequence[Group], int, bool]]:
        """Where each row is, and whether its source is the translation task."""
        loaded = data.load()
        taken = data.mixture(loaded)
        spans = [span for source, span in zip(data.sources, loaded.spans, strict=True) if source.config == TRANSLATION]
        rows = Lazy[Group](loaded.groups.__getitem__, taken)
        tasks = [any(index in span for span in spans) for index in taken]
        if self._rule.has_lists:
            self._counts["rows"] += len(rows)
            yield from ((rows, index, False) for index in range(len(rows)))
            return
        try:
            pairs = as_pairs(rows)
        except UserError as error:
            raise UserError(f"{', '.join(source.path for source in data.sources)}: {error}") from error
        labels = ((c.strength, task) for row, task in zip(rows, tasks, strict=True) for c in comparisons(row))
        decided = [(pairs, index, task) for index, (strength, task) in enumerate(labels) if strength]
        if not decided:
            raise UserError(f"{data.sources[0].path}: every pair is a tie")
        self._counts.update(rows=len(pairs), pairs=len(decided), ties=len(pairs) - len(decided))
        yield from decided

    def _label(self, from_translation: list[bool]) -> list[Item]:
        items = []
        for row, cluster, is_translation in zip(self._rows, clusters(self._rows), from_translation, strict=True):
            item = {"id": row.id, "language": row.language, "subset": self._rule.subset(row), "cluster": cluster}
            raw = str(row.meta.get("subset") or item["subset"]).strip()
            if self._config.benchmark == "m_rewardbench" and (is_translation or TRANSLATION_SUBSET.search(raw)):
                item |= {"subset": raw, "task": TRANSLATION}
            items.append(item | {"columns": {name: own for name, own in row.meta.items() if _is_label(own)}})
        # The English benchmarks have no column for their language.
        others = {item["language"] for item in items if "task" not in item} - {UNKNOWN_LANGUAGE}
        is_english = self._rule.title and (others or not self._rule.languages)
        couples: dict[str, int] = {}
        for item, subset in zip(items, one_spelling([item["subset"] for item in items]), strict=True):
            item |= {"subset": subset, "category": self._rule.place(subset)[0]}
            if is_english and item["language"] == UNKNOWN_LANGUAGE and "task" not in item:
                item["language"] = ENGLISH
            if self._config.benchmark == "rewardbench2" and item["category"] == "Ties":
                item["cluster"] = couples.setdefault(str(item["id"]).partition(":")[2], item["cluster"])
        return items

    def _group(self, place: tuple[int, Order]) -> Group:
        row = self._rows[place[0]]
        return replace(row, responses=tuple(row.responses[index] for index in place[1]))

    def _by_row(self, scores: Sequence[list[Score]]) -> Iterator[tuple[int, Group, dict[Order, list[Score]]]]:
        for n, own in groupby(zip(self._orders, scores, strict=True), lambda scored: scored[0][0]):
            yield n, self._rows[n], {order: each for (_, order), each in own}


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int | float) and value == value and len(str(value)) <= LONGEST_LABEL


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
