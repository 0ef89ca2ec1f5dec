"""Rows of an Arrow table, from Parquet or `datasets`, with the tools and tool calls that they had as JSON.

Arrow gives all objects at one place in a column the same keys and types. One tool's arguments thereby gain every other
tool's, as nulls, and an integer becomes a float if another row has a float there.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

import pyarrow as pa

from ..records import label_key

TOOL_COLUMNS = ("tools", "functions")
# The keys of a JSON schema whose values are of the type that it describes.
INSTANCE_KEYS = ("default", "const", "enum", "examples", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

Schemas = dict[str, Any]
"""The JSON schema of each tool's arguments, by the tool's name."""


def arrow_rows(batches: Iterable[Any], tool_columns: Collection[str] = TOOL_COLUMNS) -> Iterator[dict[str, Any]]:
    """Each row of some record batches or tables. `tool_columns` names, in lower case, those that hold tools.

    Nulls outside tools and arguments stay. The formats take them as no value, and they are part of a run's identity.
    """
    for batch in batches:
        nested = {field.name: field.type for field in batch.schema if field.type.num_fields or _is_json(field.type)}
        tools = [name for name in batch.schema.names if label_key(name) in tool_columns]
        for row in batch.to_pylist():
            schemas: Schemas = {}
            for name in tools:
                row[name] = _as_json(row[name], nested.get(name))
                schemas |= _schemas(row[name])
            request_tools = _tools_of_request(row.get("input"), nested.get("input"))
            schemas |= _schemas(request_tools)
            for name in nested.keys() - tools:
                row[name] = _with_calls_restored(row[name], nested[name], schemas)
            if request_tools:
                row["input"]["tools"] = request_tools
            yield row


def _tools_of_request(request: Any, kind: Any) -> Any:
    """The tools in the `input` of OpenAI's preferences, as they were written, or None."""
    if isinstance(request, dict) and request.get("tools"):
        return _as_json(request["tools"], kind.field("tools").type)
    return None


def _with_calls_restored(value: Any, kind: Any, schemas: Schemas) -> Any:
    """A value with its JSON texts parsed, and with the arguments of any tool call in it as they were written."""
    if _is_json(kind):
        return _parsed(value)
    if isinstance(value, list) and _is_list(kind):
        return [_with_calls_restored(item, kind.value_type, schemas) for item in value]
    if not (isinstance(value, dict) and pa.types.is_struct(kind)):
        return value
    restored = {}
    for field in kind:
        if field.name == "arguments" and isinstance(value.get("name"), str):
            restored[field.name] = _as_json(value[field.name], field.type, schemas.get(value["name"]))
        else:
            restored[field.name] = _with_calls_restored(value[field.name], field.type, schemas)
    return restored


def _as_json(value: Any, kind: Any, schema: Any = None) -> Any:
    """Undo what Arrow did to a value of the type `kind`. Its JSON `schema`, if known, tells more of what it was."""
    schema = schema if isinstance(schema, dict) else {}
    if _is_json(kind):
        return _parsed(value)
    if isinstance(value, float) and value.is_integer() and "integer" in (types := _types(schema)):
        return value if "number" in types else int(value)
    if isinstance(value, date):  # Arrow's reader of JSON takes a text such as "2024-05-01" for a time.
        return (value.date() if isinstance(value, datetime) and value.time() == time() else value).isoformat()
    if isinstance(value, list) and pa.types.is_map(kind):
        return {key: _as_json(item, kind.item_type, _property(schema, key)) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, kind.value_type, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    restored = {}
    for field in kind:
        name, item = field.name, value[field.name]
        if item is None and not _was_written_as_null(field, schema):
            continue
        if name in INSTANCE_KEYS and "integer" in _types(value):  # `value` is itself a schema.
            restored[name] = _as_json(item, field.type, value | {"items": value})
        else:
            restored[name] = _as_json(item, field.type, _property(schema, name))
    return restored


def _was_written_as_null(field: Any, schema: dict[str, Any]) -> bool:
    """Whether a null was in the source, as far as can be told. Any other stands for a key that was absent."""
    if pa.types.is_null(field.type):  # No row has a value here, so the key comes from a null.
        return "properties" not in schema or _property(schema, field.name) is not None
    return field.name in _listed(schema.get("required")) and "null" in _types(_property(schema, field.name))


def _schemas(tools: Any) -> Schemas:
    schemas = {}
    for tool in map(_parsed, _listed(_parsed(tools))):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if isinstance(function, dict):
            schemas[str(function.get("name"))] = _parsed(function.get("parameters"))
    return schemas


def _property(schema: dict[str, Any], name: str) -> Any:
    properties = schema.get("properties")
    return properties.get(name) if isinstance(properties, dict) else None


def _types(schema: Any) -> list[Any]:
    """The names of the types that a JSON schema allows."""
    if not isinstance(schema, dict):
        return []
    options = [schema, *_listed(schema.get("anyOf"))]
    return [name for option in options if isinstance(option, dict) for name in _listed(option.get("type"))]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any) -> Any:
    """The value that a JSON text stands for. Anything else stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _is_json(kind: Any) -> bool:
    return isinstance(kind, pa.JsonType)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)
