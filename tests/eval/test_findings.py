"""What the terminal and a page make of a stored summary."""

import json
from pathlib import Path

import pytest
import tiny

from prefloop.core.job import MODULES, load_job
from prefloop.core.run_folder import RunFolder
from prefloop.eval.findings import caveats, findings
from prefloop.eval.pages.page import Section, page_parts


def estimate(value):
    return {"value": value, "low": value - 0.1, "high": value + 0.1, "n": 8}


def measures(job, summary):
    return [(finding.stage, finding.measure, finding.estimate["value"]) for finding in findings(job, job, summary)]


def test_every_job_with_a_section_in_a_report_has_an_introduction():
    jobs = [load_job(name) for name in MODULES]
    assert [job.name for job in jobs if job.has_folder and not job.stages and not job.introduction] == []


def test_a_loop_gives_each_stages_findings_before_those_that_any_job_may_have():
    bench = {"overall": estimate(0.7), "difficulty": {"hard": estimate(0.3)}, "order_disagreement": estimate(0.2)}
    inspect = {"pairs": 8, "longer_wins": estimate(0.6)}
    loop = {"jobs": {"look": "inspect", "test": "bench"}, "stages": {"look": inspect, "test": bench}}
    assert measures("loop", loop) == [
        ("look", "longer response wins", 0.6),
        ("test", "accuracy", 0.7),
        ("test", "on hard pairs", 0.3),
        ("test", "winner changes with the order", 0.2),
    ]


@pytest.mark.parametrize(
    ("job", "summary", "expected"),
    [
        ("inspect", {"duplicates": 2, "leaks": 0, "longer_wins": estimate(0.5)}, ["s: 2 duplicates"]),
        ("dpo", {"duplicates": 1, "ties": 3}, ["s: 1 duplicate left out"]),
        ("questions", {"duplicates": 2}, []),
        ("pairs", {"ties": 1, "identical": 2}, ["s: 3 prompts unpaired for equal scores or responses"]),
        ("judge_check", {"faults": {"a": {"no_place": 1}, "b": {"no_place": 0}}}, ["s: 1 answer had no place for a"]),
        ("rm", {"benchmarks": {"b": {"failures": 2, "note": "n"}}}, ["s, b: 2 failed to score", "s, b: n"]),
    ],
)
def test_a_count_is_a_caveat_as_its_job_means_it(job, summary, expected):
    assert caveats("s", job, summary) == expected


@pytest.mark.parametrize("monitored", [False, True])
def test_a_run_without_a_reference_shows_the_parts_of_its_reward_and_no_kl(monitored):
    parts = {"form": estimate(0.25), "sum": estimate(0.75)}
    quarter = {"reward": estimate(0.5), "tokens": estimate(9.0), "parts": parts}
    summary = {"steps": 2, "first_quarter": quarter, "last_quarter": quarter}
    samples = [{"step": step, "row": 0, "id": 0, "prompt_end": "Why?", "response": "So."} for step in (0, 2)]
    if monitored:
        lengths = {key: {"length": estimate(4.0), "reward": estimate(0.5)} for key in ("start", "mean", "change")}
        summary["monitor"] = {"prompts": 1, "step": 2, "warnings": [], "length_growth": estimate(0.1)} | lengths
        tiny.write_rows(Path("monitor_samples.jsonl"), samples)
    Path("summary.json").write_text(json.dumps(summary))
    Path("config.yaml").write_text("job: rloo")
    tiny.write_rows(Path("rollouts.jsonl"), [sample | {"reward": 0.5} for sample in samples])
    metrics = {"loss": 1.0, "tokens": 9, "reward/form": 0.25, "reward/sum": 0.75, "reward": 0.5}
    tiny.write_rows(Path("metrics.jsonl"), [{"step": step} | metrics for step in (1, 2)])

    section = Section.of("rloo", "rloo", Path(), summary)
    curves = [axes.get_title("left") for axes in section.figures["training curves"].axes]
    assert curves == ["loss", "reward", "reward/form", "reward/sum", "tokens"]
    assert {table.title: table.rows for table in section.tables}["last quarter › parts"] == parts
    held_out = [measure for _, measure, _ in measures("rloo", summary) if measure.startswith("held out")]
    assert held_out == (["held out: change in reward", "held out: growth in length"] if monitored else [])
    assert "".join(page_parts(RunFolder(Path()), "rloo", summary)).count(">So.<") == 2
