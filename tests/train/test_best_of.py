from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from prefloop.stats.best_of_n import chances_of_winning


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(0, 2), st.integers(1, 9))
def test_the_chances_are_those_of_trying_every_choice(scores, useless, n):
    draws, wins = [*scores, *[-1] * useless], np.zeros(len(scores))
    for choice in combinations(range(len(draws)), min(n, len(draws))):
        if (top := max(draws[place] for place in choice)) >= 0:
            winners = [place for place in choice if draws[place] == top]
            wins[winners] += 1 / len(winners)
    assert chances_of_winning(np.array(scores), len(draws), n) == pytest.approx(wins / wins.sum())


def second_reward(expression):
    Path("second.py").write_text(f"def reward(prompt, responses):\n    return [{expression} for r in responses]\n")
    return "second_reward=function", "second_reward.target=second.py:reward"


@pytest.mark.drawn
def test_the_second_reward_shows_where_optimising_stops_helping(run, function_reward):
    random = np.random.default_rng(0)
    rows = [{"prompt": f"Q{n}", "responses": ["w " * size for size in random.integers(1, 100, 16)]} for n in range(60)]
    keys = (*function_reward("len(r) / 2"), f"data={tiny.write_rows(Path('rows.jsonl'), rows)}")
    result = run("best_of", *keys, *second_reward("-abs(len(r) / 2 - 72)"))
    curve, said = result.summary["curve"], " ".join(result.summary["findings"])
    assert list(curve) == ["1", "2", "4", "8", "16"]
    best_of_two = np.mean([max(map(len, pair)) / 2 for row in rows for pair in combinations(row["responses"], 2)])
    assert curve["2"]["reward"]["value"] == pytest.approx(best_of_two) == curve["2"]["words"]["value"]
    assert "stops helping at about 4 candidates" in said and "over-optimised" in said
    assert "best of n of best_of" in (result.folder / "report.html").read_text()
    best = tiny.read_rows(result.folder / "best.jsonl")
    assert [row["responses"] for row in best] == [[max(row["responses"], key=len)] for row in rows]
    assert "still rising at 16" in run("best_of", *keys, *second_reward("len(r)")).summary["findings"][1]


def test_sft_learns_the_best_samples_whatever_the_prompts_old_responses_got(run, policy, function_reward):
    rows = [{"prompt": f"Q{n}", "completion": "old", "label": False} for n in range(3)]
    keys = (
        *function_reward("None if prompt[0]['content'] == 'Q2' else len(r)"),
        "sampling.n=3",
        "sampling.max_new_tokens=4",
    )
    keys += (f"model={policy}", f"data={tiny.write_rows(Path('rows.jsonl'), rows)}", "allow_cut_off=true")
    result = run("best_of", *keys)
    assert [result.summary[key] for key in ("responses", "kept", "unanswered", "failures")] == [9, 2, 1, 3]
    assert run("sft", model=policy, data=result.folder).summary["responses"] == 2
    again = run("best_of", *keys[:2], "allow_cut_off=true", samples=result.folder)
    assert again.summary["curve"] == result.summary["curve"]
    assert run("best_of", *keys, dry_run=True).summary == {"forecast": {}}
