"""The `inspect` job: read, check and profile a data set."""

from collections import Counter
from typing import Any

import numpy as np

from ..stats.intervals import rate
from .config import JobConfig
from .files import write_jsonl
from .records import Group, as_text, clusters, digest, without_ties
from .run_folder import RunFolder
from .segmentation import words
from .sources import DataConfig


class InspectConfig(JobConfig):
    data: DataConfig
    """The rows to check."""


def inspect(config: InspectConfig, run: RunFolder) -> dict[str, Any]:
    groups = config.data.read()
    write_jsonl(run.path / "records.jsonl", (group.to_row() for group in groups))
    lengths = [[len(words(as_text(response))) for response in group.responses] for group in groups]
    pairs = without_ties(groups)
    longer_wins = [own[0] > own[1] for group, own in zip(groups, lengths, strict=True) if group.strength]
    prompt_words = [sum(len(words(message["content"])) for message in group.prompt) for group in groups]
    return {
        "rows": len(groups),
        "pairs": len(pairs),
        "ties": sum(group.strength == 0 for group in groups),
        "unlabelled": sum(group.strength is None for group in groups),
        "duplicates": len(groups) - len(set(map(_duplicate_key, groups))),
        "distinct_prompts": len({group.prompt_key() for group in groups}),
        "multi_turn": sum(any(message["role"] == "assistant" for message in group.prompt) for group in groups),
        "with_tools": sum(bool(group.tools) for group in groups),
        "longer_wins": rate(longer_wins, clusters(pairs)),
        "languages": dict(Counter(group.language for group in groups).most_common()),
        "strengths": dict(sorted(Counter(f"{group.strength:g}" for group in pairs).items())),
        "prompt_words": _spread(prompt_words),
        "response_words": _spread([length for own in lengths for length in own]),
    }


def _duplicate_key(group: Group) -> str:
    responses = [digest(response) for response in group.responses]
    # The order of a tie means nothing. The reverse of a preference is a contradiction, and no duplicate.
    return digest([group.prompt_key(), responses if group.strength else sorted(responses), bool(group.strength)])


def _spread(values: list[int]) -> dict[str, int]:
    if not values:
        return {}
    return {"median": int(np.median(values)), "p95": int(np.percentile(values, 95)), "max": max(values)}
