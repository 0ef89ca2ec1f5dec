"""Shortening a group that is over the token limit, from what matters least."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from os.path import commonprefix
from typing import Any

from ...core.errors import UserError
from ...data.records import Group
from ..passes import TokenGroup

GAP = "\n…\n"
GAP_TOKENS = 4

Cut = Callable[[Group, int], Group]


def fit(
    group: Group,
    encode: Callable[[Group], TokenGroup],
    tokenizer: Any,
    limit: int,
    scorer: bool = False,
    together: int = 1,
) -> tuple[Group, TokenGroup]:
    """Shorten and encode a group, so that its prompt with any one response has at most `limit` tokens.

    What is cut, in order: the middle of the document; the oldest turns; the middle of the last user message (or a tool
    result), down to a quarter of the limit; the ends of the responses, down to a quarter; the middle of the system
    prompt. For a `scorer`, the document and the tool results go below a quarter if that leaves all else whole, and a
    long start that the responses share goes before their ends, where they differ. `encode` puts `together`
    responses into one row.
    """

    def apply_cuts(group: Group, tokens: TokenGroup, *cuts: Cut) -> tuple[Group, TokenGroup]:
        for cut in cuts:
            while (excess := tokens.longest() - limit) > 0 and (shorter := cut(group, excess)) != group:
                group, tokens = shorter, replace(encode(shorter), truncated=True)
        return group, tokens

    cutter, squeezer = _Cutter(tokenizer, limit // (4 * together), together), _Cutter(tokenizer, floor=0)
    group, tokens = apply_cuts(group, encode(group), cutter.document, cutter.old_turn)
    if scorer:
        squeezed = apply_cuts(group, tokens, cutter.tool_results, squeezer.tool_results, squeezer.document)
        if squeezed[1].longest() <= limit:
            return squeezed
    shared = [cutter.common_start] if scorer else []
    group, tokens = apply_cuts(group, tokens, cutter.last_turn, *shared, cutter.responses, cutter.system_prompt)
    if tokens.longest() > limit:
        raise UserError(
            f"row {group.id}: the template, tools and what is left of the text take {tokens.longest()} tokens, "
            f"and `max_length` leaves {limit}"
        )
    return group, tokens


class _Cutter:
    """Each method returns the group with about `excess` tokens fewer, or unchanged when it has no more to cut."""

    def __init__(self, tokenizer: Any, floor: int, together: int = 1) -> None:
        self._tokenizer = tokenizer
        self._floor = floor
        self._together = together

    def document(self, group: Group, excess: int) -> Group:
        if not (parts := group.document_and_query()):
            return group
        document, query = parts
        return _with_content(group, len(group.prompt) - 1, f"{self._middle(document, excess)}\n\n{query}")

    def old_turn(self, group: Group, excess: int) -> Group:
        turns = [index for index, message in enumerate(group.prompt) if message["role"] == "user"]
        if len(turns) < 2:
            return group
        old = range(turns[0], turns[1])
        return replace(group, prompt=[m for i, m in enumerate(group.prompt) if i not in old or _is_system(m)])

    def last_turn(self, group: Group, excess: int) -> Group:
        # A document's message is as short as it may get by now, and its query stays whole.
        messages = group.prompt[:-1] if group.document_and_query() else group.prompt
        return self._longest_of(group, [i for i, message in enumerate(messages) if not _is_system(message)], excess)

    def tool_results(self, group: Group, excess: int) -> Group:
        return self._longest_of(group, [i for i, m in enumerate(group.prompt) if m["role"] == "tool"], excess)

    def common_start(self, group: Group, excess: int) -> Group:
        texts = [text for text in group.responses if isinstance(text, str)]
        if len(texts) < len(group.responses) or len(set(texts)) < 2:
            return group
        excess = ceil(excess / self._together)
        start = commonprefix(texts)  # noqa: RUF071
        keep = max(self._floor, max(len(self._starts(text)) for text in texts) - excess)
        if 4 * len(self._starts(start)) <= 3 * keep:
            return group
        shorter = _Cutter(self._tokenizer, floor=keep // 2)._middle(start, excess)
        return group if shorter == start else replace(group, responses=[shorter + text[len(start) :] for text in texts])

    def system_prompt(self, group: Group, excess: int) -> Group:
        return self._longest_of(group, [i for i, message in enumerate(group.prompt) if _is_system(message)], excess)

    def responses(self, group: Group, excess: int) -> Group:
        starts = [self._starts(text) if isinstance(text, str) else [] for text in group.responses]
        keep = max(self._floor, max(map(len, starts), default=0) - ceil(excess / self._together))
        cut = []
        for text, token_starts in zip(group.responses, starts, strict=True):
            cut.append(text[: token_starts[keep]] if len(token_starts) > keep else text)
        return group if cut == list(group.responses) else replace(group, responses=cut)

    def _longest_of(self, group: Group, indices: list[int], excess: int) -> Group:
        for index in sorted(indices, key=lambda index: -len(group.prompt[index]["content"])):
            content = group.prompt[index]["content"]
            if (shorter := self._middle(content, excess)) != content:
                return _with_content(group, index, shorter)
        return group

    def _middle(self, text: str, excess: int) -> str:
        starts = self._starts(text)
        keep = max(self._floor, len(starts) - excess - GAP_TOKENS, 2)
        if keep >= len(starts):
            return text
        # A character may be several tokens, so the text must be made to lose more characters than the gap has.
        head = starts[(keep + 1) // 2]
        shorter = text[:head] + GAP + text[max(starts[-(keep // 2)], head + len(GAP) + 1) :]
        return shorter if len(shorter) < len(text) else text

    def _starts(self, text: str) -> list[int]:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoding["offset_mapping"]]


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] in ("system", "developer")


def _with_content(group: Group, index: int, content: str) -> Group:
    prompt = list(group.prompt)
    prompt[index] = prompt[index] | {"content": content}
    return replace(group, prompt=prompt)
