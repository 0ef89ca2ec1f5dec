import json
from pathlib import Path

import numpy as np
import pytest
import rules
import tiny
from server import chat_server

from prefloop.core.errors import UserError
from prefloop.eval.comparing.overlap import f1, has_answer, rouge_l


def test_overlap_matches_hand_calculations():
    # Lin's example for ROUGE-L, whose F is 0.75 and 0.5.
    assert rouge_l("police kill the gunman", "police killed the gunman") == 75
    assert rouge_l("the gunman kill police", "police killed the gunman") == 50
    assert f1("The red, red Bus.", "a bus") == pytest.approx(100 * 2 * (1 / 3) / (1 / 3 + 1))
    assert (f1("我们喜欢音乐", "音乐"), f1("", ""), rouge_l("ผึ้งผสมเกสร", "ผึ้ง")) == (50, 0, 50)


@pytest.fixture
def files():
    """LongBench and LongBench-Chat in their own layouts. Each answer of a policy states the rating that it gets."""
    Path("longbench").mkdir()
    tasks = {"qasper": ["q1", "q2"], "narrativeqa": ["n1"], "musique": ["m1"], "gov_report": ["g1"], "lcc": ["l1"]}
    for task, ids in tasks.items():
        row, has_input = (
            {"dataset": task, "language": "en", "answers": ["Other", "Best"]},
            task not in ("gov_report", "lcc"),
        )
        rows = [
            row | {"_id": row_id, "context": f"Doc {row_id}. Sky blue.", "input": f"Why {row_id}?" * has_input}
            for row_id in ids
        ]
        tiny.write_rows(Path(f"longbench/{task}.jsonl"), rows)
    Path("chat.json").write_text(
        json.dumps([{"idx": 2, "prompt": "Tell. Sky blue.", "query": "Tell.", "answer": "Best"}])
    )
    Path("shots.json").write_text(json.dumps([[{"answer": "First", "score": 1}], [{"answer": "Second", "score": 4}]]))
    ratings = {"old": [1, 2, 3, 1, 2, 5], "new": [3, 2, 3, 2, 5, 4]}
    for name, given in ratings.items():
        text = "Sky blue. Grass purple." if name == "old" else "Sky blue."
        rows = [
            {"id": i, "response": f"{text} {r}"} for i, r in zip(["q1", "q2", "n1", "m1", "g1", 2], given, strict=True)
        ]
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    tasks = "tasks=[qasper,narrativeqa,musique,gov_report,longbench_chat]"
    return (
        "data.sources=[longbench,chat.json]",
        tasks,
        "few_shots=shots.json",
        "model=old.jsonl",
        "policies.new=new.jsonl",
    )


def judge(request):
    given = rules.fields(request)
    if "reference" in given:
        return f"[[{given['response'][-1] if given['reference'] == 'Best' else 1}]]"
    return rules.statements(given["response"][:-2]) if "response" in given else rules.judge(request)


def test_the_papers_table_matches_a_hand_calculation(run, files):
    with chat_server(judge) as (url, requests):
        forecast = run("longreward/compare", *files, f"judge.url={url}", "max_length=null", "facts=false", dry_run=True)
        result = run("longreward/compare", *files, f"judge.url={url}")
    old, new = result.summary["policies"].values()
    groups = {
        "summaries": 25,
        "multi_document_qa": 0,
        "single_document_qa": ((0 + 50) / 2 + 100) / 2,
        "longbench_chat": 50,
    }
    assert {name: means["rating"]["value"] for name, means in old["groups"].items()} == groups
    assert old["mean"]["rating"]["value"] == pytest.approx(sum(groups.values()) / 4)
    assert 0 <= new["mean"]["rating"]["low"] < new["mean"]["rating"]["high"] <= 100
    assert new["change"]["rating"]["value"] == pytest.approx((75 + 50 + 25 - 10) / 4)
    assert new["win_rate"]["value"] == pytest.approx((1 + 1 + (0.75 + 0.5) / 2 + 0) / 4)
    assert [
        summary["mean"][key]["value"] for key in ("supported", "length") for summary in (old, new)
    ] == pytest.approx([50, 100, 5, 3])
    assert [summary["mean"]["supported_statements"]["value"] for summary in (old, new)] == pytest.approx([1, 1])
    assert (result.summary["rows"], result.summary["prompts"]) == (7, 6) and "not comparable" in result.summary["note"]

    texts = [request["messages"][0]["content"] for request in requests if "reference" in rules.fields(request)]
    assert forecast.summary["forecast"]["judge"]["calls"]["value"] == len(texts) == 2 * (5 * 2 + 1)
    assert sum("<example>Second</example> was rated 4" in text for text in texts) == 2
    assert sum("Summarise this government report" in text for text in texts) == 4
    assert "single_document_qa" in (result.folder / "report.html").read_text("utf-8")


