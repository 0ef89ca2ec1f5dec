"""What an earlier release stored. The files of tests/fixtures are never written again: a new format gets new ones."""

import shutil
from pathlib import Path

import pytest
import tiny
import weights
from server import chat_server


@pytest.fixture(autouse=True)
def _stored(_in_a_scratch_folder):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1", ".", dirs_exist_ok=True)


def test_a_finished_run_is_recognised_reported_and_used(run):
    record = Path("dpo/run.json").read_text()
    assert run("dpo/config.yaml").summary["steps"] == 4
    assert Path("dpo/run.json").read_text() == record
    assert "margin" in (run("report", "runs=[dpo]").folder / "report.html").read_text()
    scores = run("score", "reward=implicit", "reward.path=dpo", data="pairs.jsonl").folder / "scores.jsonl"
    assert all(row["scores"][0] > row["scores"][1] for row in tiny.read_rows(scores))


def test_an_unfinished_run_ends_where_that_release_did(run):
    expected = shutil.copytree("dpo/model", "expected")
    weights.interrupt("dpo", after=2)
    weights.assert_same(run("dpo/config.yaml").folder, expected)


def test_cached_replies_are_not_asked_for_again(run, monkeypatch):
    monkeypatch.setenv("PREFLOOP_CACHE", "cache")
    with chat_server(lambda _: "[[0]]") as (url, requests):
        result = run("score", "reward=judge", f"reward.judge.url={url}", "reward.judge.model=judge", data="pairs.jsonl")
    assert [row["scores"] for row in tiny.read_rows(result.folder / "scores.jsonl")] == [[9, 2]] * 4
    assert len(requests) == 0
