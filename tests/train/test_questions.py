import os
import re
from pathlib import Path

import pytest
import tiny
from matplotlib.figure import Figure
from server import chat_server

from prefloop.core.errors import UserError
from prefloop.core.files import digest
from prefloop.train.questioning.writing import TASKS

LONG = " ".join(f"Sentence number {n} is here." for n in range(60))


def writer(request):
    document, asked = request["messages"][0]["content"].split("</document>\n\n")
    if "mute" in document:
        return "It begins", "length"
    if asked.startswith("Answer"):
        return "<think>Hm.</think>The answer to " + re.search("<query>(.*)</query>", asked)[1]
    return f"Question {digest([document, asked])[:6]}?"


def pdf(path, text):
    figure = Figure()
    figure.text(0.1, 0.5, text)
    figure.savefig(path)


@pytest.fixture
def folder():
    Path("docs/inner").mkdir(parents=True)
    Path("docs/a.TXT").write_text("灯塔建于1903年。\nIt has </document> in it.", encoding="utf-8-sig", newline="\r\n")
    Path("docs/copy.md").write_text("灯塔建于1903年。\nIt has </document> in it.\n", encoding="utf-8")
    Path("docs/inner/long.md").write_text(LONG)
    pdf("docs/report.pdf", "The ferry leaves at six.")
    for name, text in {"empty.txt": " \n", "mute.txt": "mute", "sheet.xlsx": "?", ".hidden.txt": "?"}.items():
        Path("docs", name).write_text(text)
    return "docs"


@pytest.fixture
def questions(run):
    with chat_server(writer) as (url, requests):
        yield lambda **keys: (run("questions", f"writer.url={url}", "writer.model=w", **keys), requests)


def test_each_document_becomes_prompts_or_is_accounted_for(questions, folder, run):
    result, _ = questions(data=folder, per_document=2, max_document_tokens=150)
    rows = tiny.read_rows(result.folder / "prompts.jsonl")
    contexts = {(row["document"], row["part"]): row["context"] for row in rows}
    assert contexts.pop(("a.TXT", 0)) == "灯塔建于1903年。\nIt has </document> in it."
    assert contexts.pop(("report.pdf", 0)) == "The ferry leaves at six."
    assert "".join(contexts.values()) == LONG and [len(part) > 400 for part in contexts.values()] == [True] * 3
    assert [row["idx"] for row in rows] == list(range(10)) and len({row["query"] for row in rows}) == 10
    assert all(row["answer"] == f"The answer to {row['query']}" for row in rows)
    assert {row["task"] for row in rows} == TASKS.keys()
    skipped = {row["document"]: row["reason"] for row in tiny.read_rows(result.folder / "skipped.jsonl")}
    assert skipped == {
        "sheet.xlsx": "of_another_type",
        "copy.md": "duplicate",
        "empty.txt": "too_short",
        "mute.txt": "unwritten",
    }
    assert re.search("Files with .xlsx are not read.*max_document_tokens", result.summary["note"])
    assert run("inspect", data=result.folder).summary["rows"] == 10


def test_unreadable_files_are_all_named_before_any_call(questions, folder):
    Path("docs/latin.txt").write_bytes("Größe".encode("cp1252"))
    Path("docs/wide.txt").write_bytes("Size".encode("utf-16-le"))
    Path("docs/broken.pdf").write_bytes(Path("docs/report.pdf").read_bytes()[:300])
    pdf("docs/scan.pdf", "")
    causes = "broken.pdf: cannot be read.*latin.txt: is not UTF-8.*scan.pdf: is a PDF without text.*wide.txt: is not"
    for dry_run in (True, False):
        with pytest.raises(UserError, match=re.compile(causes, re.DOTALL)):
            questions(data=folder, out="out", dry_run=dry_run)
    result, requests = questions(data=folder, out="out", **{"data.skip_unreadable": True})
    assert (result.summary["skipped"]["unreadable"], len(requests)) == (4, 3 * 2 + 3)


def test_rows_of_a_data_file_are_documents_too_and_a_dry_run_counts_their_calls(questions):
    data = tiny.write_rows(Path("rows.jsonl"), [{"context": f"Document {n}."} for n in range(3)])
    forecast = questions(data=data, per_document=2, dry_run=True)[0].summary["forecast"]["writer"]
    result, requests = questions(data=data, per_document=2)
    assert forecast["calls"]["value"] == len(requests) == 2 * result.summary["prompts"] == 12


def test_a_document_just_under_a_multiple_of_the_limit_gets_no_tiny_part(questions):
    Path("docs").mkdir()
    for count in range(55, 61):  # Each sentence has 6 tokens.
        name = os.fsdecode(b"docs/gr\xf6\xdfe%d.txt" % count)
        Path(name).write_text(" ".join(f"Sentence {count} is here." for _ in range(count)))
    rows = tiny.read_rows(questions(data="docs", max_document_tokens=181)[0].folder / "prompts.jsonl")
    assert len(rows) >= 12 and min(row["context"].count(".") for row in rows) > 10
