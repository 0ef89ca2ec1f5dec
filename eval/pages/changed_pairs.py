"""Which pairs differ between two `pairs` runs: all of them for the report's file, and a sample for its page."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from ...core.errors import UserError
from ...core.files import digest
from ...core.job import Summary
from ...data.readers.samples import SCORED_FILE
from ...data.turns import Response

CHANGED_PAIRS_FILE = "changed_pairs.jsonl"
SHOWN = 12
PROMPT_END_CHARACTERS = 400
SIDES = ("chosen", "rejected")

Change = Literal["same", "reversed", "other_chosen", "other_rejected", "both_other", "added", "removed"]
WORDING: dict[Change, str] = {
    "same": "the same pair",
    "reversed": "chosen and rejected swapped",
    "other_chosen": "another chosen response",
    "other_rejected": "another rejected response",
    "both_other": "another response on both sides",
    "added": "a pair only in the later run",
    "removed": "a pair only in the earlier run",
}


class PairAt(NamedTuple):
    """A line of pairs.jsonl, by its hashes and its place, since the files may not fit in memory."""

    id: str
    prompt: str
    chosen: str
    rejected: str
    file: Path
    offset: int

    def read(self) -> dict[str, Any]:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            return json.loads(stream.readline())


class Match(NamedTuple):
    """One prompt's pair in the earlier and in the later run. One of them may have none."""

    before: PairAt | None
    after: PairAt | None

    @property
    def change(self) -> Change:
        before, after = self
        if before is None or after is None:
            return "added" if after else "removed"
        if before.chosen == after.chosen:
            return "same" if before.rejected == after.rejected else "other_rejected"
        if (before.chosen, before.rejected) == (after.rejected, after.chosen):
            return "reversed"
        return "other_chosen" if before.rejected == after.rejected else "both_other"

    def to_row(self) -> dict[str, Any]:
        """What a line of changed_pairs.jsonl says of it."""
        before, after = (pair.read() if pair else {} for pair in self)
        pair = after or before
        query = pair["meta"].get("query")
        return {
            "id": pair["id"],
            "change": self.change,
            "prompt_end": query if isinstance(query, str) else pair["prompt"][-1]["content"][-PROMPT_END_CHARACTERS:],
            "prompt_hash": _prompt_hash(pair),
            "before": _responses(before) if before else None,
            "after": _responses(after) if after else None,
        }


def index_pairs(folder: Path) -> list[PairAt]:
    file, pairs, offset = folder / "pairs.jsonl", [], 0
    if not file.is_file():
        raise UserError(f"{folder} has lost its pairs.jsonl", key="runs")
    with file.open("rb") as lines:
        for line in lines:
            row = json.loads(line)
            chosen, rejected = (digest(row[side]) for side in SIDES)
            pairs.append(PairAt(str(row["id"]), _prompt_hash(row), chosen, rejected, file, offset))
            offset += len(line)
    return pairs


def match_pairs(earlier: list[PairAt], later: list[PairAt]) -> list[Match]:
    """Match pairs by their prompts. Where a run has several for one prompt, those with the same id go together."""
    by_prompt: defaultdict[str, tuple[list[PairAt], list[PairAt]]] = defaultdict(lambda: ([], []))
    for pair in earlier:
        by_prompt[pair.prompt][0].append(pair)
    for pair in later:
        by_prompt[pair.prompt][1].append(pair)
    return [match for before, after in by_prompt.values() for match in _by_id(before, after)]


def _by_id(earlier: list[PairAt], later: list[PairAt]) -> Iterator[Match]:
    unmatched = []
    for before in earlier:
        if after := next((pair for pair in later if pair.id == before.id), None):
            later.remove(after)
            yield Match(before, after)
        else:
            unmatched.append(before)
    yield from (Match(*both) for both in zip_longest(unmatched, later))


def _prompt_hash(pair: dict[str, Any]) -> str:
    """As `Group.prompt_key`, and so as `prompt_hash` in scored.jsonl."""
    return digest([pair["prompt"], pair.get("tools")])


def _responses(pair: dict[str, Any]) -> dict[str, Any]:
    scores = {f"{side}_score": pair["meta"].get(f"{side}_score") for side in SIDES}
    return {"id": pair["id"], "chosen": pair["chosen"], "rejected": pair["rejected"], **scores}


class Standing(TypedDict):
    """What one run made of a response."""

    side: str | None
    score: float | None


class ShownResponse(TypedDict):
    text: Response
    before: Standing
    after: Standing


class ShownChange(TypedDict):
    id: int | str
    wording: str
    prompt_end: str
    responses: list[ShownResponse]


class ChangedPairs(NamedTuple):
    run: str
    against: str
    total: int
    shown: list[ShownChange]


def sample_changes(folder: Path, summary: Summary) -> list[ChangedPairs]:
    """For each run whose pairs differ, its first changes of each kind, with both runs' scores for their responses."""
    found = []
    for name, counts in summary.get("pair_differences", {}).items():
        if not (rows := _first_of_each_kind(folder / CHANGED_PAIRS_FILE, name)):
            continue
        earlier, later = (Path(summary["runs"][run]["folder"]) for run in (counts["against"], name))
        scores = {"before": _saved_scores(earlier, rows, "before"), "after": _saved_scores(later, rows, "after")}
        shown = [_shown(row, {when: scores[when][place] for when in scores}) for place, row in enumerate(rows)]
        found.append(ChangedPairs(name, counts["against"], counts["prompts"] - counts["changes"]["same"], shown))
    return found


def _first_of_each_kind(file: Path, run: str) -> list[dict[str, Any]]:
    by_kind: dict[str, list[dict[str, Any]]] = {change: [] for change in WORDING}
    with file.open("rb") as lines:
        for row in map(json.loads, lines):
            if row["run"] == run and len(by_kind[row["change"]]) < SHOWN:
                by_kind[row["change"]].append(row)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_kind.values()))), SHOWN))


def _saved_scores(folder: Path, changes: list[dict[str, Any]], when: str) -> list[dict[str, float | None]]:
    """For each change, the scores that this run gave the prompt's candidates, by each response's hash."""
    scores: list[dict[str, float | None]] = [{} for _ in changes]
    if not (folder / SCORED_FILE).is_file():
        return scores
    with (folder / SCORED_FILE).open("rb") as lines:
        for row in map(json.loads, lines):
            for change, by_response in zip(changes, scores, strict=True):
                has_id = row["id"] == (change[when] or change)["id"]
                if has_id and row.get("prompt_hash") in (None, change["prompt_hash"]):
                    by_response.setdefault(digest(row["response"]), row["score"])
    return scores


def _shown(change: dict[str, Any], scores: dict[str, dict[str, float | None]]) -> ShownChange:
    def standing(text: Response, when: str) -> Standing:
        pair = change[when] or {}
        side = next((side for side in SIDES if pair.get(side) == text), None)
        return {"side": side, "score": pair[f"{side}_score"] if side else scores[when].get(digest(text))}

    pairs = list(filter(None, (change["before"], change["after"])))
    texts = {digest(pair[side]): pair[side] for side in SIDES for pair in pairs}.values()
    return {
        "id": change["id"],
        "wording": WORDING[change["change"]],
        "prompt_end": change["prompt_end"],
        "responses": [
            {"text": text, "before": standing(text, "before"), "after": standing(text, "after")} for text in texts
        ],
    }
