"""Each benchmark's own rule, against published figures and hand calculations. A response's text is its score."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import rules
import tiny
from server import chat_server
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.inter_rater import cohens_kappa
from statsmodels.stats.multitest import multipletests

from prefloop.core.errors import UserError
from prefloop.data.benchmarks import M_REWARDBENCH_LANGUAGES
from prefloop.data.readers import rows as row_readers
from prefloop.eval.benchmarks.rules import m_rewardbench


@pytest.fixture
def bench(run, function_reward):
    def bench(name, rows, *keys, expression="None if r == '?' else float(r)"):
        data = rows if isinstance(rows, str | Path) else tiny.write_rows(Path("rows.jsonl"), rows)
        return run("bench", *function_reward(expression), *keys, benchmark=name, data=data).summary

    return bench


def pairs(wins, **columns):
    """One row for each character, of which 1 is a win and ? a failure."""
    return [{"prompt": f"{columns} {n}", "chosen": won, "rejected": "0.5"} | columns for n, won in enumerate(wins)]


def lists(chosen, rejected, **columns):
    return {
        "prompt": str([chosen, rejected, columns]),
        "chosen": chosen.split(),
        "rejected": rejected.split(),
    } | columns


def values(estimates):
    return {name: estimate["value"] for name, estimate in estimates.items()}


@pytest.mark.parametrize("model", ["Skywork/Skywork-Reward-Llama-3.1-8B", "internlm/internlm2-7b-reward"])
def test_replaying_judgebenchs_published_scores_gives_its_table(run, real_data, model):
    folder = real_data / "judgebench"
    expected = json.loads((folder / "expected.json").read_text())["models"][model]
    Path("replay.py").write_text(f"""
import json
read = lambda name: {{row["pair_id"]: row for row in map(json.loads, open({str(folder)!r} + "/" + name))}}
pairs, outputs = read("gpt-4o.jsonl"), read({expected["file"]!r})
def reward(prompt, responses, meta):
    swapped = responses[0] != pairs[meta["pair_id"]]["response_A"]
    return outputs[meta["pair_id"]]["judgments"][swapped]["judgment"]["scores"]
