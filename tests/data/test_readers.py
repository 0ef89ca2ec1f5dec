import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from prefloop.core.errors import UserError
from prefloop.data.readers.recognition import to_group
from prefloop.data.readers.samples import read_samples
from prefloop.data.records import Group, clusters
from prefloop.data.sources import DataConfig
from prefloop.data.text.style_features import style_features

SYSTEM, USER, ANSWER = ({"role": role, "content": role} for role in ("system", "user", "assistant"))
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def read(value):
    return list(DataConfig.model_validate(value).read())


def read_rows(*rows):
    return read(tiny.write_rows(Path("rows.jsonl"), rows))


def asked(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(("preference", "responses"), [(-3, ("one", "two")), (2, ("two", "one")), (0, ("one", "two"))])
def test_helpsteer3_prefers_response_1_when_negative(preference, responses):
    context = [SYSTEM, USER, ANSWER, USER]
    row = {"domain": "stem", "language": "korean", "context": context, "response1": "one", "response2": "two"}
    expected = Group(0, context, responses, abs(preference), "korean", None, {"domain": "stem"})
    assert read_rows(row | {"overall_preference": preference}) == [expected]


def test_only_longbench_takes_its_id_from_the_column_with_an_underscore():
    rows = [{"_id": "a1", "context": "Doc", "input": "Why?"}], [{"_id": {"$oid": "a1"}, "prompt": "Why?"}]
    assert [read_rows(*file_rows)[0].id for file_rows in rows] == ["a1", 0]


def test_longrewards_three_files():
    prompt = {"idx": 11, "context": "Doc", "query": "Why?"}
    (sft,) = read(tiny.write_rows(Path("sft.jsonl"), [prompt | {"answer": "So."}]))
    assert (sft.id, sft.prompt, sft.responses) == (11, asked("Doc\n\nWhy?"), ("So.",))
    assert sft.document_and_query() == ("Doc", "Why?")

    samples = tiny.write_rows(Path("samples.jsonl"), [{"idx": f"11-{n}", "query": "Why?", "answer": n} for n in "ab"])
    assert [(g.id, g.prompt, g.responses) for g in read(samples)] == [(f"11-{n}", sft.prompt, (n,)) for n in "ab"]
    assert [sample.text for sample in read_samples([sft], samples)[0][0]] == ["a", "b"]
    as_float = tiny.write_rows(Path("floats.jsonl"), [{"id": 11.0, "response": "a", "finished": "false"}])
    assert [(sample.text, sample.finished) for sample in read_samples([sft], as_float)[0][0]] == [("a", False)]
    with pytest.raises(UserError, match="holds no rows"):
        read_samples([sft], tiny.write_rows(Path("empty.jsonl"), []))
    Path("sft.jsonl").unlink()
    with pytest.raises(UserError, match=r"line 1: this sample has no `context`"):
        read(samples)

    pair, unpaired = read_rows(*(prompt | {"win_response": w, "lose_response": "none"} for w in ("yes", "none")))
    assert (pair.responses, pair.strength, unpaired.responses, unpaired.strength) == (("yes", "none"), 1, (), None)


def test_m_rewardbench_and_its_translations_cluster():
    rows = [
        PAIR | {"id": i, "language": code, "prompt": f"{code}{i}", "source": "hep-go"} for code in "ab" for i in (7, 8)
    ]
    groups = read_rows(*rows, PAIR | {"id": 9, "prompt": "b8"})
    assert groups[0] == Group(7, asked("a7"), ("good", "bad"), 1, "a", None, {"source": "hep-go"})
    assert clusters(groups) == [0, 1, 0, 1, 1]


def test_conversations_that_repeat_their_prompt():
    other = {"role": "assistant", "content": "other"}
    whole = {"chosen": [SYSTEM, USER, ANSWER], "rejected": [SYSTEM, USER, other]}
    for group in read_rows(whole, whole | {"prompt": "user"}):
        assert (group.prompt, group.responses) == ([SYSTEM, USER], ("assistant", "other"))


def test_prompts_alone_and_messages():
    assert read_rows({"system": "system", "prompt": "user"})[0].prompt == [SYSTEM, USER]
    assert read_rows({"prompt": "Q", "gold": 4}) == [Group(0, asked("Q"), meta={"gold": 4})]
    answered, open_ended = read_rows({"messages": [USER, ANSWER, USER, ANSWER]}, {"messages": [SYSTEM, USER]})
    assert (answered.prompt, answered.responses) == ([USER, ANSWER, USER], ("assistant",))
    assert (open_ended.prompt, open_ended.responses) == ([SYSTEM, USER], ())


def test_tool_calls_in_openais_form():
    call = CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chosen = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    (group,) = read_rows(PAIR | {"chosen": chosen, "tools": json.dumps(TOOLS)})
    assert group.responses == ([{"role": "assistant", "content": "", "tool_calls": [CALL]}], "bad")
    assert group.tools == TOOLS
    assert read_rows(group.to_row()) == [group]


@given(
    st.text(min_size=1).filter(str.strip), st.lists(st.text(), max_size=3), st.floats(0, 3), st.integers() | st.text()
)
def test_a_written_record_reads_back_the_same(prompt, responses, strength, identifier):
    strength = strength if len(responses) == 2 else None
    group = Group(identifier, asked(prompt), tuple(responses), strength, "tha", None, {"query": "q", "Other": [1]})
    assert to_group(json.loads(json.dumps(group.to_row())), 0) == group


def test_thumbs_margins_and_sampled_ids_read_back():
    disliked = Group(0, asked("Q"), ("a",), liked=False, sampled_ids=([5, 0],))
    pair = Group(1, asked("Q"), ("a", "b"), 1, margin=3, sampled_ids=([5], [6, 7]))
    for group in (disliked, pair):
        assert read_rows(group.to_row()) == [group]
        assert group.with_responses(["c"]) == Group(group.id, asked("Q"), ["c"])
    with pytest.raises(UserError, match="line 1: sampled_ids"):
        read_rows(PAIR | {"sampled_ids": [[-1]]})
    samples = [{"id": 1, "response": "a", "sampled_ids": [5, 6]}, {"id": 1, "response": "b"}]
    (found,), _ = read_samples([pair], tiny.write_rows(Path("samples.jsonl"), samples))
    assert [sample.ids for sample in found] == [[5, 6], None]


LINES = [json.dumps(PAIR | {"strength": n, "chosen": "好\u2028NA"}, ensure_ascii=False) for n in (1, 2)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ("\ufeff" + "\r\n".join(LINES)).encode()),
        ("A.JSONL", ("\n \n" + "\n\n".join(LINES) + "\n\n").encode()),
        ("a.jsonl", "\n".join(LINES).replace('"chosen"', '" Chosen"').replace(": 2", ': "2"').encode()),
        ("a.json", "\n".join(LINES).encode()),
        ("a.json", ("\ufeff" + json.dumps(list(map(json.loads, LINES)), indent=2)).encode()),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode(), mtime=0)),
    ],
    ids=["bom-crlf", "blank-lines", "case-and-quoted-number", "lines-in-json", "array", "gzip"],
)
def test_files_as_they_are_really_saved(name, content):
    Path(name).write_bytes(content)
    assert read(name) == [Group(i, asked("Q"), ("好\u2028NA", "bad"), i + 1) for i in (0, 1)]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        ('{"prompt": "Q", "chosen": "a"}', "rejected: is required"),
        ('{"prompt": "Q", "chosen": null, "rejected": "b"}', "chosen: must be text"),
        (
            '{"prompt": "Q", "chosen": [{"role": "assistant", "content": "a"}, "b"], "rejected": "b"}',
            "chosen: must be text, or a list of messages",
        ),
        ('{"prompt": " ", "chosen": "a", "rejected": "b"}', "the prompt is empty"),
        ('{"prompt": "Q\\ud83d", "chosen": "a", "rejected": "b"}', "prompt: .*surrogate"),
        ('{"prompt": [{"role": "bot", "content": "Q"}], "chosen": "a", "rejected": "b"}', "prompt: .*`role`"),
        ('{"prompt": [{"role": "assistant", "content": "Q"}], "chosen": "a", "rejected": "b"}', "the prompt must end"),
        ('{"prompt": "Q", "chosen": "a", "rejected": "b", "strength": NaN}', "strength"),
        ('{"prompt": "Q", "chosen": "a", "rejected": "b", "note": "\\ud83d"}', ".*surrogate"),
        ('{"prompt": "Q", "chosen": "a", "rejected": "b", "context": "Doc"}', "`context` would not reach the model"),
        ('{"prompt": "Q"}', "its columns are of another format"),
        ('{"text": "Q"}', "the columns text match no known format"),
        ('{"prompt": "Q", "cho', "is not one JSON object"),
        ("7", "is not a JSON object"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(second_line, cause):
    Path("rows.jsonl").write_text(f"{json.dumps(PAIR)}\n\n{second_line}\n")
    with pytest.raises(UserError, match=f"rows.jsonl, line 3: {cause}"):
        read("rows.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"\n", "holds no rows"),
        ("a.jsonl", json.dumps(PAIR).encode("utf-16"), "is not UTF-8"),
        ("a.xlsx", b"PK", "cannot be read as an Excel workbook"),
        ("a.ods", b"PK", "Save it as .xlsx"),
        ("a.csv.gz", b"prompt\nQ", "Not a gzipped file"),
        ("a.csv", b"Frage,Besser\nQ,A", "data.columns.prompt=Frage"),
        ("a.csv", b"prompt,id,id\nQ,1,2", "two columns named id"),
        ("a.tsv", b'prompt\tid\n"Q" he said\t1', "line 2: .* must be in quotes"),
        ("a.json", b"[" * 10**5, "nested more than 64"),
        ("a.parquet", b"text", "Parquet"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read(name)


def test_a_folder_with_several_splits_needs_one_named():
    Path("set").mkdir()
    for name, count in {"train-0": 2, "train-1": 1, "validation": 1}.items():
        tiny.write_rows(Path(f"set/{name}.jsonl"), [PAIR] * count)
    with pytest.raises(UserError, match="Set `split` to one of train, validation"):
        read("set")
    sources = [{"path": "set", "split": "train"}, {"path": "set", "split": "train", "limit": 1}]
    assert [group.id for group in read({"sources": sources})] == [0, 1, 2, 3]


def test_a_data_set_in_the_hubs_layout():
    Path("hub/preference").mkdir(parents=True)
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    context = [USER, call, {"role": "tool", "content": "rain"}]
    for split, preference in {"train": -1, "validation": 2}.items():
        row = {"context": context, "response1": "one", "response2": "two", "overall_preference": preference}
        pq.write_table(pa.Table.from_pylist([row]), f"hub/preference/{split}.parquet")
    files = "".join(f"  - {{split: {name}, path: preference/{name}.parquet}}\n" for name in ("train", "validation"))
    Path("hub/README.md").write_text(f"---\nconfigs:\n- config_name: preference\n  data_files:\n{files}---\n")
    expected = [Group(0, context, ("two", "one"), 2)]
    assert read({"path": "hub", "config": "preference", "split": "validation"}) == expected
    assert read("hub/preference/validation.parquet") == expected
    with pytest.raises(UserError, match="has several splits"):
        read({"path": "hub", "config": "preference"})
    with pytest.raises(UserError, match="'edit' not found"):
        read({"path": "hub", "config": "edit"})


def test_inspect_counts_every_row(run):
    flipped = PAIR | {"chosen": "bad", "rejected": "good"}
    rows = [PAIR, PAIR, flipped, PAIR | {"strength": 0}, flipped | {"strength": 0}, PAIR | {"chosen": "very good"}]
    result = run("inspect", data=tiny.write_rows(Path("rows.jsonl"), rows))
    assert [result.summary[key] for key in ("rows", "pairs", "ties", "duplicates")] == [6, 4, 2, 2]
    assert result.summary["longer_wins"]["value"] == 0.25
    assert read(str(result.folder)) == read("rows.jsonl")


def test_inspect_on_real_preferences(run, real_data):
    summary = run("inspect", "data.split=validation", data=real_data / "preferences").summary
    assert summary["languages"] == {"english": 155, "chinese": 187 + 97, "german": 88}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Title\n\nSome **bold** text\n\n- one\n- two\n  - __three__", (7, 1, 2, 3)),
        ("```\n# no **style** here\n- none\n```\n`**code**`", (5, 0, 0, 0)),
        ("我喜欢学习", (3, 0, 0, 0)),
        ("ฉันกินข้าว", (3, 0, 0, 0)),
        ("", (0, 0, 0, 0)),
    ],
)
def test_style_features(text, expected):
    assert tuple(style_features(text)[name] for name in ("length", "headings", "bold", "lists")) == expected
