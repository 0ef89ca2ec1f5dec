"""A guided verdict from a server: its reply is continued after `[[`, one token at a time, within the allowed labels."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from math import exp
from typing import Any

from ..data.turns import Message
from .background import together

LEAST_SHARE = 1e-3  # Labels that begin alike are not told apart if together they are less probable than this.


def _for_vllm(choices: Sequence[str]) -> dict[str, Any]:
    # 20 is its default for --max-logprobs. They are taken after the tokens that fit no choice have been ruled out.
    return {"structured_outputs": {"choice": list(choices)}, "top_logprobs": 20}


def _for_llama_cpp(choices: Sequence[str]) -> dict[str, Any]:
    # Its probabilities are those of the whole vocabulary, so the labels may be far down the list.
    grammar = "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return {"grammar": grammar, "top_logprobs": 200}


# By the owner that a server lists: the fields that allow only these texts, and ask for the likeliest tokens.
CONSTRAINTS = {"vllm": _for_vllm, "llamacpp": _for_llama_cpp}

NextTokens = Callable[[str, Sequence[str]], Awaitable[Mapping[str, float]]]
"""From a label's written part, and the ways in which it may go on, to the next token's log-probabilities."""


class NoLabel(Exception):
    """The server's next token fits no label, so it has not kept to the constraint."""


def continuing(messages: Sequence[Message], start: str) -> dict[str, Any]:
    """The fields that have a server go on with a reply that begins with `start`, and not think first."""
    return {
        "messages": [*messages, {"role": "assistant", "content": start}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def next_token_fields(owner: str, choices: Sequence[str]) -> dict[str, Any]:
    return {"max_tokens": 1, "temperature": 0, "logprobs": True} | CONSTRAINTS[owner](choices)


async def mean_verdict(verdicts: Mapping[str, float], next_tokens: NextTokens) -> float:
    """The mean of the labels' values, each weighted by the probability of its label among the labels.

    One request is enough where the first token tells the label. One that several begin with, as 1 and 10 do, takes
    another.
    """

    async def mean_after(written: str, values: dict[str, float], share: float) -> float:
        """`values` has each label that begins with `written`, by the rest of it. `share` is their probability."""
        if len(values) == 1 or share < LEAST_SHARE:
            return values[min(values, key=len)]
        logprobs = await next_tokens(written, list(values))
        branches = {
            token: {rest.removeprefix(token): value for rest, value in values.items() if rest.startswith(token)}
            for token in logprobs
        }
        fitting = [token for token, branch in branches.items() if token and branch]
        if not fitting:
            raise NoLabel
        highest = max(logprobs[token] for token in fitting)
        weights = [exp(logprobs[token] - highest) for token in fitting]
        shares = [weight / sum(weights) for weight in weights]
        means = await together(
            mean_after(written + token, branches[token], share * part)
            for token, part in zip(fitting, shares, strict=True)
        )
        return sum(part * mean for part, mean in zip(shares, means, strict=True))

    return await mean_after("", {f"{label}]]": value for label, value in verdicts.items()}, 1)