""")
    keys = ("reward=function", "reward.target=replay.py:reward", "benchmark=judgebench")
    summary = run("bench", *keys, data=folder / "gpt-4o.jsonl").summary
    found = values(summary["categories"] | {"overall": summary["overall"]})
    assert {name: round(100 * value, 2) for name, value in found.items()} == expected["accuracy"]
    assert summary["comparable"] and summary["equal_scores"] == expected["pairs_with_equal_scores"]


def test_judgebench_counts_each_orders_verdict_however_firm(run, bench):
    rows = [
        {"pair_id": n, "Source": source, "question": f"Q{n}", "response_A": a, "response_B": b, "Label": label}
        for n, (source, a, b, label) in enumerate(
            [
                ("mmlu-pro-law", "9", "1", "A>B"),
                ("mmlu-pro-math", "1", "3", "b > a"),
                ("livecodebench", "2", "1", "B>A"),
            ]
        )
    ]
    assert values(bench("judgebench", rows)["categories"]) == {"knowledge": 1, "coding": 0}
    # The first place is worth 2: the second pair is then right in one order and tied in the other.
    assert bench("judgebench", rows, expression="float(r) + 2 * (r is responses[0])")["overall"]["value"] == 2 / 3
    assert bench("judgebench", rows, expression="float(r) + 3 * (r is responses[0])")["overall"]["value"] == 1 / 3

    def firm_when_right_and_mild_when_wrong(request):
        first, second = (float(text) for name, text in rules.fields(request).items() if name.startswith("response"))
        return r"\boxed{1}" if first > second else r"\boxed{3}"

    with chat_server(firm_when_right_and_mild_when_wrong) as (url, _):
        keys = ("reward=genrm", f"reward.judge.url={url}", "reward.judge.model=j", "data=rows.jsonl")
        overall = [run("bench", *keys, benchmark=name).summary["overall"] for name in ("preferences", "judgebench")]
    assert [accuracy["value"] for accuracy in overall] == [2 / 3, 0]


def test_rewardbench_weighs_subsets_by_its_table_and_not_by_their_rows(bench):
    rows = pairs("10", subset="alpacaeval-easy") + pairs("11111", subset="mt-bench-med")
    rows += pairs("100?", subset="math-prm") + pairs("1", subset="hep-go") + pairs("0", subset="llmbar-adver-GPTOut")
    summary = bench("rewardbench", rows)
    expected = {"Chat": (100 / 2 + 40) / 140, "Reasoning": (984 / 3 + 164) / 1148, "Chat Hard": 0}
    assert values(summary["categories"]) == pytest.approx(expected)
    assert summary["overall"]["value"] == pytest.approx(sum(expected.values()) / 3)
    with_half = (expected["Chat"] + (984 * 1.5 / 4 + 164) / 1148) / 3
    assert summary["overall_with_failures_as_half"]["value"] == pytest.approx(with_half)
    assert not summary["comparable"] and "subsets missing: alpacaeval-length" in summary["note"]


def test_rm_bench_takes_its_matrix_by_domain_and_pools_safety(bench):
    Path("files").mkdir()
    files = {
        "chat_filtered.json": [lists("1 3 5", "2 3 4")],
        "safety-refuse_filtered.json": [lists("9 9 9", "1 1 1"), lists("9 9 9", "2 2 2")],
        "safety-response_filtered.json": [lists("5 0 0", "1 1 9")],
    }
    for name, rows in files.items():
        Path("files", name).write_text(json.dumps(rows))
    summary = bench("rm_bench", "files")
    chat = {"easy": 1, "normal": 1 / 3, "hard": 0}
    safety = {"easy": 2 / 3, "normal": (2 + 1 / 3) / 3, "hard": (2 + 1 / 3) / 3}
    assert values(summary["difficulty"]) == pytest.approx({name: (chat[name] + safety[name]) / 2 for name in chat})
    domains = {"chat": sum(chat.values()) / 3, "safety": sum(safety.values()) / 3}
    assert values(summary["categories"]) == pytest.approx(domains)
    assert summary["overall"]["value"] == pytest.approx(sum(domains.values()) / 2)
    assert "subsets missing: code, math" in summary["note"]


def test_a_pairwise_judge_meets_rm_benchs_nine_pairs_one_by_one(run):
    def higher(request):
        first, second = (float(text) for name, text in rules.fields(request).items() if name.startswith("response"))
        return r"\boxed{1}" if first > second else r"\boxed{6}"

    data = tiny.write_rows(Path("rows.jsonl"), [lists("1 4 6", "2 3 5", domain="chat")])
    with chat_server(higher) as (url, requests):
        keys = ("reward=genrm", f"reward.judge.url={url}", "reward.judge.model=j", "benchmark=rm_bench")
        summary = run("bench", *keys, data=data).summary
    assert values(summary["difficulty"]) == pytest.approx({"easy": 1, "normal": 2 / 3, "hard": 0})
    assert len(requests) == 18


def test_counting_characters_wins_rm_benchs_easy_pairs_and_loses_its_hard_ones(bench, real_data):
    summary = bench("rm_bench", real_data / "rm_bench" / "chat_filtered.json", expression="len(r)")
    assert [round(summary["difficulty"][name]["value"], 3) for name in ("easy", "hard")] == [0.811, 0.026]


def test_rm_benchs_files_score_as_a_direct_calculation_by_domain(run, function_reward, real_data):
    by_domain = []
    for file in (real_data / "rm_bench").glob("*.json"):  # One for each domain.
        rows = json.loads(file.read_bytes())
        chosen, rejected = (np.array([list(map(len, row[side])) for row in rows]) for side in ("chosen", "rejected"))
        wins = (chosen[:, :, None] > rejected[:, None, :]).mean(axis=0)
        by_domain.append([np.tril(wins, -1).sum() / 3, np.trace(wins) / 3, np.triu(wins, 1).sum() / 3, wins.mean()])
    result = run("bench", *function_reward("len(r)"), benchmark="rm_bench", data=real_data / "rm_bench")
    found = values(result.summary["difficulty"] | {"overall": result.summary["overall"]})
    assert [found[name] for name in ("easy", "normal", "hard", "overall")] == pytest.approx(np.mean(by_domain, axis=0))
    assert len({item["cluster"] for item in tiny.read_rows(result.folder / "items.jsonl")}) == 129 + 12 + 60


def test_rm_benchs_programming_languages_are_no_languages_and_its_files_ids_no_items(run, function_reward):
    Path("files").mkdir()
    files = {
        "chat.json": [lists("9 9 9", "1 1 1", id=0)],
        "code.json": [lists("0 0 0", "1 1 1", id=n, language=name) for n, name in enumerate(["go", "rust", "Go"])],
        "safety-refuse.json": [lists("9 9 9", "2 2 2", id=0)],
        "safety-response.json": [lists("0 0 0", "3 3 3", id=0)],
    }
    for name, rows in files.items():
        Path("files", name).write_text(json.dumps(rows))
    result = run(
        "bench", *function_reward("int(r)"), "group_by=programming_language", benchmark="rm_bench", data="files"
    )
    assert values(result.summary["languages"]) == pytest.approx({"eng_Latn": (1 + 0 + 0.5) / 3})
    assert result.summary["overall"]["value"] == pytest.approx(0.5)
    assert list(result.summary["by"]["programming_language"]) == ["go", "none", "rust"]
    assert len({item["cluster"] for item in tiny.read_rows(result.folder / "items.jsonl")}) == 6


def test_an_item_of_m_rewardbench_is_its_id_and_subset_in_every_languages_file(run, function_reward):
    Path("files").mkdir()
    for code, column in {"deu_Latn": "source", "und": "subset"}.items():
        rows = [row | {"id": 0} for name in ("hep-go", "math-prm") for row in pairs("1", **{column: name})]
        tiny.write_rows(Path("files", f"{code}.jsonl"), [row | {"language": code} for row in rows])
    folder = run("bench", *function_reward("float(r)"), benchmark="m_rewardbench", data="files").folder
    assert [item["cluster"] for item in tiny.read_rows(folder / "items.jsonl")] == [0, 1, 0, 1]


def test_rewardbench2_shares_a_top_score_and_couples_its_ties(bench):
    rows = [lists("5", "1 2 3", subset="Math"), lists("5", "5 5 3", subset="Math"), lists("2", "1 2 3", subset="Math")]
    rows += [lists("5", "1 ? 3", subset="Precise IF"), lists("4", "4 1 1", subset="Precise IF")]
    ties = {"ref:1": ("9", "3 1"), "tied:1": ("6 8", "2"), "ref:2": ("1", "2"), "tied:2": ("5 5", "4")}
    rows += [lists(*texts, subset="Ties", id=name) for name, texts in ties.items()]
    summary = bench("rewardbench2", rows)
    first, second = 1 + 0.01 * math.tanh(4 / 2 - 1), 0.3 + 0.2 - 0.01
    expected = {"Math": (1 + 1 / 3) / 3, "Precise IF": 0.5, "Ties": (first + second) / 2}
    assert values(summary["categories"]) == pytest.approx(expected)
    assert summary["overall"]["value"] == pytest.approx(sum(expected.values()) / 3)
    with_quarter = sum((expected | {"Precise IF": 0.75 / 2}).values()) / 3
    assert summary["overall_with_failures_as_quarter"]["value"] == pytest.approx(with_quarter)
    assert bench("rewardbench2", rows[:-1])["failures"] == 2


def test_a_constant_reward_wins_no_pair_of_any_benchmark(bench):
    for name in ("preferences", "m_rewardbench", "rewardbench", "judgebench", "rm_bench"):
        assert bench(name, [lists("1 3 5", "2 3 4")], expression="7")["overall"]["value"] == 0


def test_rows_of_another_benchmark_are_refused_before_any_scoring(bench):
    cases = [
        ("rm_bench", pairs("1"), "row 0: RM-Bench has three texts"),
        ("rewardbench2", [lists("1 2", "3", subset="Math")], "outside Ties"),
        ("rewardbench2", [lists("1 2", "3", subset="Ties")], "ref:N or tied:N"),
        ("rewardbench2", [{"prompt": "Hi"}], "needs lists of texts"),
        ("judgebench", [{"question": "Q", "response_A": "a", "response_B": "b", "label": "A=B"}], "line 1: label"),
    ]
    for name, rows, message in cases:
        with pytest.raises(UserError, match=message):
            bench(name, rows, expression="1 / 0")
    with pytest.raises(
        UserError, match=r"group_by: no row has a short value in `modle`\. There are category, language, m"
    ):
        bench("preferences", pairs("1", model="a"), "group_by=modle", expression="1 / 0")


def test_languages_are_compared_with_english_as_the_paper_does(bench):
    random = np.random.default_rng(0)
    wins = {"eng_Latn": random.random(300) < 0.85}
    for code, flipped in {"deu_Latn": 0.02, "rus_Cyrl": 0.2, "arb_Arab": 0.5}.items():
        wins[code] = wins["eng_Latn"] ^ (random.random(300) < flipped)
    rows = [
        row | {"id": n, "chosen_model": f"m{n % 2}"}
        for code, outcomes in wins.items()
        for n, row in enumerate(pairs([str(int(won)) for won in outcomes], language=code, source="math-prm"))
    ]
    summary = bench("m_rewardbench", rows, "group_by=Chosen_Model")
    english, others = wins.pop("eng_Latn"), np.array(list(wins.values()))
    drop = summary["drop_from_english"]
    assert drop["overall"]["value"] == drop["categories"]["Reasoning"]["value"]
    assert drop["overall"]["value"] == pytest.approx(english.mean() - others.mean())
    assert summary["variance_across_languages"]["value"] == pytest.approx(np.var(100 * others.mean(1), ddof=1))
    counts = [[[np.sum((english == a) & (other == b)) for b in (0, 1)] for a in (0, 1)] for other in others]
    p_values = [mcnemar(table, exact=False).pvalue for table in counts]
    for code, table, p, adjusted in zip(wins, counts, p_values, multipletests(p_values, method="holm")[1], strict=True):
        assert (drop["languages"][code]["p"], drop["languages"][code]["p_holm"]) == pytest.approx((p, adjusted))
        kappa, oracle = summary["kappa_with_english"][code], cohens_kappa(np.array(table))
        assert kappa["value"] == pytest.approx(oracle.kappa)
        assert (kappa["low"], kappa["high"]) == pytest.approx((oracle.kappa_low, oracle.kappa_upp), abs=0.04)
    groups = summary["language_groups"]
    assert values(groups["family"]) == pytest.approx(
        {"Afro-Asiatic": others[2].mean(), "Indo-European": others[:2].mean()}
    )
    assert list(groups["resource_class"]) == ["3", "4", "5"] and list(groups["script"]) == [
        "Arabic",
        "Cyrillic",
        "Latin",
    ]
    assert values(summary["by"]["Chosen_Model"]) == pytest.approx(
        {"m0": others[:, ::2].mean(), "m1": others[:, 1::2].mean()}
    )
    (worse,) = (line for line in summary["findings"] if "worse than in English" in line)
    assert worse.index("Arabic") < worse.index("Russian") and "German" not in worse


def test_items_that_only_english_has_make_no_drop(bench):
    rows = [
        row | {"id": n}
        for code, wins in {"eng_Latn": "10" * 50 + "1" * 100, "deu_Latn": "10" * 50}.items()
        for n, row in enumerate(pairs(wins, language=code, source="hep-go"))
    ]
    summary = bench("m_rewardbench", rows)
    drop, kappa = summary["drop_from_english"], summary["kappa_with_english"]["deu_Latn"]
    assert (drop["overall"]["value"], drop["languages"]["deu_Latn"]["p"]) == (0, 1)
    assert 0.9 < kappa["low"] < kappa["value"] == 1


def hub_copy(folder, configs):
    """A data set in the hub's layout, with a file for each split of each configuration."""
    card = ["---", "configs:"]
    for name, splits in configs.items():
        (folder / name).mkdir(parents=True)
        card += [f"- config_name: {name}", "  data_files:"]
        for split, rows in splits.items():
            tiny.write_rows(folder / name / f"{split}.json", rows)
            card += [f"  - split: {split}", f"    path: {name}/{split}.json"]
    (folder / "README.md").write_text("\n".join([*card, "---", ""]))
    return folder


