"""Shortening a group that is over the token limit, from what matters least."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil
from os.path import commonprefix
from typing import Any, Literal, NamedTuple, get_args

from ...core.errors import UserError
from ...data.records import Group
from ...data.turns import END_THINK, REASONING_FIELDS, Response, Turn, as_messages, as_text
from ..passes import TokenGroup

GAP = "\n…\n"
GAP_TOKENS = 4
MESSAGE_TOKENS = 5  # About what a template writes around a message.
SHORTEST_PASSAGE = 12  # The tokens that are left of a response's reasoning or tool result, with the gap.
ESTIMATES = 6  # How often the number of turns to drop is estimated, before it is searched for by halving.

Cut = Callable[[Group, int], Group]
Kind = Literal["tool result", "reasoning", "answer"]  # The texts of a response, in the order in which they are cut.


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
    result), down to a quarter of the limit; the responses, down to a quarter; the middle of the system prompt. A
    response loses the middle of its tool results, then the middle of its reasoning, then the end of its answer. For a
    `scorer`, the document and the prompt's tool results go below a quarter if that leaves all else whole, and a long
    start that the answers share goes before their ends, where they differ. `encode` puts `together` responses into one
    row.
    """

    def apply_cuts(group: Group, tokens: TokenGroup, *cuts: Cut) -> tuple[Group, TokenGroup]:
        for cut in cuts:
            while (excess := tokens.longest() - limit) > 0 and (shorter := cut(group, excess)) != group:
                group, tokens = shorter, replace(encode(shorter), truncated=True)
        return group, tokens

    cutter, squeezer = _Cutter(tokenizer, limit // (4 * together), together), _Cutter(tokenizer, floor=0)
    group, tokens = apply_cuts(group, encode(group), cutter.document)
    group, tokens = _without_old_turns(group, tokens, encode, limit)
    if scorer:
        squeezed = apply_cuts(group, tokens, cutter.tool_results, squeezer.tool_results, squeezer.document)
        if squeezed[1].longest() <= limit:
            return squeezed
    shared = [cutter.responses_but_answers, cutter.common_start] if scorer else []
    group, tokens = apply_cuts(group, tokens, cutter.last_turn, *shared, cutter.responses, cutter.system_prompt)
    if tokens.longest() > limit:
        raise UserError(
            f"row {group.id}: the template, tools and what is left of the text take {tokens.longest()} tokens, "
            f"and `max_length` leaves {limit}"
        )
    return group, tokens


def _without_old_turns(
    group: Group, tokens: TokenGroup, encode: Callable[[Group], TokenGroup], limit: int
) -> tuple[Group, TokenGroup]:
    """Drop the fewest of the oldest turns that make the group fit, or else all but the last. System messages stay.

    The number is estimated from the turns' characters and then checked, so a long chat is encoded only a few times.
    """
    starts = [index for index, message in enumerate(group.prompt) if message["role"] == "user"]
    if tokens.longest() <= limit or len(starts) < 2:
        return group, tokens

    def without(turns: int) -> tuple[Group, TokenGroup]:
        old = range(starts[0], starts[turns])
        shorter = replace(group, prompt=[m for i, m in enumerate(group.prompt) if i not in old or _is_system(m)])
        return shorter, replace(encode(shorter), truncated=True)

    before = list(accumulate((0 if _is_system(message) else len(str(message)) for message in group.prompt), initial=0))
    dropped_characters = [before[start] for start in starts]
    too_few, too_long = 0, tokens.longest()
    enough = len(starts) - 1
    group_and_tokens = without(enough)
    tries = 0
    while enough - too_few > 1 and (length := group_and_tokens[1].longest()) <= limit:
        if (tries := tries + 1) <= ESTIMATES:
            low, high = dropped_characters[too_few], dropped_characters[enough]
            needed = low + (high - low) * (too_long - limit) / (too_long - length)
            turns = bisect_left(dropped_characters, needed, too_few + 1, enough - 1)
        else:
            turns = (too_few + enough) // 2
        attempt = without(turns)
        if attempt[1].longest() <= limit:
            enough, group_and_tokens = turns, attempt
        else:
            too_few, too_long = turns, attempt[1].longest()
    return group_and_tokens


class _Passage(NamedTuple):
    """A text in a response, with its place: the message, the message's key, and the first character."""

    kind: Kind
    message: int
    key: str
    start: int
    text: str

    def replaced(self, response: Response, text: str) -> Response:
        """The response with another text in place of this one."""
        messages = list(as_messages(response))
        whole = messages[self.message][self.key]
        whole = whole[: self.start] + text + whole[self.start + len(self.text) :]
        messages[self.message] = messages[self.message] | {self.key: whole}
        return whole if isinstance(response, str) else messages


def _passages(response: Response) -> Iterator[_Passage]:
    """The texts of a response that can be cut. Tool calls and the tags of a think block are not among them."""
    for index, message in enumerate(as_messages(response)):
        content = message["content"]
        if message["role"] != "assistant":
            yield _Passage("tool result", index, "content", 0, content)
            continue
        for key in REASONING_FIELDS:
            if isinstance(message.get(key), str):
                yield _Passage("reasoning", index, key, 0, message[key])
        turn = Turn.of({"content": content})
        if turn.reasoning:
            start = content.partition(END_THINK)[0].rindex(turn.reasoning)
            yield _Passage("reasoning", index, "content", start, turn.reasoning)
        yield _Passage("answer", index, "content", content.rindex(turn.answer), turn.answer)


def _common_length(lengths: list[int], excess: int) -> int:
    """The greatest length such that cutting all longer texts down to it takes `excess` tokens away, or else 0."""

    def takes_too_little(keep: int) -> bool:
        return sum(max(0, length - keep) for length in lengths) < excess

    return max(0, bisect_left(range(max(lengths) + 1), True, key=takes_too_little) - 1)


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

    def last_turn(self, group: Group, excess: int) -> Group:
        # A document's message is as short as it may get by now, and its query stays whole.
        messages = group.prompt[:-1] if group.document_and_query() else group.prompt
        return self._longest_of(group, [i for i, message in enumerate(messages) if not _is_system(message)], excess)

    def tool_results(self, group: Group, excess: int) -> Group:
        return self._longest_of(group, [i for i, m in enumerate(group.prompt) if m["role"] == "tool"], excess)

    def common_start(self, group: Group, excess: int) -> Group:
        texts = [as_messages(response)[-1]["content"] for response in group.responses]
        if len(set(texts)) < 2:
            return group
        excess = ceil(excess / self._together)
        start = commonprefix(texts)  # noqa: RUF071
        keep = max(self._floor, max(len(self._starts(text)) for text in texts) - excess)
        if 4 * len(self._starts(start)) <= 3 * keep:
            return group
        thoughts = "".join(start.partition(END_THINK)[:2]) if END_THINK in start else ""
        shorter = thoughts + _Cutter(self._tokenizer, floor=keep // 2)._middle(start[len(thoughts) :], excess)
        if shorter == start:
            return group
        shared = _Passage("answer", -1, "content", 0, start)
        return replace(group, responses=[shared.replaced(response, shorter) for response in group.responses])

    def system_prompt(self, group: Group, excess: int) -> Group:
        return self._longest_of(group, [i for i, message in enumerate(group.prompt) if _is_system(message)], excess)

    def responses_but_answers(self, group: Group, excess: int) -> Group:
        return self.responses(group, excess, kinds=("tool result", "reasoning"))

    def responses(self, group: Group, excess: int, kinds: Sequence[Kind] = get_args(Kind)) -> Group:
        """Cut all responses down to one length, each in the first of these `kinds` of text that it can still lose."""
        sizes = list(map(self._size, group.responses))
        keep = max(self._floor, max(sizes, default=0) - ceil(excess / self._together))
        cut = []
        for response, size in zip(group.responses, sizes, strict=True):
            attempts = (self._cut_passages(response, kind, size - keep) for kind in kinds if size > keep)
            cut.append(next((shorter for shorter in attempts if shorter != response), response))
        return group if cut == list(group.responses) else replace(group, responses=cut)

    def _size(self, response: Response) -> int:
        """About how many tokens a response has, without those that a template puts around any answer."""
        return len(self._starts(as_text(response, reasoning=True))) + MESSAGE_TOKENS * (len(as_messages(response)) - 1)

    def _cut_passages(self, response: Response, kind: Kind, excess: int) -> Response:
        """Take `excess` tokens from a response's passages of one kind, by cutting the longest down to one length."""
        passages = [passage for passage in _passages(response) if passage.kind == kind and passage.text]
        if not passages:
            return response
        starts = [self._starts(passage.text) for passage in passages]
        keep = _common_length(list(map(len, starts)), excess)
        keep = max(keep, self._floor // len(passages) if kind == "answer" else SHORTEST_PASSAGE)
        for passage, token_starts in zip(passages, starts, strict=True):
            if len(token_starts) <= keep:
                continue
            if kind == "answer":
                shorter = passage.text[: token_starts[keep]]
            else:
                shorter = _Cutter(self._tokenizer, floor=0)._middle(passage.text, len(token_starts) - keep)
            response = passage.replaced(response, shorter)
        return response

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
