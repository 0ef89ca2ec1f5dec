"""Tools and their calls read from Arrow's files as they do from JSON Lines."""

import json
from pathlib import Path

import datasets
import pyarrow.json
import pyarrow.parquet
import pytest
import tiny

from prefloop.data.sources import DataConfig, Source


def row(name, properties, arguments, required=None, **more):
    schema = {"type": "object", "properties": properties, "required": required or list(properties)}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "prompt": [{"role": "user", "content": f"Ask {name}."}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema} | more}],
        "chosen": [{"role": "assistant", "content": "", "tool_calls": [call]}],
        "rejected": [{"role": "assistant", "content": "No idea."}],
    }


TEXT, OPTIONAL = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
CASES = {
    "two tools": [row("tide", {"port": TEXT}, {"port": "Brest"}), row("parcel", {"code": TEXT}, {"code": "7Q"})],
    "nested and absent": [
        row("a", {"to": {"type": "array"}}, {"to": [{"x": 1}, {"y": 2}]}, description="Goes"),
        row("b", {"code": TEXT}, {}),
    ],
    "integers beside floats": [
        row("a", {"n": {"type": "integer", "minimum": 1, "enum": [1, 3]}}, {"n": 3}),
        row("b", {"n": {"type": "number", "minimum": 0.5, "enum": [0.5, 2.0]}}, {"n": 2.0}),
    ],
    "real nulls": [
        row("a", {"unit": OPTIONAL | {"default": None}, "port": TEXT}, {"unit": None, "port": "B"}, ["port"]),
        row("b", {"code": OPTIONAL}, {"code": None}),
        row("b", {"code": OPTIONAL}, {"code": "7Q"}),
    ],
    "dates": [row("a", {"day": TEXT, "at": TEXT}, {"day": "2024-05-01", "at": "2024-05-01T08:30:00"})],
}


def text_of(data):
    """The records as text, in which the order of keys counts, and 3 is not 3.0."""
    return json.dumps([group.to_row() for group in DataConfig.model_validate(data).read()], indent=1)


def in_hub_layout(file):
    Path("hub").mkdir()
    Path(file).rename(f"hub/{file}")
    Path("hub/README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {file}\n---\n")
    return "hub"


@pytest.fixture(autouse=True)
def _a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("case", CASES)
def test_merged_structs_come_apart(case):
    lines = tiny.write_rows(Path("rows.jsonl"), CASES[case])
    saved = datasets.Dataset.from_list(CASES[case])
    saved.to_parquet("rows.parquet")
    saved.save_to_disk("saved")
    pyarrow.parquet.write_table(pyarrow.json.read_json(lines), "converted.parquet")
    for data in ("rows.parquet", "saved", "converted.parquet"):
        assert text_of(data) == text_of(lines)


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.parquet"])
def test_the_hubs_layout_and_a_renamed_column(file):
    expected = text_of(tiny.write_rows(Path("clean.jsonl"), CASES["two tools"]))
    rows = [{"Kit" if name == "tools" else name: value for name, value in row.items()} for row in CASES["two tools"]]
    tiny.write_rows(Path("rows.jsonl"), rows)
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    assert text_of({"path": in_hub_layout(file), "columns": {"tools": "kit"}}) == expected


def test_json_columns_keep_even_what_structs_cannot():
    rows = [
        row("a", {"x": {"default": 1}, "y": TEXT}, {"x": 0.3, "y": None}),
        row("b", {"y": TEXT, "z": TEXT, "x": {"default": None}}, {"z": "", "y": "c", "x": 3}),
    ]
    saved = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert "Json" in str(saved.features["chosen"]) and "Json" in str(saved.features["tools"])
    saved.to_parquet("rows.parquet")
    saved.save_to_disk("saved")
    assert text_of("rows.parquet") == text_of("saved") == text_of(tiny.write_rows(Path("rows.jsonl"), rows))


def test_a_file_whose_tools_were_read_rightly_keeps_its_identity():
    """Runs are recognised by a hash of the rows as pyarrow gives them, with the nulls of messages and other columns."""
    rows = [row("a", {"unit": TEXT | {"default": None}, "n": {"type": "number"}}, {"unit": "C", "n": 2.0})] * 2
    rows = [rows[0] | {"note": {"a": 1}}, rows[1] | {"note": {"b": 2}, "rejected": rows[1]["chosen"]}]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    padded = pyarrow.parquet.read_table("rows.parquet").to_pylist()
    assert padded[0]["rejected"][0]["tool_calls"] is None
    as_pyarrow_gives = tiny.write_rows(Path("rows.jsonl"), padded)
    assert Source(path="rows.parquet").identity() == Source(path=as_pyarrow_gives).identity()
