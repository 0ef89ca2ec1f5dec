"""Reading `key=value` arguments, and applying them to a recipe's keys."""

import copy
import itertools
import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from ..core.errors import UserError, first_line
from ..core.shorthands import DATA_KEYS, INTERPOLATION, SUB_KEYS, expanded, policy

# Values of these keys are paths or text. Hydra's grammar would refuse many, such as `prefs (1).csv` or `偏好.jsonl`.
VERBATIM = re.compile(
    r"(^|\.)(data|eval_data|benchmark_data|labelled|suspects|instruction|path|model|reference|out|target|samples|config|split|revision|url"
    r"|chat_template|(policies|runs|benchmarks|columns|tasks)\.[^.]+|runs|require|winner|tokenizer|few_shots|policy|host|rendezvous"
    r"|resume_from|setup|grader|(\w*reward|base|parts\.[^.]+)\.(prompts|criteria|label|column))$"
)
# A regular expression is taken whole. Its quotes, brackets and commas make no string, list or sweep.
REGULAR_EXPRESSION = re.compile(r"(^|\.)(\w*reward|base|parts\.[^.]+)\.pattern$")
# Keys that a word turns on or off.
SWITCHES = ("critic", "deepspeed", "launch", "wandb")
# Keys that take a model's name, and may have sub-keys such as `url` beside it.
POLICY = re.compile(r"(^|\.)(model|winner|policies\.[^.]+)$")
# Characters that Hydra's grammar allows only in quotes, such as those of `[résultats,l'été]`. They pass through it
# percent-encoded, as do parentheses and equals signs in a value that calls none of its functions.
FOREIGN = r"""[^\w \t/\\+.$*@?|:,=()\[\]{}"'-]|[^\x00-\x7f]|(?<=\w)'(?=\w)"""
CALL_SIGNS = r"(?<!\\)[()=]"
CALL = re.compile(r"\b(choice|range|interval|tag|sort|shuffle|glob|int|float|str|bool|json_str|extend_list)\s*\(")
# The two keys that take a part of a source.
PART_OF_SOURCE = re.compile(r"(.*data(?:\.sources\.\d+)?)\.(limit|sample)")
DELETE = object()

Override = tuple[str, Any]


def parse(arguments: Sequence[str], multirun: bool = False) -> list[list[Override]]:
    """The overrides of each run: one run, or with `multirun` every combination of the swept values."""
    choices = [_choices(argument, multirun) for argument in arguments]
    return [list(combination) for combination in itertools.product(*choices)]


