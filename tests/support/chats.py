"""Conversations of several turns, and the oracle for their loss mask: a plain forward of each assistant turn."""

import torch

TIDE = {"name": "tide", "description": "Tide table"}
TIDE["parameters"] = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": TIDE}]


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def tool_loop(arguments=None):
    """A call, its long result, and the answer."""
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments or {"port": "Brest"}}}
    result = said("tool", "high 14:05, low 20:17; " * 10)
    return [said("assistant", "", tool_calls=[call]), result, said("assistant", "At 14:05.")]


def tool_pair(arguments=None):
    prompt, rejected = [said("user", "When is high tide in Brest?")], [said("assistant", "At noon.")]
    return {"prompt": prompt, "chosen": tool_loop(arguments), "rejected": rejected, "tools": TOOLS}


def exchanges(count, topic="item"):
    """`count` questions with answers of unequal lengths."""
    messages = []
    for index in range(count):
        messages += [said("user", f"Is {topic} {index} ready?"), said("assistant", "Yes" + ", it is" * index + ".")]
    return messages


def turn_logprobs(model, tokenizer, messages, start=0, tools=None, stripped=False):
    """[tokens]: log π of each assistant turn from `start` on, after the prompt from which it would be sampled.

    A turn is the text that the template adds to that prompt. `stripped` leaves out the line break after its end.
    """
    logprobs = []
    for index, message in enumerate(messages):
        if index < start or message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt = tokenizer.apply_chat_template(messages[:index], tools, add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template(messages[: index + 1], tools, tokenize=False)
        assert whole.startswith(prompt)
        turn = whole.removeprefix(prompt)
        prompt_ids, ids = tokenizer([prompt, turn.rstrip() if stripped else turn])["input_ids"]
        logits = model(torch.tensor([prompt_ids + ids]), use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
        logprobs.append(logits.log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(logprobs)
