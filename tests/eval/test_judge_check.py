import re
from pathlib import Path
from random import Random

import documents
import pytest
import rules
import tiny
from server import chat_server

from prefloop.eval import faults


@pytest.mark.parametrize(
    ("answer", "document", "pattern"),
    [
        ("1. Built in 1903.\n2. Yes, 1903.", "1 2 1903", r"1\. Built in (19(?!03)\d\d)\.\n2\. Yes, \1\."),
        ("灯塔建于1903年。", "1903年", r"灯塔建于19(?!03)\d\d年。"),
        ("بني عام ١٩٠٣", "١٩٠٣", r"بني عام ١٩(?!٠٣)[٠-٩]{2}"),
        ("Later Tesla left.", "Later, it was Tesla who left later.", "Later Halvorsen left."),
        ("It cost 12 coins.", "It was cheap.", None),
    ],
)
def test_a_changed_fact_is_one_that_the_document_had(answer, document, pattern):
    changed = faults.changed_fact(answer, document, Random(0))
    assert changed is None if pattern is None else re.fullmatch(pattern, changed)


def test_half_of_the_claims_go_and_a_denial_is_in_the_answers_script():
    assert faults.half_removed("Four things:\n- A.\n- B.\n- C.\n- D.") == "Four things:\n- A.\n- B."
    assert (faults.half_removed("他来了。她走了。"), faults.half_removed("Only one.")) == ("他来了。", None)
    assert re.fullmatch(r"他来了 \(Okonjo, 19\d\d\)。", faults.invented_source("他来了。", "Halvorsen", Random(0)))
    assert faults.contradiction("他来了。", Random(0)) == "他来了。\n\n以下说法是错误的：他来了。"
    assert faults.contradiction("So:\n1. It rained.", Random(0)).endswith("The following is false: It rained.")


def check(run, script, *keys):
    data = tiny.write_rows(Path("rows.jsonl"), map(documents.row, range(8)))
    with chat_server(script) as (url, _):
        return run("judge_check", *documents.reward_keys(url, *keys), data=data)


def test_a_rule_based_judge_notices_the_same_faults_in_both_modes(run):
    results = [check(run, rules.judge, f"mode={mode}") for mode in ("paper", "fast")]
    paper, fast = (
        [(i["id"], i["fault"], i["noticed"]) for i in tiny.read_rows(r.folder / "items.jsonl")] for r in results
    )
    assert paper == fast and len(paper) == 40
    assert [figures["noticed"]["value"] for figures in results[0].summary["faults"].values()] == [1] * 5
    assert [line[:25] for line in results[0].summary["findings"]] == ["The judge's score clearly"]


def test_a_blind_judge_notices_nothing_and_one_that_likes_length_gets_a_contradiction_backwards(run):
    def script(request):
        if rules.kind(request) == "logicality":
            return f"[[{len(rules.fields(request)['response']) // 50}]]"
        return "[[5]]" if rules.kind(request) == "helpfulness" else rules.judge(request)

    summary = check(run, script, "weights.faithfulness=0", "weights.completeness=0").summary
    assert summary["findings"] == ["These answers do not show that the judge notices contradiction and off_topic."]
    found = summary["faults"]
    rates = {fault: (figures["noticed"]["value"], figures["reversed"]["value"]) for fault, figures in found.items()}
    assert rates == {"contradiction": (0, 1), "off_topic": (0, 0)}
    assert found["off_topic"]["noticed"]["high"] == pytest.approx(0.3244, abs=1e-4)  # Wilson's, for 0 of 8.
