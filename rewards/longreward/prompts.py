"""The messages of LongReward's questions: from our own few-shot prompts, or from a folder in the authors' layout."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import yaml

from ...core.errors import UserError
from ...core.files import digest, read_text
from ...data.turns import Message
from ...llm.verdicts import inert, tagged

BUILT_IN = yaml.safe_load(Path(__file__).with_name("prompts.yaml").read_bytes())
NO_NOTES = "The document says nothing that bears on the query."

# Each of the authors' files, and the field that each of its placeholders stands for.
QUERY, RESPONSE = {"question": "query"}, {"answer": "response"}
FILES = {
    "helpfulness": ("helpfulness_few_shot.txt", QUERY | RESPONSE),
    "logicality": ("logicality_few_shot.txt", QUERY | RESPONSE),
    "statements": ("find_fact_few_shot.txt", QUERY | RESPONSE),
    "support": ("faithfulness_few_shot.txt", QUERY | {"context": "evidence", "statement": "statement"}),
    "completeness": ("completeness_few_shot.txt", QUERY | RESPONSE | {"context": "notes"}),
    "extract": ("extract_info_en.txt", QUERY | {"context": "passage"}),
    "extract_zh": ("extract_info_zh.txt", QUERY | {"context": "passage"}),
}
PLACEHOLDER = re.compile(r"<<(\w+)>>")
HEADING = re.compile(r"^\[[^\[\]\n]+\]$", re.MULTILINE)


class Prompts(Protocol):
    def messages(self, name: str, **fields: str) -> list[Message]:
        """The question of this name. `supports` is `support` for several `labelled` statements."""
        ...


def passages(chunks: Sequence[str]) -> str:
    return "\n\n".join(f"[Passage {number}]\n{chunk.strip()}" for number, chunk in enumerate(chunks, 1))


def labelled(lines: Sequence[str]) -> str:
    return "\n".join(f"S{number}: {line}" for number, line in enumerate(lines, 1))


def placed(notes: Mapping[str, str]) -> str:
    return "\n\n".join(f"[From {place} of the document]\n{text}" for place, text in notes.items()) or NO_NOTES


class BuiltInPrompts:
    """The prompts of prompts.yaml. Instructions and examples come first, so a prefix cache computes them once."""

    def messages(self, name: str, **fields: str) -> list[Message]:
        if name.startswith("support"):
            del fields["query"]
        return [*_examples(name), {"role": "user", "content": tagged(fields.items())}]


@cache
def _examples(name: str) -> list[Message]:
    instructions, examples = _support(name) if name.startswith("support") else BUILT_IN[name].values()
    messages: list[Message] = []
    for example in examples:
        fields = [(key, placed(text) if key == "notes" else text) for key, text in example.items() if key != "reply"]
        messages += [{"role": "user", "content": tagged(fields)}, {"role": "assistant", "content": example["reply"]}]
    messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
    return messages


def _support(name: str) -> tuple[str, list[dict[str, Any]]]:
    """The instructions and examples for checking statements: one example a turn, or for `supports` all in one."""
    prompt = BUILT_IN["support"]
    examples = prompt["examples"]
    if name == "support":
        return f"{prompt['instructions']} {prompt['one']}", [
            {
                "evidence": passages(example["evidence"]),
                "statement": example["statement"],
                "reply": f"{example['analysis']}\nVerdict: [[{example['verdict']}]]",
            }
            for example in examples
        ]
    pooled = {
        "evidence": passages([chunk for example in examples for chunk in example["evidence"]]),
        "statement": labelled([example["statement"] for example in examples]),
        "reply": labelled([f"{example['analysis']} [[{example['verdict']}]]" for example in examples]),
    }
    return f"{prompt['instructions']} {prompt['several']}", [pooled]


class FolderPrompts:
    """The prompts of a folder in the layout of LongReward's authors."""

    def __init__(self, folder: str) -> None:
        self._templates = {name: _read(Path(folder), name) for name in FILES}
        self.fingerprint = digest(self._templates)
        headings = {heading for template in self._templates.values() for heading in HEADING.findall(template)}
        self._headings = re.compile("|".join(map(re.escape, sorted(headings))) or r"(?!)")

    def messages(self, name: str, **fields: str) -> list[Message]:
        closing = f"\n\n{BUILT_IN['support']['several']}" if name == "supports" else ""
        if name == "supports":
            name = "support"
        elif name == "extract" and _is_chinese(fields["passage"]):
            name = "extract_zh"

        def value(placeholder: re.Match[str]) -> str:
            field = FILES[name][1][placeholder[1]]
            # In round brackets, a heading that the text quotes cannot start a section of the prompt.
            return self._headings.sub(lambda heading: f"({heading[0][1:-1]})", inert(fields[field]))

        # One pass, so that a placeholder in the text stays text.
        return [{"role": "user", "content": PLACEHOLDER.sub(value, self._templates[name]) + closing}]


def _read(folder: Path, name: str) -> str:
    file, known = folder / FILES[name][0], FILES[name][1].keys()
    template = read_text(file)
    used = set(PLACEHOLDER.findall(template))
    if unknown := used - known:
        raise UserError(f"{file}: <<{min(unknown)}>> is not one of its placeholders: {', '.join(known)}")
    if missing := known - used - (set() if name.startswith("extract") else {"question"}):
        raise UserError(f"{file}: has no <<{min(missing)}>>")
    return template


def _is_chinese(text: str) -> bool:
    return 5 * len(re.findall("[\u4e00-\u9fff]", text)) > sum(map(str.isalpha, text))
