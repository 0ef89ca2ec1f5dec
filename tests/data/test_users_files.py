"""Files as people save them, and the formats of other projects."""

import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pandas
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prefloop.core import bad_rows
from prefloop.core.errors import UserError
from prefloop.data.readers import rows as reading
from prefloop.data.readers.documents import Documents, DocumentsConfig
from prefloop.data.sources import DataConfig
from prefloop.data.text.language_names import language_key

ROWS = [
    {
        "id": 7,
        "prompt": 'Say "a, b; c"\nin two lines',
        "chosen": "NA",
        "rejected": "null",
        "strength": 2,
        "language": "en",
    },
    {"id": 8, "prompt": "二加二是多少？", "chosen": "4", "rejected": "=1+1", "strength": 1, "language": "zh"},
    {"id": "009", "prompt": "[1, 2] or {}?", "chosen": " 007 ", "rejected": "", "strength": 0, "language": "en"},
]
USER, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Q"), *[("assistant", t) for t in ("yes", "no")]]
)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows)


def records(data):
    return [group.to_row() for group in DataConfig.model_validate(data).read()]


def records_of(rows):
    return records(tiny.write_rows(Path("rows.jsonl"), rows))


TEXT_ROWS = [row | {"id": str(row["id"])} for row in ROWS]
VARIANTS = {
    "plain.csv": table(),
    "bom and crlf.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.CSV": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "capitals.csv": table(header=["ID", " Prompt", "CHOSEN ", "Rejected", "Strength", "Language"]),
    "title.csv": "sep=;\nOur prompt study;;;;;\n\n" + table(delimiter=";"),
    "blank lines.csv": "\n" + table(lineterminator="\n\n,,,,,\n"),
    "spare columns.csv": table(lineterminator=",,\n"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "packed.csv.gz": table(),
    "bom and crlf.jsonl": "\ufeff" + lines().replace("\n", "\r\n\r\n"),
    "capitals.jsonl": lines([{name.upper(): value for name, value in row.items()} for row in ROWS]),
    "numbers as strings.jsonl": lines([row | {"strength": str(row["strength"])} for row in ROWS]),
    "packed.jsonl.gz": lines(),
    "array.json": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_records(run, name):
    content = VARIANTS[name].encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    clean = run("inspect", data=tiny.write_rows(Path("clean.jsonl"), ROWS), out="clean").folder / "records.jsonl"
    assert (run("inspect", data=name, out="variant").folder / "records.jsonl").read_text() == clean.read_text()
    assert [(row["chosen"], row["rejected"]) for row in tiny.read_rows(clean)] == [
        (row["chosen"], row["rejected"]) for row in ROWS
    ]


def test_parquet_and_save_to_disk_give_them_too():
    saved = datasets.Dataset.from_list(TEXT_ROWS)
    saved.to_parquet("rows.parquet")
    saved.with_format("numpy").save_to_disk("one")
    datasets.DatasetDict(train=saved, test=saved.select([0])).save_to_disk("both")
    for data in ("rows.parquet", "one", {"path": "both", "split": "train"}):
        assert records(data) == records_of(TEXT_ROWS)
    with pytest.raises(UserError, match="Set `split` to one of train, test"):
        records("both")


CELLS = st.text(st.sampled_from("ab1. ,;\t|\"'\n[]{}=语"), max_size=12)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_any_text_survives_a_table(cells, separator, quoted):
    rows = [
        {"prompt": f"{prompt}?", "chosen": f"{chosen}.", "rejected": rejected} for prompt, chosen, rejected in cells
    ]
    Path("any.csv").write_text(table(rows, delimiter=separator, quoting=int(quoted)), encoding="utf-8")
    assert [(row["prompt"][0]["content"], row["chosen"], row["rejected"]) for row in records("any.csv")] == [
        tuple(row.values()) for row in rows
    ]


def test_lists_in_cells_as_pandas_and_json_write_them():
    rows = [{"prompt": [USER, YES, USER], "responses": ["it's", "b"], "ranks": [2, 1]}]
    pandas.DataFrame(rows).to_csv("pandas.csv", index=False)
    Path("json.csv").write_text(table([{name: json.dumps(value) for name, value in rows[0].items()}]))
    assert records("pandas.csv") == records("json.csv") == records_of(rows)


def test_texts_as_numpy_prints_them_are_not_joined():
    datasets.Dataset.from_list([{"prompt": "Q", "responses": ["a", "b" * 90]}]).to_pandas().to_csv("numpy.csv")
    with pytest.raises(UserError, match="line 2: responses: has texts with no comma"):
        records("numpy.csv")


def test_a_table_inside_a_cell_is_not_the_header():
    rows = [{"prompt": "Q", "response": "Here:\n| id | question | answer |\n| 1 | a | b |"}]
    Path("inner.csv").write_text(table(rows))
    assert records("inner.csv") == records_of(rows)


def test_columns_maps_other_names(run):
    Path("own.csv").write_text("Study\nFrage;Better answer (1);Worse;Chosen\nQ;yes;no;by Ada\n")
    names = ["data.columns.prompt=frage", "data.columns.chosen=Better answer (1)", "data.columns.rejected=Worse"]
    (row,) = tiny.read_rows(run("inspect", *names, data="own.csv").folder / "records.jsonl")
    assert (row["prompt"], row["chosen"], row["rejected"], row["meta"]) == (
        [USER],
        "yes",
        "no",
        {"original Chosen": "by Ada"},
    )
    with pytest.raises(UserError, match=r"line 3: has no column Bad, which `columns` names\. It has Frage, Better"):
        run("inspect", *names, "data.columns.rejected=Bad", data="own.csv")


@pytest.mark.parametrize("names", [[], ["data.columns.prompt=Question"]])
def test_wrong_columns_are_not_to_be_skipped(run, names):
    with pytest.raises(UserError, match=r"^data\.path: rows.jsonl, line 1: .*columns") as caught:
        run("inspect", *names, data=tiny.write_rows(Path("rows.jsonl"), [{"Frage": "Q"}]))
    assert "on_bad_row" not in str(caught.value)


def said(who, text):
    return {"from": who, "value": text}


HH = "\n\nHuman: Q\n\nAssistant: yes\n\nHuman: Q\n\nAssistant: "
SIDES = {"prompt": "Q", "response_a": "no", "response_b": "yes"}
PAIR = {"prompt": [USER], "chosen": "yes", "rejected": "no", "strength": 1}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, PAIR),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, PAIR),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            {"prompt": [USER | {"content": "The sky is"}], "chosen": " blue.", "rejected": " black."},
        ),
        ({"chosen": "天空的颜色是蓝色", "rejected": "天空的颜色是绿色"}, {"chosen": "蓝色", "rejected": "绿色"}),
        ({"chosen": HH + "yes", "rejected": HH + "no"}, PAIR | {"prompt": [USER, YES, USER]}),
        ({"chosen": HH + "yes it is", "rejected": HH.rstrip()}, {"chosen": "yes it is", "rejected": ""}),
        (
            {"prompt": "Q", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES], "score_chosen": 8},
            PAIR,
        ),
        (
            {
                "instruction": "Q",
                "completions": [
                    {"response": "no", "overall_score": 9, "fine-grained_score": 1.5},
                    {"response": "yes", "fine-grained_score": 4},
                ],
            },
            {"prompt": [USER], "responses": ["no", "yes"], "meta": {"scores": [1.5, 4]}},
        ),
        ({"Conversations": [said("human", "Q"), said("gpt", "yes")]}, {"prompt": [USER], "responses": ["yes"]}),
        ({"conversations": [said("human", "Q")], "chosen": said("gpt", "yes"), "rejected": said("gpt", "no")}, PAIR),
        ({"conversation_a": [USER, YES], "conversation_b": [USER, NO], "winner": "model_a"}, PAIR),
        (SIDES | {"Winner": " B"}, PAIR),
        (SIDES | {"model_a": "x", "model_b": "y", "winner": "y"}, PAIR),
        (SIDES | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}, PAIR),
        ({"prompt": '["Q"]', "response_a": '["no"]', "response_b": '["y\\u0065s"]', "winner": "b"}, PAIR),
        ({"prompt": "Q", "response_a": '["no"]', "response_b": '["yes"]', "winner": "b"}, {"chosen": '["yes"]'}),
        (SIDES | {"winner": "tie (bothbad)"}, {"strength": 0}),
        ({"question": "Q", "response_A": "yes", "response_B": "no", "winner": "a"}, PAIR),
        ({"Question": "Q", "chosen": "It is so.", "rejected": "It is not."}, {"prompt": [USER], "chosen": "It is so."}),
        ({"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"}, PAIR),
        ({"question": "Why so?", "chosen": "Why so? Yes", "rejected": "Why so? No"}, {"chosen": " Yes"}),
        ({"prompt": "Q", "completion": "yes"}, {"responses": ["yes"]}),
        ({"prompt": "Q", "completion": "no", "label": False}, {"responses": ["no"], "label": False}),
    ],
)
def test_formats_of_other_projects(row, expected):
    (record,) = records_of([row])
    assert {name: record[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (SIDES | {"winner": 1}, "must be model_a, model_b or tie"),
        (SIDES | {"winner_model_a": 1, "winner_model_b": 1}, "just one of"),
        (
            {"conversation_a": [USER, YES, USER, YES], "conversation_b": [USER, NO, USER, NO], "winner": "a"},
            "two sides are",
        ),
        (
            {"chosen": "\n\nHuman: A\n\nAssistant: x", "rejected": "\n\nHuman: B\n\nAssistant: x"},
            "differ before the last",
        ),
        ({"prompt": '["Q", "R"]', "response_a": '["a", "b"]', "response_b": '["c", "d"]', "winner": "a"}, "two sides"),
        (
            {"prompt": '["Q"]', "response_a": "[null]", "response_b": '["c"]', "winner": "a"},
            "response_a: has a",
        ),
        ({"question": "Q", "input": "R", "chosen": "It is so.", "rejected": "It is not."}, "Say which column"),
        ({"chosen": "The cat", "rejected": "The dog"}, "no `prompt`"),
        ({"conversations": [said("function_call", "{}")]}, "no function name"),
    ],
)
def test_what_is_ambiguous_is_named(row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        records_of([row])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"data": ROWS}, indent=2), "a JSON object over several lines"),
        ("\r\n".join(json.dumps(row, indent=2).replace("\n", "\r\n") for row in ROWS), "over several lines"),
        (pandas.DataFrame(ROWS).to_json(), "orient='records'"),
        (json.dumps(ROWS)[:-1] + ",]", "is not valid JSON.*line 1"),
    ],
    ids=["wrapped", "indented", "by_column", "trailing_comma"],
)
def test_json_of_another_shape_is_named_and_skipping_is_not_advised(text, cause):
    Path("rows.json").write_text(text, newline="")
    with pytest.raises(UserError, match=cause) as error:
        records("rows.json")
    assert "on_bad_row" not in str(error.value)