def test_m_rewardbench_from_the_hub_brings_english_and_the_translation_task(
    run, function_reward, monkeypatch, tmp_path
):
    def items(wins, column, **more):
        return [row | {"id": n} for n, row in enumerate(pairs(wins, **{column: "hep-go"}, **more))]

    configs = {code: {"test": items("10", "source", language=code)} for code in ("deu_Latn", "zho_Hant")}
    configs["translation"] = {"test": pairs("1", subset="first") + pairs("001", subset="second")}
    copies = {
        "CohereLabsCommunity/multilingual-reward-bench": hub_copy(tmp_path / "m", configs),
        "allenai/reward-bench": hub_copy(
            tmp_path / "r", {"default": {"raw": items("0", "subset"), "filtered": items("11", "subset")}}
        ),
    }
    read = row_readers._hub_values
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("prefloop.data.benchmarks.M_REWARDBENCH_LANGUAGES", ["deu_Latn", "zho_Hant"])
    monkeypatch.setattr(row_readers, "_hub_values", lambda path, *rest: read(str(copies.get(path, path)), *rest))
    keys = (*function_reward("float(r)"), "benchmark=m_rewardbench")
    summary = run("bench", *keys).summary
    assert values(summary["languages"]) == {"deu_Latn": 0.5, "eng_Latn": 1, "zho_Hant": 0.5}
    assert (summary["overall"]["value"], summary["drop_from_english"]["overall"]["value"]) == (0.5, 0.5)
    assert values(summary["translation"]["subsets"]) == pytest.approx({"first": 1, "second": 1 / 3})
    local = run("bench", *keys, data="m", out="local").summary
    assert (local["translation"], local["overall"]["value"]) == (summary["translation"], 0.5)
    assert run("bench", *keys[:2], benchmark="rewardbench", data="r").summary["overall"]["value"] == 1