def test_a_rating_off_the_scale_is_left_out_counted_and_also_shown_as_half(run, files):
    Path("new.jsonl").write_text(Path("new.jsonl").read_text().replace("blue. 2", "blue. 4"))
    with chat_server(judge) as (url, _):
        new = run("compare", *files, f"judge.url={url}", "judge.model=j", "facts=false").summary["policies"]["new"]
    assert (new["failures"], new["mean"]["rating"]["n"], new["change"]["rating"]["n"]) == (2, 4, 4)
    assert new["mean"]["rating"]["value"] == pytest.approx((100 + 100 + 40) / 3)
    assert new["mean"]["rating_with_failures_as_half"]["value"] == pytest.approx((100 + 50 + 87.5 + 40) / 4)


def test_local_and_served_policies_are_compared_without_a_judge(run, policy):
    rows = [{"context": "word " * 300, "query": f"Q{n}?", "answer": "the right words"} for n in range(3)]
    keys = [f"data={tiny.write_rows(Path('rows.jsonl'), rows)}", f"model={policy}", f"policies.same={policy}"]
    keys += ["sampling.max_new_tokens=6", "max_length=100", "policies.big=big", f"policies.big.tokenizer={policy}"]
    with chat_server(lambda _: "<think>No.</think>Right words") as (url, requests):
        policies = run("compare", *keys, f"policies.big.url={url}").summary["policies"]
    assert [policies["big"]["mean"][key]["value"] for key in ("f1", "rouge_l")] == pytest.approx([100, 80])
    assert (policies["same"]["change"]["f1"]["value"], policies["same"]["win_rate"]["value"]) == (0, 0.5)
    assert [figures["truncated"] for figures in policies.values()] == [3, 3, 3]
    assert {(request["model"], request["temperature"]) for request in requests} == {("big", 0)}


def test_two_servers_with_one_name_are_refused_and_squads_references_are_read(run):
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Who?", "answers": {"text": ["Ann"], "answer_start": [3]}}])
    with chat_server(lambda _: "Ann") as (url, _), chat_server(lambda _: "Bob") as (other, _):
        keys = (f"data={data}", "model=policy", f"model.url={url}", f"policies.new.url={other}")
        with pytest.raises(UserError, match=r"policies\.new\.model: model has this name at another URL"):
            run("compare", *keys, "policies.new=policy")
        assert run("compare", *keys, "policies.new=new").summary["policies"]["new"]["change"]["f1"]["value"] == -100


def test_win_rates_by_a_reward_are_controlled_for_length_and_for_style(run, function_reward):
    """The reward likes quality, words and bold. Each policy has one advantage over the baseline, and the same noise."""
    random, n = np.random.default_rng(0), 400
    data = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"Q{index}"} for index in range(n)])
    for name, (quality, words, bold) in {
        "base": (0, 0, 0),
        "wordy": (0, 12, 0),
        "bold": (0, 0, 3),
        "good": (1, 0, 0),
    }.items():
        rows = [
            {"id": index, "response": f"{random.normal(quality):.3f}" + " **a**" * k + " a" * (length - k)}
            for index, k, length in zip(
                range(n), random.poisson(3 + bold, n).clip(0, 15), random.integers(15, 45, n) + words, strict=True
            )
        ]
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    reward = function_reward(
        "float(r.split()[0]) + 3 * __import__('math').log(len(r.split()) * (r.count('**') + 4) ** 0.7)"
    )
    keys = [f"policies.{name}={name}.jsonl" for name in ("wordy", "bold", "good")]
    result = run("compare", *reward, *keys, model="base.jsonl", data=data)
    verdicts = {
        name: [
            figures[key]["low"] > 0.5 for key in ("win_rate", "win_rate_length_controlled", "win_rate_style_controlled")
        ]
        for name, figures in result.summary["policies"].items()
        if name != "baseline"
    }
    assert verdicts == {"wordy": [True, False, False], "bold": [True, True, False], "good": [True, True, True]}
    scores = np.reshape([item["reward"] for item in tiny.read_rows(result.folder / "items.jsonl")], (n, 4))
    assert result.summary["policies"]["good"]["win_rate"]["value"] == pytest.approx(
        np.mean(scores[:, 3] > scores[:, 0])
    )
    assert "f1" not in result.summary["policies"]["good"]["mean"]


def test_mistakes_are_named(run, files):
    bare = tiny.write_rows(Path("bare.jsonl"), [{"prompt": "Hi"}])
    Path("short.json").write_text("[[]]")
    cases = {"tasks=[qaspr]": "no rows of qaspr", f"data.sources=[{bare}]": "row 0 has no reference"}
    cases |= {"few_shots=short.json": "no examples for idx 2", "few_shots=chat.json": "few_shots: chat.json"}
    for key, message in cases.items():
        with pytest.raises(UserError, match=message):
            run("compare", *files, key)


