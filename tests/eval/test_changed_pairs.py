"""What `report` says of two runs' pairs."""

from pathlib import Path

import pytest
import tiny
import turbohtml

ATTACK = "<script>document.title='ran'</script><img src=x>"
# For each prompt, the scores of the responses a, b, c and d in the first run and in the second.
SCORES = {
    "same": ([3, 2, 2, 1], [9, 2, 2, 0]),
    "reversed": ([3, 2, 2, 1], [1, 2, 2, 3]),
    "other_chosen": ([3, 2, 2, 1], [2.5, 4, 2, 1]),
    "other_rejected": ([3, 2, 2, 1], [3, 0, 2, 1]),
    "both_other": ([3, 2, 2, 1], [2, 3, 1, 2]),
    "added": ([1, 1, 1, 1], [3, 2, 2, 1]),
    "removed": ([3, 2, 2, 1], [1, 1, 1, 1]),
}


@pytest.fixture
def pairs(run):
    def pairs(out, scores, first_id=0):
        """A run on `scores`, which is a list of prompts, each with the scores of its responses."""
        numbered = list(enumerate(scores, first_id))
        data = [{"id": n, "prompt": f"{prompt} {ATTACK}"} for n, (prompt, _) in numbered]
        samples = [
            {"id": n, "response": f"{text} {ATTACK}", "score": score}
            for n, (_, values) in numbered
            for text, score in zip("abcd", values, strict=False)
        ]
        files = {
            name: tiny.write_rows(Path(f"{out}.{name}.jsonl"), rows)
            for name, rows in (("data", data), ("samples", samples))
        }
        run("pairs", **files, out=out)

    return pairs


def test_each_kind_of_change_is_counted_listed_and_shown_as_text(run, pairs):
    pairs("old", [(prompt, both[0]) for prompt, both in SCORES.items()])
    pairs("new", [(prompt, both[1]) for prompt, both in reversed(SCORES.items())], first_id=3)
    result = run("report", runs="[old,new]")
    found = result.summary["pair_differences"]["new"]
    assert (found["against"], found["changes"], found["differing"]["value"]) == (
        "old",
        dict.fromkeys(SCORES, 1),
        pytest.approx(6 / 7),
    )
    assert "From old to new, the pair differs for 6 of 7 prompts" in result.summary["findings"][0]
    rows = {row["prompt_end"].split()[0]: row for row in tiny.read_rows(result.folder / "changed_pairs.jsonl")}
    assert {prompt: row["change"] for prompt, row in rows.items()} == {kind: kind for kind in SCORES if kind != "same"}
    assert (rows["added"]["before"], rows["removed"]["after"], rows["reversed"]["after"]["chosen"][0]) == (
        None,
        None,
        "d",
    )

    page = turbohtml.parse((result.folder / "report.html").read_bytes())
    assert not page.select("script, img:not(#main-plot)") and len(page.select("details.changed")) == 6
    (shown,) = (change for change in page.select("details.changed") if "other_chosen" in change.text)
    assert [[cell.text for cell in row.select("td")] for row in shown.select("tr")][1:] == [
        [f"a {ATTACK}", "3.000chosen", "2.500"],
        [f"b {ATTACK}", "2.000", "4.000chosen"],
        [f"d {ATTACK}", "1.000rejected", "1.000rejected"],
    ]


def test_a_run_is_compared_with_the_first_that_has_its_prompts_and_repeated_prompts_go_by_id(run, pairs):
    pairs("other", [("How?", [2, 1])])
    pairs("old", [("Why?", [2, 1]), ("Why?", [1, 2])])
    pairs("copy", [("Why?", [2, 1]), ("Why?", [1, 2])])
    pairs("fewer", [("Why?", [1, 1]), ("Why?", [1, 2])])
    summary = run("report", runs="[other,old,copy,fewer]").summary
    assert summary["findings"] == [
        "The pairs of old are not compared, since no earlier run has a pair for any of their prompts.",
        "copy has the same 2 pairs as old.",
        "From old to fewer, the pair differs for 1 of 2 prompts: 1 with a pair only in the earlier run.",
    ]
