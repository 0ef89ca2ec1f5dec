"""The real chat templates that TRL ships, with a tiny tokenizer that has their models' special tokens."""

import re
from pathlib import Path

import tiny
import trl

FOLDER = Path(trl.__file__).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<[|｜][^\s<>'\"{}]+>|<\w+\|>|<\|\"\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?(?:INST|THINK|TOOL_[A-Z]+|ARGS)\]"
)
# In Qwen's and DeepSeek's tokenizers these are single tokens, but not special ones.
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# What these families' generation_config.json lists as ends, beyond what a template shows.
STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4": ["<|tool_response>"],
    "diffusion": ["<|tool_response>"],
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def stop_tokens(name):
    return next((tokens for family, tokens in STOP_TOKENS.items() if name.startswith(family)), [])


def tokenizer(*names):
    """With the special tokens of all these templates, and the first as its own."""
    made = tiny.tokenizer(source(names[0]), bos_token="<s>", eos_token="</s>")
    special = sorted({token for name in names for token in SPECIAL.findall(source(name))})
    made.add_special_tokens({"additional_special_tokens": special})
    made.add_tokens(ORDINARY)
    return made


def save(folder, *names, **settings):
    """A tiny model with that tokenizer."""
    made = tokenizer(*names)
    settings = {"vocab_size": len(made), "eos_token_id": made.eos_token_id} | settings
    return tiny.save(folder, with_tokenizer=made, **settings)


def runs(chat, tokens):
    """Each run of trained tokens in a group, as its text with all the text before it."""
    found = []
    for ids, mask in tokens.branches():
        trained = [True] * len(ids) if mask is None else mask.tolist()
        starts = [i for i, counts in enumerate(trained) if counts and not (i and trained[i - 1])]
        for start in starts:
            end = start + [*trained[start:], False].index(False)
            found.append((chat.tokenizer.decode([*tokens.prompt, *ids[:start]]), chat.tokenizer.decode(ids[start:end])))
    return found
