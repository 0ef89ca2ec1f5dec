"""The `audit` job: score each row with a reward model that did not train on it, and list the likeliest wrong labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.special import expit

from ...core import ranks
from ...core.config import nested_identity
from ...core.errors import DamagedFileError, InvalidKeyError, UserError
from ...core.files import read_jsonl, write_jsonl
from ...core.job import Job, Summary
from ...core.run_folder import FOLDS_FOLDER, LEFT_OUT_FILE, RunFolder
from ...core.store import subset
from ...data.cases import CASES_FILE, Case, case_of, first_of_each
from ...data.cleaning.hygiene import duplicate_key, repeats
from ...data.cleaning.loss_columns import without_labels
from ...data.cleaning.selection import Selection, independent_lots, select
from ...data.cleaning.suspects import SAYS_LITTLE, SUSPECTS_FILE
from ...data.labels import as_pairs, comparisons
from ...data.records import Group, without_ties
from ...data.text.language_names import in_words
from ...rewards.interface import Evaluations
from ...stats.regression import deviations, winning_log_odds
from ...stats.wording import counted
from .. import rm
from ..preference.preferences import accuracy_conclusions, accuracy_findings
from ..preference.validation import Validation

# The audit has applied these to the rows that it gives each fold, or has no use for them.
NOT_FOR_FOLDS = {"data", "out", "eval_data", "validation_share", "benchmark_data", "benchmarks", "min_agreement"}
NOT_FOR_FOLDS |= {"suspects", "suspect_share", "weigh_raters"}
LEAST_SLOPE = 1e-3


class AuditConfig(rm.RmConfig):
    folds: int = Field(default=3, ge=2, le=20)
    """The prompts are dealt into this many parts, and each is scored by a model that is trained on the others."""

    @model_validator(mode="after")
    def _each_fold_starts_blind(self) -> Self:
        if self.resume_from:
            raise InvalidKeyError("each fold starts from `model`, which must not have seen the rows", key="resume_from")
        if self.trainer.get("load_best_model_at_end"):
            message = "would choose a fold's model by the labels that it is to judge"
            raise InvalidKeyError(message, key="trainer.load_best_model_at_end")
        return self

    def all_rows(self) -> Selection:
        """The rows that `rm` would train on or hold out by `validation_share`."""
        return select(self.model_copy(update={"validation_share": 0}))


class _Fold(NamedTuple):
    rows: list[int]
    judged: list[int]
    """Those that have a preference, without the repeats that a source's weight makes."""


class _Judged(NamedTuple):
    """The audited pairs, of which a ranked list has several. The arrays are [pairs]."""

    row: NDArray
    margin: NDArray
    log_odds: NDArray
    """That the label is right."""
    truncated: NDArray


def _folds(rows: Sequence[Group], config: AuditConfig) -> list[_Fold]:
    """Deal the rows into folds. Those with one prompt, and translations of one item, stay together."""
    lots = independent_lots(rows)
    order = sorted(set(lots))
    Random(config.seed).shuffle(order)
    fold_of = {lot: place % config.folds for place, lot in enumerate(order)}
    repeated, folds = repeats(map(duplicate_key, rows)), [_Fold([], []) for _ in range(config.folds)]
    for index, row in enumerate(rows):
        fold = folds[fold_of[lots[index]]]
        fold.rows.append(index)
        if index not in repeated and any(comparison.strength for comparison in comparisons(row)):
            fold.judged.append(index)
    if not all(fold.judged for fold in folds):
        raise UserError(
            f"`data` has too few prompts with a pair or a ranked list to give {config.folds} folds some each",
            key="folds",
        )
    return folds


def earlier_jobs(config: AuditConfig, run: RunFolder) -> Iterator[rm.RmConfig]:
    """An `rm` run for each fold. Only its scores are needed, so its weights are deleted once it has finished."""
    _refuse_trained_model(config)
    rows, folder = config.all_rows().train, run.path / FOLDS_FOLDER
    folds = _folds(rows, config)
    keys = config.model_dump(include=rm.RmConfig.model_fields.keys() - NOT_FOR_FOLDS)
    trainer = {name: value for name, value in config.trainer.items() if not name.startswith("eval_")}
    keys |= {"remove": [], "gather_votes": False, "trainer": trainer | {"eval_strategy": "no"}}
    for number, fold in enumerate(folds, 1):
        by_file: dict[Path, list[int]] = {}
        for index in sorted(set(range(len(rows))) - set(fold.rows)):
            by_file.setdefault(folder / f"{number}-source-{rows[index].source}.jsonl", []).append(index)
        judged = folder / f"{number}-judged.jsonl"
        if ranks.is_first():
            folder.mkdir(exist_ok=True)
            for file, indices in (by_file | {judged: fold.judged}).items():
                write_jsonl(file, map(_for_a_fold, subset(rows, indices)))
        ranks.wait()
        has_ratings = any(rows[index].targets for indices in by_file.values() for index in indices)
        paths = {"data": {"sources": list(by_file)}, "eval_data": judged, "out": folder / str(number)}
        yield rm.RmConfig.model_validate(keys | paths | {"rating_scale": (0, 1) if has_ratings else None})
        if ranks.is_first():
            RunFolder(folder / str(number)).remove_weights()


def _refuse_trained_model(config: AuditConfig) -> None:
    """Refuse, as `model`, a run that was trained on one of these sources."""

    def sources(identity: dict[str, Any]) -> set[str]:
        return {value for key, value in identity.items() if key.startswith("data.") and key.endswith(".path")}

    record = RunFolder(Path(config.model).expanduser()).record()
    if record and sources(record["identity"]) & sources(nested_identity("data", config.data)):
        raise UserError(f"{config.model} has trained on these labels. Start from the model that it did", key="model")


