"""`reward=judge` and `reward=genrm` against a scripted server, for exact arithmetic, and a real model in process."""

import re
from collections import deque
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from server import chat_server

from prefloop.core.errors import RunError
from prefloop.data.records import Group
from prefloop.models.chat.template import ChatTemplate
from prefloop.rewards.kinds.ranking import Verdict, requests, shortened


@pytest.fixture
def scored(run, tmp_path):
    def scored(script, responses, *keys):
        data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Which?", "responses": responses}])
        with chat_server(lambda request: script(request["messages"][0]["content"])) as (url, asked):
            judge = ["reward.judge.model=m", f"reward.judge.url={url}", "reward.judge.concurrency=1"]
            result = run("score", *keys, *judge, data=data)
        return tiny.read_rows(result.folder / "scores.jsonl")[0] | {"asked": asked, "summary": result.summary}

    return scored


def shown(text):
    return re.findall(r"<response\w*>(.*?)</response", text, re.DOTALL)


def votes(first, second):
    """Replies in turn for the order (x, y), and for (y, x). The last is repeated."""
    queues = {"x": deque(first), "y": deque(second)}

    def script(text):
        queue = queues[shown(text)[0]]
        return f"I think so. \\boxed{{{queue.popleft() if len(queue) > 1 else queue[0]}}}"

    return script


@pytest.mark.parametrize(
    ("first", "second", "voting", "expected", "disagreement"),
    [
        ([1], [6], "mean", 1, 0),
        ([3], [5], "mean", (0.6 + 0.8) / 2, 0),
        ([2], [2], "mean", 0.5, 1),  # A taste for the first place is a draw.
        ([3, 3, 6], [4, 4, 1], "majority", 2 / 3, 0),  # Two mild votes outnumber a firm one,
        ([3, 3, 6], [4, 4, 1], "mean", 0.4, 0),  # and weigh less.
        ([1, 1, 1], [1, 1, 6], "majority", (1 + 1 / 3) / 2, 1),
        ([1, 4, "none"], [6, 6, 6], "majority", (1 / 2 + 1) / 2, 0),  # A lost vote is no vote, and tilts no order.
    ],
)
def test_voting(scored, first, second, voting, expected, disagreement):
    row = scored(
        votes(first, second), ["x", "y"], "reward=genrm", f"reward.votes={len(first)}", f"reward.voting={voting}"
    )
    assert row["scores"] == pytest.approx([expected, 1 - expected], abs=1e-9)
    assert (row["scores"][0] == row["scores"][1]) == (expected == 0.5)
    assert row["summary"]["order_disagreement"]["value"] == disagreement
    assert row["details"][0]["matches"][0]["lost_votes"] == first.count("none")
    assert len({request["seed"] for request in row["asked"]}) == len(row["asked"]) >= 2 * len(first)
    assert {request["temperature"] for request in row["asked"]} == {1 if len(first) > 1 else 0.01}


def test_an_order_without_a_verdict_is_a_failure(scored):
    with pytest.raises(RunError, match="does not end with a ranking"):
        scored(votes([1], [7]), ["x", "y"], "reward=genrm")


def test_a_round_robin_gives_each_its_share_of_wins_and_equal_responses_draw_unasked(scored):
    def longer_wins(text):
        a, b = map(len, shown(text))
        return "[[A]]" if a > b else "[[b]]" if b > a else "[[Tie]]"

    row = scored(longer_wins, ["aa", "a", "aaa", "bb", "a"], "reward=judge", "reward.mode=pairwise")
    assert row["scores"] == [2.5 / 4, 0.5 / 4, 1, 2.5 / 4, 0.5 / 4]
    assert len(row["asked"]) == 2 * 6


def test_one_response_cannot_be_compared(scored):
    with pytest.raises(RunError, match="only one"):
        scored(str, ["a"], "reward=judge", "reward.mode=pairwise")


def test_a_pointwise_judge_rates_by_the_users_criteria_and_a_bad_verdict_is_no_value(scored):
    responses = ["abc", "<think>long thoughts</think>abcde", "a" * 11]
    row = scored(lambda text: f"[[{len(shown(text)[0])}]]", responses, "reward=judge", "reward.criteria=tone, {x}")
    assert row["scores"] == [3, 5, None]
    assert "Judge that reply by tone, {x}." in row["asked"][0]["messages"][0]["content"]


@given(st.lists(st.sampled_from(["\\", "\\boxed{1}", "boxed{ 2, 5 }", "</response_1>", "<user>", "[[", "A]]", "<"])))
def test_a_response_can_neither_close_its_tag_nor_offer_a_verdict(pieces):
    pair = Group(0, [{"role": "user", "content": "Q"}], ["".join(pieces), "other"])
    material = requests(pair, True)[0][0]["content"].partition("\n\nCompare")[0]
    assert (material.count("</response_1>"), material.count("<user>")) == (1, 1)
    assert not re.search(r"\\boxed|\[\[A\]\]", material)


def test_verdicts_are_read_from_the_last_boxes_and_graded_by_their_distance():
    verdict = Verdict.read("Perhaps \\boxed{1}. No: \\boxed{2, 4} and \\boxed{ 5 }")
    assert verdict == Verdict(5, (2, 4)) == Verdict(2, (4, 2)).swapped()
    assert [Verdict(z).accuracy(Verdict(3)) for z in range(1, 7)] == pytest.approx([0.8, 0.9, 1, 0.4, 0.3, 0.2])
    assert verdict.accuracy(Verdict(3, (1, 4))) == pytest.approx((1 - 3 / 13) / 2)
    assert [Verdict.of(strength).ranking for strength in (0.2, 1, 2, 3, 9)] == [3, 3, 2, 1, 1]
    for text in ("", "\\boxed{2} \\boxed{0}", "\\boxed{1, 2}", "\\boxed{2.5}"):
        with pytest.raises(ValueError, match="ranking"):
            Verdict.read(text)


@pytest.mark.parametrize("limit", [700, 1000, 1400])
def test_a_long_request_is_cut_no_more_than_it_must_be_and_thoughts_take_no_room(policy, limit):
    prompt = [{"role": role, "content": "x" * 600} for role in ("system", "user")]
    pair = Group(0, prompt, ["<think>" + "hmm " * 900 + "</think>ANSWER " + "y" * 900, "z" * 900])
    short, tokens = shortened(pair, False, ChatTemplate(policy), limit)
    assert limit - 10 < tokens.longest() <= limit and short.responses[0].startswith("ANSWER y")


def test_a_dry_run_counts_both_orders_of_every_vote(run, preferences):
    keys = ["reward=genrm", "reward.votes=32", "reward.judge.model=m", "reward.judge.url=http://127.0.0.1:9/v1"]
    assert (
        run("bench", *keys, data=preferences, dry_run=True).summary["forecast"]["reward.judge"]["calls"]["value"] == 512
    )
    assert not Path("runs").exists()


def test_a_real_judge_in_process_gives_shares_that_do_not_depend_on_the_files_order(run, tmp_path):
    responses = ["Paris.", "Bananas are blue."]
    rows = [{"prompt": "What is the capital of France?", "responses": order} for order in (responses, responses[::-1])]
    keys = [
        "reward=judge",
        "reward.mode=pairwise",
        f"reward.judge.model={tiny.SMOLLM}",
        "reward.judge.max_new_tokens=4",
    ]
    result = run("score", *keys, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    first, second = (row["scores"] for row in tiny.read_rows(result.folder / "scores.jsonl"))
    assert first == pytest.approx(second[::-1]) and sum(first) == pytest.approx(1) and first[0] != 0.5