def test_votes_under_unknown_names_get_advice_that_works(run, policy):
    Path("votes.csv").write_text("Prompt,Left,Right,Preferred\nTwo and two?,5,4,B\n")
    advice = "columns Left, Right, Preferred were not taken as responses"
    assert advice in run("inspect", data="votes.csv").summary["note"]
    with pytest.raises(UserError, match=advice):
        run("rm", model=policy, data="votes.csv")
    names = {"response_a": "Left", "response_b": "Right", "winner": "Preferred"}
    result = run("inspect", *(f"data.columns.{ours}={theirs}" for ours, theirs in names.items()), data="votes.csv")
    assert "note" not in result.summary
    assert tiny.read_rows(result.folder / "records.jsonl")[0]["chosen"] == "4"
    longbench = [{"context": "A report.", "input": "Why?", "answers": ["So."], "dataset": "qasper", "_id": "a"}]
    assert "note" not in run("inspect", data=tiny.write_rows(Path("longbench.jsonl"), longbench)).summary


def test_bad_rows_stop_a_run_or_are_set_aside(run):
    good = tiny.preference_rows(6)
    bad = ["{not json\n", lines([good[0] | {"chosen": "\ud83d"}]), "[" * 80 + "]" * 80 + "\n", '{"prompt": "Q"}\n']
    Path("rows.jsonl").write_text(lines(good[:3]) + "".join(bad) + lines(good[3:]))
    with pytest.raises(UserError, match=r"rows.jsonl, line 4: is not one JSON object .* on_bad_row=skip"):
        run("inspect", data="rows.jsonl")
    result = run("inspect", data="rows.jsonl", on_bad_row="skip")
    assert (result.summary["rows"], result.summary["bad_rows"]) == (6, 4)
    assert tiny.read_rows(result.folder / "records.jsonl") == records(tiny.write_rows(Path("good.jsonl"), good))
    skipped = tiny.read_rows(result.folder / "bad_rows.jsonl")
    assert [row["where"] for row in skipped] == [f"rows.jsonl, line {number}" for number in (4, 5, 6, 7)]
    assert [skipped[0]["row"], skipped[1]["row"]["chosen"], skipped[3]["row"]] == [
        "{not json",
        "\ud83d",
        {"prompt": "Q"},
    ]
    assert "4 rows skipped as unreadable" in (result.folder / "report.html").read_text()


