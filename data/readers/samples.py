"""The `samples` key: a file of responses, matched to their prompts."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from ...core import bad_rows
from ...core.errors import UserError, explain
from ..messages import IdsField, ResponseField
from ..records import Group, Sample
from .rows import read_rows


def read_samples(prompts: Sequence[Group], path: str, limited: bool = False) -> tuple[list[list[Sample]], int]:
    """The responses that a file holds for each prompt, and how many it holds for prompts past a limit.

    The file is LongReward's sampled_responses.jsonl (`idx` "11-7" and `answer`), or has `id` and `response`.
    """
    samples: dict[str, list[Sample]] = {str(group.id): [] for group in prompts}
    if len(samples) < len(prompts):
        raise UserError(f"{path}: the prompts in `data` must have distinct ids, by which samples are matched to them")
    unused = 0
    for columns, where, _ in read_rows(path):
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


class _SampleRow(BaseModel):
    response: ResponseField
    finished: bool | None
    sampled_ids: IdsField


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
