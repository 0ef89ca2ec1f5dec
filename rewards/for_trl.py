"""Any reward as a reward function for TRL's GRPO and RLOO trainers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import distributed

from ..core.errors import UserError, as_user_error, problems
from ..data.readers.recognition import to_group
from ..data.records import Group
from ..models.loading.hub import remote_code
from .interface import join_by_prompt
from .registry import RewardConfig

log = logging.getLogger(__name__)


def reward_function(kind: str, *, trust_remote_code: bool = False, **keys: Any) -> Callable[..., list[float | None]]:
    """Load a reward, and wrap it as the function that TRL's trainers call.

    `reward_function("model", path="runs/rm")` is the recipe's `reward=model reward.path=runs/rm`.
    The data set's other columns reach the reward as `meta`. A failure is None, which TRL leaves out.
    """
    try:
        config = TypeAdapter(RewardConfig).validate_python({"kind": kind} | keys)
    except ValidationError as error:
        raise as_user_error(problems(error, "reward.", RewardConfig)) from error
    with remote_code(trust_remote_code):
        config.check([])
        reward = config.load()

    def function(prompts: Sequence[Any], completions: Sequence[Any], **others: Any) -> list[float | None]:
        columns = {
            name: values for name, values in others.items() if isinstance(values, list) and name != "completion_ids"
        }
        singles = [
            _group(index, prompt, completion, {name: values[index] for name, values in columns.items()})
            for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        groups, in_input_order = join_by_prompt(singles + (_on_other_ranks(singles) if config.compares else []))
        with remote_code(trust_remote_code):  # A judge's model loads at its first call.
            scores = in_input_order(reward.score(groups))[: len(singles)]
        if errors := [score.error for score in scores if score.error]:
            log.warning("The reward failed on %d of %d completions: %s", len(errors), len(scores), errors[0])
        return [score.value for score in scores]

    function.__name__ = f"prefloop_{kind}"  # TRL names its metrics by it.
    return function


def _group(index: int, prompt: Any, completion: Any, meta: dict[str, Any]) -> Group:
    try:
        return replace(to_group({"prompt": prompt, "response": completion}, index), meta=meta)
    except ValueError as error:
        raise UserError(f"completion {index}: {error}") from error


def _on_other_ranks(singles: list[Group]) -> list[Group]:
    """Gather the other ranks' completions of these prompts, since TRL deals those of one prompt to several ranks."""
    if not distributed.is_initialized():
        return []
    by_rank: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(by_rank, singles)
    del by_rank[distributed.get_rank()]
    prompts = {group.prompt_key() for group in singles}
    return [group for rank_singles in by_rank for group in rank_singles if group.prompt_key() in prompts]