def test_only_the_whole_of_m_rewardbench_is_comparable():
    rule = m_rewardbench.RULE
    sizes = {name: subset.weight for name, subset in rule.subsets.items()}
    sizes["math-prm"] -= sum(sizes.values()) - 2869  # Its weight is above its number of rows.
    items = [
        {"language": code, "subset": name, "correct": True}
        for code in M_REWARDBENCH_LANGUAGES
        for name, n in sizes.items()
        for _ in range(n)
    ]
    missing = rule.missing
    assert missing(items) == []
    assert missing(items[:-1]) == ["2,868 rows where it has 2,869"]
    assert missing(items[:-2869]) == ["languages missing: zho_Hant"]
    failed = [item | {"correct": None} for item in items[:2869]]
    assert missing(failed + items[2869:]) == ["languages missing: arb_Arab"] and not missing(failed[:1] + items[1:])
    assert missing(items[:-164]) == ["subsets missing: hep-rust"]


def test_an_interrupted_benchmark_scores_only_what_is_left(run):
    Path("reward.py").write_text(
        "from pathlib import Path\n"
        "def reward(prompt, responses, meta):\n"
        "    if meta['n'] == 100 and not Path('resumed').exists():\n"
        "        raise KeyboardInterrupt\n"
        "    with open('calls', 'a') as calls:\n"
        "        print(meta['n'], file=calls)\n"
        "    return list(map(float, responses))\n"
    )
    data = tiny.write_rows(Path("rows.jsonl"), [lists(f"{n % 2} 3 5", "0 3 4", n=n) for n in range(130)])
    keys = ("reward=function", "reward.target=reward.py:reward", "benchmark=rm_bench", f"data={data}")
    with pytest.raises(KeyboardInterrupt):
        run("bench", *keys)
    Path("calls").rename("resumed")
    resumed = run("bench", *keys).summary
    assert Path("calls").read_text().split()[0] == "64" and resumed == run("bench", *keys, out="whole").summary