def test_a_tables_bad_rows_are_named_by_their_first_line(run):
    Path("t.csv").write_text('prompt,chosen,rejected\n"a\nb",c,d\ne,f, g,h\nQ,yes\nTotal,,\n' + "i,j,k\n" * 2)
    skipped = tiny.read_rows(run("inspect", data="t.csv", on_bad_row="skip").folder / "bad_rows.jsonl")
    assert [(row["where"], row["cause"][:22]) for row in skipped] == [
        ("t.csv, line 4", "has 4 cells, and the h"),
        ("t.csv, line 5", "has 2 cells, and the h"),
        ("t.csv, line 6", "chosen and rejected ar"),
    ]


def test_a_file_that_is_mostly_bad_is_not_skipped_through(run):
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Q"}, *tiny.preference_rows()])
    with pytest.raises(UserError, match=r"8 of its 9 rows are bad.*another format"):
        run("inspect", data=data, on_bad_row="skip")


def test_each_source_answers_for_its_own_bad_rows(run, monkeypatch):
    Path("rows").mkdir()
    Path("rows/train.jsonl").write_text(lines(tiny.preference_rows(10)) + "{\n" * 3)
    Path("rows/test.jsonl").write_text(lines([PAIR]))
    keys = ["data=rows", "data.split=train", "eval_data=rows", "eval_data.split=test", "on_bad_row=skip"]
    assert run("inspect", *keys).summary["bad_rows"] == 3
    Path("rows/test.jsonl").write_text(lines([PAIR]) + "{\n" * 2)
    monkeypatch.chdir("rows")
    with pytest.raises(UserError, match="2 of its 3 rows are bad"):
        run("inspect", "data=.", "data.split=test", "on_bad_row=skip")