def test_a_policy_is_called_ahead_only_beyond_chance(run, function_reward):
    def findings(count):
        answers = {"model": "bb", "policies.same": "bb", "policies.more": "ccc", "policies.less": "a"}
        for key, text in answers.items():
            rows = [{"id": n, "response": text * (1 + n % 2)} for n in range(count)]
            answers[key] = tiny.write_rows(Path(f"{key}.jsonl"), rows)
        data = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"Why {n}?"} for n in range(count)])
        return run("compare", *function_reward("len(r)"), data=data, **answers).summary["findings"]

    # Three wins of three come by chance once in eight, and ten of ten once in 1,024.
    assert [line.partition(":")[0] for line in findings(10)] == [
        "same gave the baseline's very answers.",
        "more is ahead of the baseline",
        "less is behind the baseline",
    ]
    assert findings(3)[1].startswith("more cannot be told from the baseline on 3 prompts: reward changes by +1.33")


def test_prompts_that_a_policy_was_trained_on_are_counted(run, policy, function_reward):
    rows = tiny.preference_rows(6)
    trained = run("dpo", model=policy, data=tiny.write_rows(Path("train.jsonl"), rows[:4])).folder
    keys = [*function_reward("len(r)"), f"model={policy}", f"policies.dpo={trained}", "sampling.max_new_tokens=2"]
    data = tiny.write_rows(Path("test.jsonl"), rows[2:5])
    assert run("compare", *keys, data=data).summary["note"] == "dpo has 2 of these 3 prompts in its training data"
    tiny.write_rows(Path("train.jsonl"), rows)
    assert "note" not in run("compare", *keys, data=data, out="again").summary


def test_an_answer_is_right_if_it_has_a_short_reference_word_for_word():
    cases = {
        ("It was THE Ebro, I think.", "the Ebro"): 100,
        ("Ebro.", "The Ebro"): 100,
        ("About 1,200 or 3.5 of them.", "200"): 0,
        ("About 3.5 of them.", "5"): 0,
        ("Romeo did.", "Rome"): 0,
        ("New and York.", "New York"): 0,
        ("他是音乐家。", "音乐"): 100,
        ("B. It is a city.", "A"): 0,
        ("A. Paris", "A"): 100,
        ("It was Tesla's.", "Tesla"): 100,
        ("", "Rome"): 0,
        ("Anything.", "word " * 11): None,
        ("Anything.", "?"): None,
    }
    assert {case: has_answer(case[0], [case[1]]) for case in cases} == cases
    assert (has_answer("In Bern.", ["Oslo", "Bern"]), has_answer("In Bern.", [])) == (100, None)


def test_decided_by_names_the_measure_that_wins_and_is_refused_where_it_is_not_taken(run):
    rows = [{"prompt": f"Where {n}?", "answer": "New York"} for n in range(3)]
    files = {"data": tiny.write_rows(Path("rows.jsonl"), rows)}
    for key, text in {"model": "York.", "policies.new": "It is said to be in New York."}.items():
        files[key] = tiny.write_rows(Path(f"{key}.jsonl"), [{"id": n, "response": text} for n in range(3)])
    wins = [
        run("compare", *keys, **files).summary["policies"]["new"]["win_rate"]["value"]
        for keys in ([], ["decided_by=has_answer"])
    ]
    assert wins == [0, 1]
    tiny.write_rows(Path("rows.jsonl"), [row | {"answer": "word " * 20} for row in rows])
    for measure, need in {"rating": "judge", "supported": "checker", "has_answer": "short references"}.items():
        with pytest.raises(UserError, match=f"decided_by: {measure} needs.*{need}"):
            run("compare", f"decided_by={measure}", **files, out=measure)


def test_questions_on_one_document_are_not_independent(run):
    rows = [{"context": f"Text {n // 5}.", "query": f"Where {n}?", "answer": "Oslo"} for n in range(10)]
    answers = tiny.write_rows(Path("a.jsonl"), [{"id": n, "response": "a " * (1 + 2 * (n // 5))} for n in range(10)])
    summary = run("compare", model=answers, data=tiny.write_rows(Path("rows.jsonl"), rows)).summary
    # Two documents, whose answers have 1 and 3 words: a standard error of 1, and Student's t for one degree.
    assert summary["policies"]["baseline"]["mean"]["length"]["high"] == pytest.approx(2 + 12.706, abs=1e-3)
    rows = [row | {"context": "One text."} for row in rows]
    summary = run("compare", model=answers, data=tiny.write_rows(Path("rows.jsonl"), rows)).summary
    assert summary["policies"]["baseline"]["mean"]["length"]["high"] == pytest.approx(2 + 2.262 / 3, abs=1e-3)
    assert "for that document alone" in summary["note"]
