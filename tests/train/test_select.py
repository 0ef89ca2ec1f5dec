"""`select`, and the way of its spreadsheet to the raters and back."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import tiny
import voting
from hypothesis import given
from hypothesis import strategies as st

from prefloop.core.errors import UserError
from prefloop.data.readers.vote_sheets import write_sheet
from prefloop.data.records import Group
from prefloop.data.sources import DataConfig

HOSTILE = [
    "=1+1",
    "+SUM(A1)",
    "-2",
    "@cmd",
    "\t=x",
    "'quoted",
    "007",
    "3-4",
    "May 2020",
    "TRUE",
    '["a"]',
    "＝1",
    'a,"b";c\nd',
]
HOSTILE.append('[{"role": "user", "content": "x"}]')
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def read(path):
    return DataConfig.model_validate(str(path)).read()


def filled_in(sheet, to, **dialect):
    return voting.write_csv(to, [row | {"winner": "b", "rater": "ana"} for row in voting.read_csv(sheet)], **dialect)


def test_the_nearest_scores_are_chosen_with_languages_and_prompts_in_turn(run, function_reward):
    rows = [
        {"prompt": f"en {n}", "responses": ["a", "b" * (1 + n), "c" * (30 + n), "a"], "language": "en"}
        for n in range(8)
    ]
    rows += [{"prompt": f"th {n}", "responses": ["a", "b" * (20 + n)], "language": "th"} for n in range(2)]
    votes = tiny.write_rows(Path("votes.jsonl"), [{"prompt": "en 0", "chosen": "b", "rejected": "a"}])
    keys = (
        *function_reward("len(r)"),
        "method=uncertain",
        f"data={tiny.write_rows(Path('pool.jsonl'), rows)}",
        f"labelled={votes}",
    )
    result = run("select", *keys, count=6)
    selected = tiny.read_rows(result.folder / "selected.jsonl")
    gaps = sorted((row["prompt"][0]["content"], row["meta"]["score_gap"]) for row in selected)
    assert gaps == [("en 1", 1), ("en 2", 2), ("en 3", 3), ("en 4", 4), ("th 0", 19), ("th 1", 20)]
    assert [result.summary[key] for key in ("pairs", "identical", "already_labelled")] == [25, 8, 2]
    more = tiny.read_rows(run("select", *keys, count=17).folder / "selected.jsonl")
    assert sorted(Counter(row["id"] for row in more).values()) == [1] * 3 + [2] * 7


def test_a_label_in_the_pool_shows_neither_in_the_order_nor_in_a_column(run):
    rows = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "poor", "chosen_score": 1} for n in range(200)]
    result = run("select", data=tiny.write_rows(Path("pool.jsonl"), rows), method="random")
    sheet = voting.read_csv(result.folder / "selected.csv")
    assert list(sheet[0]) == ["id", "language", "prompt", "response_a", "response_b", "winner", "rater", "check"]
    assert 80 < sum(row["response_a"] == "good" for row in sheet) < 120
    assert "chosen" not in (result.folder / "selected.jsonl").read_text() and "200 rows" in result.summary["note"]


def test_a_policys_samples_are_voted_on_and_trained_on(run, policy, scorer, function_reward):
    prompts = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"Q{n}"} for n in range(3)])
    samples = [{"id": n // 3, "response": "ok" * (n + 1), "finished": n != 0} for n in range(9)]
    keys = (*function_reward("len(r)"), f"data={prompts}", f"samples={tiny.write_rows(Path('s.jsonl'), samples)}")
    result = run("select", *keys, count=4)
    assert [result.summary[key] for key in ("pairs", "selected", "cut_off")] == [7, 4, 1]
    sheet = voting.read_csv(result.folder / "selected.csv")
    voting.write_csv(
        result.folder / "selected.csv",
        [row | {"winner": winner} for row, winner in zip(sheet, ["A", "b ", "Tie", ""], strict=True)],
    )
    summary = run("rm", model=scorer, data=result.folder).summary
    assert [summary[key] for key in ("rows", "pairs", "ties", "unvoted")] == [4, 2, 1, 1]
    with pytest.raises(UserError, match=r"sampling\.max_new_tokens: no prompt has two"):
        run("select", "sampling.max_new_tokens=1", "sampling.n=2", data=prompts, model=policy, method="random")
    with pytest.raises(UserError, match="data: no row has several responses"):
        run("select", data=prompts, method="random")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_cells_stay_text_and_read_back_as_they_were(delimiter):
    chat = [
        {"role": "system", "content": "Be brief."},
        user("Hi"),
        {"role": "assistant", "content": "Hello"},
        user("=2"),
    ]
    calling = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
    pairs = [Group(text, [user(text)], (text, "plain"), language="de") for text in HOSTILE]
    pairs += [
        Group(1, chat, ("", calling), tools=TOOLS),
        Group(2, [user("Go"), *calling, {"role": "tool", "content": "4"}], ("a", "b")),
    ]
    Path("run").mkdir()
    write_sheet(Path("run"), pairs)
    for row in voting.read_csv("run/selected.csv")[: len(HOSTILE)]:
        assert all(row[column][0] == "'" for column in ("id", "prompt", "response_a")) or row["prompt"][0] == "a"
    back = read(filled_in("run/selected.csv", "votes.csv", delimiter=delimiter))
    assert [(row.id, row.prompt, row.responses[::-1], row.tools) for row in back] == [
        (pair.id, pair.prompt, pair.responses, pair.tools) for pair in pairs
    ]
    assert [(row.prompt, row.responses) for row in read("run/selected.jsonl")] == [
        (pair.prompt, pair.responses) for pair in pairs
    ]


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=12), min_size=3, max_size=3
    )
)
def test_any_text_reads_back(texts):
    prompt, a, b = texts[0] + "?", texts[1], texts[2] + "."
    with tempfile.TemporaryDirectory() as name:
        write_sheet(folder := Path(name), [Group(0, [user(prompt)], (a, b))])
        (folder / "selected.jsonl").unlink()
        (row,) = read(filled_in(folder / "selected.csv", folder / "votes.csv"))
    assert (row.prompt, row.responses) == ([user(prompt)], (b, a))


def test_a_text_too_long_for_a_cell_or_changed_in_one_is_restored_or_refused():
    Path("run").mkdir()
    pairs = [Group(0, [user("word " * 20_000)], ("a", "b")), Group(1, [user("Q")], ("1/2", "b"))]
    write_sheet(Path("run"), pairs)
    rows = [row | {"winner": "a"} for row in voting.read_csv("run/selected.csv")]
    assert len(rows[0]["prompt"]) < 32_767
    rows[1]["response_a"] = "2 Jan"
    for row in rows:
        with pytest.raises(UserError, match=r"line 2: its texts are not those.*selected\.jsonl in the same folder"):
            read(voting.write_csv("votes.csv", [row]))
    shutil.copy("run/selected.jsonl", ".")
    assert [(row.prompt, row.responses) for row in read(voting.write_csv("votes.csv", rows))] == [
        (pair.prompt, pair.responses) for pair in pairs
    ]
