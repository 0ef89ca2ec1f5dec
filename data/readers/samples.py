"""The `samples` key: a file of responses, matched to their prompts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, BeforeValidator, FiniteFloat, ValidationError

from ...core import bad_rows
from ...core.errors import UserError, explain
from ...core.files import file_fingerprint
from ..messages import IdsField, ResponseField, from_cell
from ..records import Group, Sample, column_key
from .rows import read_rows
from .tables import with_decimal_points

SCORED_FILE = "scored.jsonl"
SAME_IDS = "the prompts in `data` must have distinct ids, by which samples are matched to them"


def samples_file(path: str) -> str:
    """The file that `samples` names. A run's folder stands for its scored.jsonl."""
    return str(Path(path, SCORED_FILE)) if Path(path).expanduser().is_dir() else path


def samples_fingerprint(path: str) -> str:
    return file_fingerprint(samples_file(path))


def with_data_of_run(keys: Any) -> Any:
    """A job's keys, in which a missing `data` is that of the run that wrote `samples`."""
    if not isinstance(keys, dict) or keys.get("data") or not isinstance(samples := keys.get("samples"), str | Path):
        return keys
    file = Path(samples_file(str(samples))).expanduser()
    if file.name != SCORED_FILE or not file.with_name("run.json").is_file():
        return keys
    config = file.with_name("config.yaml")
    earlier = yaml.safe_load(config.read_bytes()) if config.is_file() else {}
    return keys | {"data": earlier["data"]} if "data" in earlier else keys


def read_samples(prompts: Sequence[Group], path: str, limited: bool = False) -> tuple[list[list[Sample]], int]:
    """The responses that a file holds for each prompt, and how many it holds for prompts past a limit.

    The file is LongReward's sampled_responses.jsonl (`idx` "11-7" and `answer`), or has `id` and `response`.
    """
    samples: dict[str, list[Sample]] = {str(group.id): [] for group in prompts}
    if len(samples) < len(prompts):
        raise UserError(f"{path}: {SAME_IDS}")
    unused = 0
    for columns, where in _rows(path):
        try:
            prompt_id, sample = _sample(columns)
            if prompt_id not in samples and not limited:
                raise ValueError(f"`data` has no prompt with the id {prompt_id}")
        except ValueError as error:
            bad_rows.reject(where, error, columns)
            continue
        if prompt_id in samples:
            samples[prompt_id].append(sample)
        else:
            unused += 1
    if not unused and not any(samples.values()):
        raise UserError(f"{path}: holds no rows")
    return list(samples.values()), unused


class ScoredRow(NamedTuple):
    """A line of scored.jsonl."""

    sample: Sample
    score: float | None
    error: str | None
    scored_truncated: bool
    detail: dict[str, Any]
    """The columns that the reward added, such as `dimensions`."""


def read_scored(prompts: Sequence[Group], path: str, limited: bool) -> Iterator[tuple[int | None, ScoredRow]]:
    """Each row of a file of scored responses, with the index of its prompt, which is None past a limit."""
    indices: dict[str, dict[str, int]] = {}  # By id, and then by the prompt's hash.
    for index, group in enumerate(prompts):
        indices.setdefault(str(group.id), {}).setdefault(group.prompt_key(), index)
    for columns, where in _rows(path):
        try:
            prompt_id, sample = _sample(columns)
            row = _scored_row(columns, sample)
            found = _prompt_index(prompt_id, indices.get(prompt_id, {}), columns.get("prompt_hash"), limited)
        except ValueError as error:
            bad_rows.reject(where, error, columns)
        else:
            yield found, row


def _prompt_index(prompt_id: str, by_hash: dict[str, int], saved_hash: Any, limited: bool) -> int | None:
    """Which of the prompts with this id a row belongs to. Files without `prompt_hash` go by the id alone."""
    if not saved_hash and len(by_hash) > 1:
        raise bad_rows.ColumnsError(SAME_IDS)
    found = by_hash.get(str(saved_hash)) if saved_hash else next(iter(by_hash.values()), None)
    if found is not None or limited:
        return found
    if by_hash:
        raise ValueError(f"this score is for another prompt than the one that has the id {prompt_id} in `data`")
    raise ValueError(f"`data` has no prompt with the id {prompt_id}")


class _ScoreColumns(BaseModel):
    score: float | None = None
    error: str | None = None
    prompt_truncated: bool | None = None
    scored_truncated: bool | None = None
    dimensions: Annotated[dict[str, FiniteFloat | None] | None, BeforeValidator(from_cell)] = None
    no_statements: bool | None = None
    unjudged: bool | None = None


def _scored_row(columns: dict[str, Any], sample: Sample) -> ScoredRow:
    try:
        score = with_decimal_points({"scores": columns.get("score")})["scores"]
        row = _ScoreColumns.model_validate(columns | {"score": score})
    except ValidationError as error:
        raise ValueError(explain(error)) from error
    checked = row.model_dump(include={"dimensions", "no_statements", "unjudged"})
    of_the_sample = {"id", "idx", "answer", "prompt_hash", *_SampleRow.model_fields}
    not_detail = (of_the_sample | _ScoreColumns.model_fields.keys()) - {name for name in checked if checked[name]}
    detail = {name: checked.get(name, value) for name, value in columns.items() if name not in not_detail}
    sample = Sample(sample.text, sample.finished, bool(row.prompt_truncated), ids=sample.ids)
    return ScoredRow(sample, row.score, row.error, bool(row.scored_truncated), detail)


class _SampleRow(BaseModel):
    response: ResponseField
    finished: bool | None
    sampled_ids: IdsField


def _rows(path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each row and its place. A heading such as `Score` stands for our column, unless the row has that too."""
    known = _SampleRow.model_fields.keys() | _ScoreColumns.model_fields.keys()
    for columns, where, _ in read_rows(path):
        ours = {name: key for name in columns if (key := column_key(name)) in known and key not in columns}
        yield {ours.get(name, name): value for name, value in columns.items()}, where


def _sample(columns: dict[str, Any]) -> tuple[str, Sample]:
    if {"id", "response"} <= columns.keys():
        prompt_id, response = _id_text(columns["id"]), columns["response"]
    elif {"idx", "answer"} <= columns.keys():
        prompt_id, response = prompt_id_of(columns["idx"]), columns["answer"]
    else:
        raise bad_rows.ColumnsError("a sample needs `id` and `response`, or `idx` and `answer`")
    try:
        row = _SampleRow(response=response, finished=columns.get("finished"), sampled_ids=columns.get("sampled_ids"))
    except ValidationError as error:
        raise ValueError(explain(error)) from error
    return prompt_id, Sample(row.response, row.finished, ids=row.sampled_ids or None)


def prompt_id_of(sample_id: Any) -> str:
    return _id_text(sample_id).rsplit("-", 1)[0]


def _id_text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)  # As pandas saves ids.