def test_samples_and_documents_skip_their_bad_rows_too(run, function_reward):
    data = tiny.write_rows(Path("prompts.jsonl"), [{"id": 1, "prompt": "Q"}])
    samples = [{"id": 1, "response": "a"}, {"id": 2, "response": "b"}, {"id": 1, "response": "cc"}]
    keys = {"data": data, "samples": tiny.write_rows(Path("samples.jsonl"), samples), "on_bad_row": "skip"}
    summary = run("pairs", *function_reward("len(r)"), **keys).summary
    assert (summary["pairs"], summary["bad_rows"]) == (1, 1)
    Path("reports.csv").write_text("Title,Body\nA,Some text\nB\n")
    with bad_rows.handled("skip"):
        texts = Documents(DocumentsConfig(path="reports.csv", columns={"text": "body"})).texts
        assert ([document["text"] for document in texts], len(bad_rows.so_far())) == (["Some text"], 1)


def test_rows_past_the_limits_are_refused_before_they_are_read(monkeypatch):
    with gzip.open("endless.jsonl.gz", "wb", 1) as stream:
        stream.write(b"a" * (reading.LARGEST_ROW + 10**6))
    with Path("endless.jsonl.gz").open("r+b") as stream:  # Reading to the end would give another error.
        stream.truncate(stream.seek(0, 2) - 20)
    with pytest.raises(UserError, match="line 1 has more than 64,000,000 characters"):
        records("endless.jsonl.gz")
    deep = json.loads("[" * 70 + "]" * 70)
    with pytest.raises(UserError, match="line 1: is nested more than 64"):
        records_of([PAIR | {"notes": deep}])
    monkeypatch.setattr(reading, "LARGEST_ROW", 100)
    Path("array.json").write_text(json.dumps([PAIR | {"chosen": "a" * 101}]))
    with pytest.raises(UserError, match="row 1: has more than"):
        records("array.json")