def _for_a_fold(row: Group) -> dict[str, Any]:
    """A row's line. A rated one has its target as its rating, since a fold may not hold the whole scale."""
    if row.targets:
        row = replace(row, liked=None, meta=without_labels(row.meta) | {"rating": row.targets[0]})
    return row.to_row()


def audit(config: AuditConfig, run: RunFolder, evaluations: Evaluations) -> Summary:
    if not ranks.is_first():
        return {}
    selection = config.all_rows()
    rows, folds = selection.train, _folds(selection.train, config)
    by_fold = [_judged(rows, fold, run, number) for number, fold in enumerate(folds, 1)]
    judged = _Judged(*map(np.concatenate, zip(*by_fold, strict=True)))
    pairs = without_ties(as_pairs(subset(rows, (index for fold in folds for index in fold.judged))))

    audited, row_of_pair = np.unique(judged.row, return_inverse=True)
    doubt = expit(-np.bincount(row_of_pair, judged.log_odds) / np.bincount(row_of_pair))
    order = np.argsort(-doubt, kind="stable")
    listed = list(zip(audited[order].tolist(), doubt[order].tolist(), strict=True))
    write_jsonl(run.path / SUSPECTS_FILE, (_line(rows[index], value) for index, value in listed))
    write_jsonl(run.path / LEFT_OUT_FILE, selection.left_out)
    disputed = [(index, value) for index, value in listed if value > 0.5]
    languages = [rows[index].language for index, _ in disputed]
    shown = [disputed[place] for place in first_of_each(languages, max(12, 3 * len(set(languages))))]
    cases = [_case(pairs, judged, index, value) for index, value in shown]
    write_jsonl(run.path / CASES_FILE, sorted(cases, key=lambda case: case["heading"]))

    validation = Validation(pairs, judged.truncated.tolist())
    summary: Summary = {"rows": len(rows) + sum(selection.counts.values()), **selection.counts}
    summary |= {
        "audited": len(listed),
        "not_audited": len(rows) - len(listed),
        "truncated": int(judged.truncated.sum()),
    }
    summary |= {"folds": config.folds, "doubted": dict(Counter(languages).most_common())}
    summary["validation"] = validation.accuracy(judged.margin)
    summary["findings"] = [
        *accuracy_conclusions({"validation": summary["validation"]}),
        *_advice(validation.explanations(judged.margin), validation.is_poor(judged.margin), len(disputed), len(listed)),
    ]
    unused = [key for key in ("validation_share", "benchmarks") if getattr(config, key)]
    notes = [selection.note, *(f"An audit has no use for `{key}`." for key in unused)]
    return summary | ({"note": note} if (note := " ".join(filter(None, notes))) else {})


def _judged(rows: Sequence[Group], fold: _Fold, run: RunFolder, number: int) -> _Judged:
    """Read a fold's scores. Each model has its own scale, so its margins are made log-odds by a logistic fit."""
    row = [index for index in fold.judged for comparison in comparisons(rows[index]) if comparison.strength]
    lines = read_jsonl(file := run.path / FOLDS_FOLDER / str(number) / rm.VALIDATION_SCORES_FILE)
    if len(lines) != len(row):
        raise DamagedFileError(file, "Remove its folder, and that fold is trained again")
    margins = np.array([line["scores"][0] - line["scores"][1] for line in lines])
    standardised = margins[:, None] / deviations(margins[:, None])
    slope = max(LEAST_SLOPE, winning_log_odds(standardised, np.ones(len(margins)))[0][0])
    return _Judged(np.array(row), margins, slope * standardised[:, 0], np.array([line["truncated"] for line in lines]))


def _line(row: Group, doubt: float) -> dict[str, Any]:
    meta = {name: value for name, value in row.meta.items() if name != "doubt"}
    return {"id": row.id, "doubt": doubt} | replace(row, meta=meta).to_row()


def _case(pairs: Sequence[Group], judged: _Judged, row: int, doubt: float) -> Case:
    """The pair of this row that the model disputes most."""
    places = np.flatnonzero(judged.row == row)
    pair = pairs[int(places[judged.margin[places].argmin()])]
    texts = {"Labelled as better": pair.responses[0], "The model's choice": pair.responses[1]}
    return case_of(pair, f"The likeliest wrong labels in {in_words(pair.language)}", f"doubt {doubt:.2f}", texts)


def _advice(explanations: list[str], is_poor: bool, disputed: int, audited: int) -> Iterator[str]:
    yield from explanations
    if is_poor:
        yield f"{SAYS_LITTLE} Try a stronger model, or more training."
    else:
        yield (
            f"It disputes {disputed:,} of {counted(audited, 'labels')}, most firmly those at the top of "
            f"{SUSPECTS_FILE}. Read some before `rm suspects=FOLDER` leaves them out: a hard pair looks "
            "like a wrong label."
        )


def dry_run(config: AuditConfig) -> dict[str, Any]:
    _refuse_trained_model(config)
    _folds(config.all_rows().train, config)
    plan = rm.dry_run(config.model_copy(update={"validation_share": 0}))
    note = (
        f"This is for one model on all rows. The {config.folds} folds take {config.folds - 1} times its steps in all."
    )
    return plan | {"notes": [*plan["notes"], note]}


JOB = Job(
    "audit",
    AuditConfig,
    audit,
    accuracy_findings,
    plan=dry_run,
    earlier_jobs=earlier_jobs,
    trains_reward_model=True,
    leaves_out_problems=True,
    introduction=(
        "Each row was scored by a reward model that had not trained on its prompt. A row's doubt is that model's "
        "probability that a rater would choose the other response."
    ),
    caveats=lambda summary: [(summary["not_audited"], "rows not audited, as ties, repeats or single responses")],
)