def apply(recipe: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """Set each key, whole keys before their sub-keys so that the order of arguments does not matter."""
    recipe, later, given = expanded(recipe), [], {key for key, _ in overrides}
    turned_off = [key for key, value in overrides if value in (None, "none")]
    for key, value in sorted(overrides, key=lambda override: override[0].count(".")):
        if off := next((parent for parent in turned_off if key.startswith(f"{parent}.")), None):
            if off.endswith("lora"):
                raise UserError(f"has no effect with {off}=none", key=key)
            if re.fullmatch(r"stages\.[^.]+", off):  # A skipped stage stays skipped.
                continue
        if _interpolated_parent(recipe, key):
            later.append((key, value))
        else:
            recipe = _with(_replacing_part(recipe, key, given), key, value)
    # A sub-key of `${other.key}` changes a copy of that key's final value.
    for key, value in later:
        if parent := _interpolated_parent(recipe, key):
            original = OmegaConf.select(OmegaConf.create(recipe), parent)
            is_node = OmegaConf.is_config(original)
            recipe = _with(recipe, parent, OmegaConf.to_container(original, resolve=True) if is_node else original)
        recipe = _with(_replacing_part(recipe, key, given), key, value)
    return recipe


def _choices(argument: str, multirun: bool) -> list[Override]:
    """Read one argument: its key with its value, or with each value of a sweep."""
    key, equals, text = argument.lstrip("+").partition("=")
    if key.startswith("~"):
        return [(key[1:], DELETE)]
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise UserError(f"{argument}: expected key=value")
    if REGULAR_EXPRESSION.search(key) and text != "null":
        return [(key, text.replace(r"\${", r"\\\${"))]  # OmegaConf would drop the backslash of `\${2}`.
    if VERBATIM.search(key) and text != "null" and not re.match(r"""["']|\[.*\]$|\{\s*(\w+\s*:|\})""", text):
        return [(key, value) for value in (text.split(",") if multirun else [text])]
    if text.startswith('{"'):  # JSON, as in a model's card. Hydra's grammar has no quoted keys.
        with suppress(ValueError):
            return [(key, json.loads(text))]
    try:
        override = OverridesParser.create().parse_override(f"key={_encoded(text)}")
        if not override.is_sweep_override():
            return [(key, _decoded(override.value()))]
        if not multirun:
            raise UserError("has several values. Add --multirun to run each, or write a list as [a,b]", key=key)
        values = map(_decoded, override.sweep_string_iterator())
        return [choice for value in values for choice in _choices(f"{key}={value}", False)]
    except HydraException as error:
        raise UserError(f"its value may need quotes, as in {key}=\"'…'\" ({first_line(error)})", key=key) from error


def _encoded(text: str) -> str:
    pattern = FOREIGN if CALL.search(text) else f"{FOREIGN}|{CALL_SIGNS}"
    return re.sub(pattern, lambda found: "%" + found[0].encode(errors="surrogatepass").hex("%"), text)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if isinstance(value, dict):
        return {_decoded(name): _decoded(item) for name, item in value.items()}
    return unquote(value, errors="surrogatepass") if isinstance(value, str) else value


def _replacing_part(recipe: dict[str, Any], key: str, given: Container[str]) -> dict[str, Any]:
    """Let an override of a source's `limit` apply to the recipe's `sample` in its place, and the other way round."""
    if found := PART_OF_SOURCE.fullmatch(key):
        source, other = _parent_of(recipe, key), "sample" if found[2] == "limit" else "limit"
        if isinstance(source, dict) and other in source and f"{found[1]}.{other}" not in given:
            source[found[2]] = source.pop(other)
    return recipe


def _interpolated_parent(recipe: dict[str, Any], key: str) -> str | None:
    """The key above this one whose value is `${other.key}`, if there is one."""
    node: Any = recipe
    parents = key.split(".")[:-1]
    for depth, name in enumerate(parents, 1):
        node = node.get(name) if isinstance(node, dict) else None
        if isinstance(node, str) and INTERPOLATION.fullmatch(node):
            return ".".join(parents[:depth])
    return None


def _with(recipe: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The recipe with one dotted key set or deleted."""
    node, last = _parent_of(recipe, key), key.rpartition(".")[2]
    place = _place(node, last, key)
    if value is DELETE:
        if isinstance(node, dict) and place not in node:
            raise UserError(f"~{key}: the recipe does not set this key")
        del node[place]
    elif last in DATA_KEYS and isinstance(value, str) and (filters := _filters(node, last)):
        node[place] = {"path": value} | filters
    elif last in SWITCHES and isinstance(value, str) and isinstance(node, dict):
        node[place] = _switched(node.get(place), SUB_KEYS[last], value)
    elif not _names_same_reward(node, last, value):
        node[place] = copy.deepcopy(value)
    return expanded(recipe)


def _parent_of(recipe: dict[str, Any], key: str) -> Any:
    """Find the dictionary or list that holds a dotted key, and make those on the way that are missing."""
    names = key.split(".")
    node: Any = recipe
    for depth, (name, child) in enumerate(itertools.pairwise(names), 1):
        place, parent_key = _place(node, name, key), ".".join(names[:depth])
        if isinstance(node, dict) and node.get(place) is None:
            node[place] = {}
        if isinstance(node[place], str) and POLICY.search(parent_key):
            node[place] = policy(node[place])
        node = node[place]
        if name in DATA_KEYS and child == "sources" and isinstance(node, dict) and "path" in node:
            source = dict(node)
            node.clear()
            node["sources"] = [source]
        if not isinstance(node, dict | list):
            raise UserError(f"{parent_key} is {node}, which has no keys. Set it first", key=key)
    return node


def _switched(keys: Any, sub_key: str, value: str) -> Any:
    """Turn a thing on, and keep the recipe's settings for it, but for a file or a model of another kind."""
    if not isinstance(keys, dict) or value in ("none", "local") or INTERPOLATION.fullmatch(value):
        return value
    stale = () if keys.get(sub_key) == value else ("config", "path")
    return {name: setting for name, setting in keys.items() if name not in stale} | {sub_key: value}


def _filters(node: Any, name: str) -> dict[str, Any]:
    """The filters of a recipe's data, which also hold for a local copy that is given in its place."""
    source = node.get(name)
    return {key: source[key] for key in ("domains", "languages") if isinstance(source, dict) and key in source}


def _names_same_reward(node: Any, name: str, value: Any) -> bool:
    """Whether `value` is the kind that this reward already has, so that it keeps its settings."""
    return name.endswith("reward") and isinstance(node.get(name), dict) and node[name].get("kind") == value


def _place(node: Any, name: str, key: str) -> Any:
    """A part of a dotted key as a dictionary's key or a list's index."""
    if isinstance(node, dict):
        return name
    if not name.isdigit() or int(name) >= len(node):
        raise UserError(f"{name} is not a place in this list of {len(node)}", key=key)
    return int(name)
