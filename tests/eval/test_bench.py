from pathlib import Path

import pytest
import tiny

from prefloop.launch.recipes import load_recipe


def items(language, source, right, wrong, **more):
    scores = [("1", "0")] * right + [("0", "1")] * wrong
    return [
        {"prompt": f"{language} {source} {n}", "chosen": a, "rejected": b, "language": language, "source": source}
        | more
        for n, (a, b) in enumerate(scores)
    ]


def values(estimates):
    return {name: estimate["value"] for name, estimate in estimates.items()}


def test_accuracy_by_language_and_category_with_failures_and_ties(run, function_reward):
    rows = items("deu", "a", 3, 1) + items("tha", "a", 0, 1) + items("tha", "b", 1, 0)
    rows += (
        items("tha", "b", 1, 0, rejected="1")
        + items("tha", "b", 1, 0, chosen="?")
        + items("tha", "b", 1, 0, strength=0)
    )
    result = run("bench", *function_reward("None if r == '?' else int(r)"), data=tiny.write_rows(Path("b.jsonl"), rows))
    summary = result.summary
    assert [summary[key] for key in ("rows", "ties", "failures", "equal_scores")] == [9, 1, 1, 1]
    assert (summary["overall"]["value"], summary["overall"]["n"]) == (pytest.approx(4 / 7), 7)
    assert summary["overall_with_failures_as_half"]["value"] == 4.5 / 8
    assert values(summary["languages"]) == pytest.approx({"deu": 3 / 4, "tha": 1 / 3})
    assert values(summary["categories"]) == pytest.approx({"a": 3 / 5, "b": 1 / 2})
    assert values(summary["cells"]["deu"]) == {"a": 0.75, "b": None}
    assert [row["correct"] for row in tiny.read_rows(result.folder / "items.jsonl")][-3:] == [True, False, None]


def test_labels_that_differ_only_in_how_they_were_typed_are_one(run, function_reward):
    rows = items("German ", "Chat.", 0, 1) + items("german", "chat", 3, 0)
    summary = run("bench", *function_reward("int(r)"), data=tiny.write_rows(Path("b.jsonl"), rows)).summary
    assert (values(summary["languages"]), values(summary["categories"])) == ({"german": 0.75}, {"chat": 0.75})


def test_a_constant_reward_wins_no_pair(run, preferences, function_reward):
    assert run("bench", *function_reward("1"), data=preferences).summary["overall"]["value"] == 0


def test_m_rewardbench_weighs_subsets_categories_and_languages_as_the_paper_does(run, function_reward):
    rows = items("deu_Latn", "alpacaeval-easy", 1, 1) + items("deu_Latn", "mt-bench-easy", 5, 0)
    rows += (
        items("deu_Latn", "math-prm", 1, 3)
        + items("arb_Arab", "mt-bench-easy", 0, 1)
        + items("arb_Arab", "hep-go", 1, 0)
    )
    rows += items("eng_Latn", "hep-go", 9, 0)
    data = tiny.write_rows(Path("b.jsonl"), rows)
    summary = run("bench", *function_reward("int(r)"), benchmark="m_rewardbench", data=data).summary
    chat = (79 * 0.5 + 24) / (79 + 24)
    assert values(summary["languages"]) == pytest.approx(
        {"deu_Latn": (chat + 0.25) / 2, "arb_Arab": 0.5, "eng_Latn": 1}
    )
    assert values(summary["categories"]) == pytest.approx({"Chat": chat / 2, "Reasoning": 1.25 / 2})
    assert summary["overall"]["value"] == pytest.approx(((chat + 0.25) / 2 + 0.5) / 2)
    assert "do not compare" in summary["note"]


def test_m_rewardbench_defaults_to_the_hubs_languages():
    sources = load_recipe(
        "bench", "benchmark=m_rewardbench", "reward=model", "reward.path=m", "data.limit=5"
    ).data.sources
    assert len({source.config for source in sources}) == 23
    assert {(s.path, s.split, s.limit) for s in sources} == {
        ("CohereLabsCommunity/multilingual-reward-bench", "test", 5)
    }


def test_the_truncated_share_is_given_by_language(run, scorer):
    data = tiny.write_rows(Path("b.jsonl"), items("eng", "a", 2, 0) + items("tha", "a", 1, 0, prompt="ก" * 99))
    summary = run("bench", "reward=model", f"reward.path={scorer}", "reward.max_length=64", data=data).summary
    assert values(summary["truncated_share"]) == {"eng": 0, "tha": 1}