def test_names_and_codes_of_a_language_meet():
    alike = [
        ["Chinese", "zh", "zho_Hans", "zh-CN", "中文", "Simplified Chinese"],
        ["zho_Hant", "zh-TW", "Traditional Chinese"],
        ["Korean", "kor_Hang", "KO"],
        ["arb_Arab", "Arabic", "ar"],
        ["German", "Deutsch", "ger", "deu_Latn"],
        ["english", "en", "eng_Latn"],
        *([label] for label in ("und", "java", "JavaScript", "python", "c", "English to German", "en-GB")),
    ]
    keys = [set(map(language_key, labels)) for labels in alike]
    assert list(map(len, keys)) == [1] * len(alike) == [keys.count(key) for key in keys]
    data = tiny.write_rows(
        Path("a.jsonl"), [PAIR | {"language": label} for label in ("zh", "Chinese", "zh", "zho_Hant")]
    )
    assert [row["language"] for row in records(data)] == ["zh", "zh", "zh", "zho_Hant"]
    assert len(records({"path": data, "languages": "zho_Hans"})) == 3


@pytest.mark.parametrize(
    ("name", "taken"),
    [("English", ["en-GB", "en-US"]), ("en-US", ["en-US"]), ("Spanish", ["es-MX"]), ("zh", ["zh-SG"]), ("go", ["Go"])],
)
def test_a_language_covers_its_regions(name, taken):
    rows = [PAIR | {"language": label} for label in ("en-GB", "en-US", "es-MX", "zh-SG", "zh-HK", "Go")]
    data = {"path": tiny.write_rows(Path("a.jsonl"), rows), "languages": name}
    assert [row["language"] for row in records(data)] == taken


def test_a_decimal_comma_is_read_in_the_columns_of_numbers():
    Path("pairs.csv").write_text("prompt;chosen;rejected;Strength;margin;note\n1,5;2,5;b; 0,125;2,50;3,5\n")
    assert records("pairs.csv") == records_of(
        [{"prompt": "1,5", "chosen": "2,5", "rejected": "b", "strength": 0.125, "margin": 2.5, "note": "3,5"}]
    )
    assert records_of([PAIR | {"strength": "1,5"}])[0]["strength"] == 1.5
    for scores in ("[1,5; -2]", "1,5;-2,0", '["1,5", -2]'):
        Path("lists.csv").write_text(table([{"prompt": "Q", "responses": '["a", "b"]', "scores": scores}]))
        assert records("lists.csv")[0]["meta"]["scores"] == [1.5, -2]
    with pytest.raises(UserError, match=r"line 1: strength: 1,250 may be 1\.250 or 1250"):
        records_of([PAIR | {"strength": "1,250"}])
