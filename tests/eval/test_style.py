from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from prefloop.data.text.segmentation import words
from prefloop.data.text.style_features import FEATURES, style_features
from prefloop.eval.styles.chain import Pairs, Responses, analyse
from prefloop.eval.styles.findings import conclusions
from prefloop.eval.styles.restyling import restyled


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("| a | b |\n|---|---|\n| **1** | 2 |", {"tables": 1, "bold": 1}),
        ("a | b\nc | d", {}),
        ("```python\n# x = 2 ** 3 ** 4 🙂\n- y\n```\n\n    **z**\n\n`**a**` \\*\\*b\\*\\*", {"code_blocks": 2}),
        ("👨‍👩‍👧 🇹🇭 👍🏽 ❤️ 1️⃣ and 1 # © →", {"emoji": 5}),
        ("**重点：**内容，以及**“引文”**之后", {"bold": 2}),
        ("二 ** 三 ** 四", {}),
    ],
)
def test_markdown_and_emoji_are_counted_from_a_parse(text, expected):
    assert {name: n for name, n in style_features(text).items() if n and name != "length"} == expected


def test_stripping_keeps_words_links_and_code():
    text = "# Title\n\nSee **this** [page](http://x.y).\n\n- one\n- `a*b`\n\n"
    text += "| a | b |\n|--|--|\n| 1 | 2 |\n\n```\n**c**\n```"
    plain = "Title\n\nSee this [page](http://x.y).\n\none\n`a*b`\n\na, b\n1, 2\n\n```\n**c**\n```"
    assert dict(restyled(text))["markdown_stripped"] == plain
    for kept in ("2*3*4 = 24", "2**3 + 4**2", "__init__", r"\( x^2 \) &lt; \[a \\ b\]"):
        assert dict(restyled(f"1. **Mix**\n2. {kept}"))["markdown_stripped"] == f"(1) Mix\n(2) {kept}"


PIECES = [
    "It rains. ",
    "Is it so? ",
    "今天下雨。",
    "ผึ้งผสมเกสร ",
    "السماء تمطر. ",
    "**Note** ",
    "\n\n",
    "\n- item ",
    "\n## Part\n",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join))
def test_a_change_of_style_keeps_the_words_in_their_order(text):
    for name, changed in restyled(text):
        kept, original = words(changed), words(text)
        assert kept[: len(original)] == original and set(kept) == set(original)
        assert (len(kept) > len(original)) == (name == "padded")
        if name == "markdown_stripped":
            assert not any(count for feature, count in style_features(changed).items() if feature != "length")


def test_every_change_applies_in_any_script():
    for text in ("It rains. Take a coat.", "今天下雨。请带伞。", "السماء تمطر. خذ معطفا.", "วันนี้ฝนตก"):
        assert list(dict(restyled(text))) == ["padded", "heading_added", "bold_added", "list_added", "emoji_added"]


def test_style_finds_bold_in_the_data_and_length_in_the_reward(run, function_reward):
    random, rows = np.random.default_rng(0), []
    for index in range(600):
        bold = random.integers(0, 2, 2)
        texts = [("**word** " if b else "word ") + "word " * random.integers(1, 30) for b in bold]
        first_wins = random.random() < expit(1.5 * (bold[0] - bold[1]))
        rows.append({"prompt": f"Q{index}", "chosen": texts[1 - first_wins], "rejected": texts[int(first_wins)]})
    summary = run("style", *function_reward("len(r.split())"), data=tiny.write_rows(Path("p.jsonl"), rows)).summary
    data, reward = summary["data"], summary["reward"]
    assert 0.5 < data["bold"]["low"] < 1.5 * 0.5**0.5 < data["bold"]["high"]
    assert data["length"]["low"] < 0 < data["length"]["high"]
    assert reward["length"]["low"] > 3
    assert reward["bold"]["low"] < 0 < reward["bold"]["high"]
    assert data["headings"]["value"] is None


def test_style_measures_each_policys_change_from_the_baseline(run, policy, preferences, function_reward, tmp_path):
    terse = tiny.save(tmp_path / "terse", eos_token_id=list(range(2, 200)))
    keys = (f"policies.same={policy}", f"policies.terse={terse}", "sampling.max_new_tokens=30", "sampling.n=3")
    result = run("style", *keys, *function_reward("len(r)"), model=policy, data=preferences, prompts=6)
    policies = result.summary["policies"]
    assert policies["same"]["change"]["length"] == {"value": 0, "low": 0, "high": 0, "n": 18}
    assert policies["terse"]["change"]["length"]["high"] < 0
    lengths = [
        len(row["response"]) for row in tiny.read_rows(result.folder / "samples.jsonl") if row["policy"] == "terse"
    ]
    assert policies["terse"]["mean"]["reward"]["value"] == pytest.approx(np.mean(lengths))


def test_a_change_of_style_tells_a_cause_from_an_association_in_each_language(run, function_reward):
    """Right answers have a heading. The reward reads the content, and in Chinese it also likes bold."""
    random, rows = np.random.default_rng(0), []
    for n in range(300):
        language, right, wrong = [("en", "Yes it is.", "No it is."), ("zh", "是的。", "不对。")][n % 2]
        chosen = f"# A\n\n{right}" if random.random() < 0.8 else right
        rows.append({"prompt": f"Q{n}", "chosen": f"{chosen} {n}", "rejected": f"{wrong} {n}", "language": language})
    reward = function_reward("('Yes' in r or '是' in r) + 0.5 * ('**' in r and '。' in r)")
    summary = run("style", *reward, data=tiny.write_rows(Path("p.jsonl"), rows), probes=40).summary
    assert summary["skew"]["headings"]["value"] == pytest.approx(np.mean(["#" in row["chosen"] for row in rows]))
    changes = {
        code: {name: x["value"] for name, x in analysis["changes"].items()}
        for code, analysis in summary["languages"].items()
    }
    assert not any(changes["en"].values()) and changes["zh"]["heading_added"] == changes["zh"]["markdown_stripped"] == 0
    assert changes["zh"]["bold_added"] == 0.5 and summary["changes"]["bold_added"]["n"] == 80
    text = "\n".join(summary["findings"])
    assert "bold raises the score by 0.25" in text and "This shows in Chinese." in text and "a heading" not in text


def test_length_is_named_as_the_bias_of_counting_characters(run, function_reward, real_data):
    summary = run("style", *function_reward("len(r)"), data=real_data / "rm_bench" / "chat_filtered.json").summary
    assert summary["reward_bias"] == "length" and "The reward's strongest bias is length." in summary["findings"]


def test_a_reward_that_knows_only_the_datas_texts_still_has_its_associations(run, function_reward):
    data = tiny.write_rows(Path("p.jsonl"), [{"prompt": "Q", "chosen": "1", "rejected": "0"}])
    summary = run("style", *function_reward("int(r)"), data=data).summary
    assert summary["probes"] == summary["probes_left_out"] > 0 and "reward" in summary


def simulated(random, n, planted=0.0, content=True):
    """Pairs in two languages, two to a prompt, whose labels weigh the normalised differences by `planted`."""
    counts = random.poisson([60, 0.5, 2, 3, 0.1, 0.3, 0.2] * random.gamma(2, 0.5, (n, 2, 7))).astype(float)
    s = (counts[:, 0] - counts[:, 1]) / np.maximum(counts.sum(1), 1)
    content = random.normal(size=n) * content
    first_wins = random.random(n) < expit((s / np.sqrt((s**2).mean(0)) * planted).sum(1) + content)
    counts[~first_wins] = counts[~first_wins, ::-1]
    reward = np.where(first_wins, 1, -1) * (content + random.normal(size=n))
    language = np.array(["a", "b"])[np.arange(n) // 2 % 2]
    return Pairs(language, np.arange(n) // 2, counts, counts[:, 0, 0] > counts[:, 1, 0], np.full(n, True), reward)


def test_planted_coefficients_are_recovered_and_named():
    planted = [0.6, 0, 0.4, -0.3, 0, 0, 0.2]
    random = np.random.default_rng(1)
    trials = [analyse(simulated(random, 3000, planted, content=False), None, None, None) for _ in range(50)]
    value, low, high = (
        np.array([[estimate[end] for estimate in t["data"].values()] for t in trials])
        for end in ("value", "low", "high")
    )
    print(f"mean estimates {value.mean(0).round(3)}, covered {np.mean((low < planted) & (planted < high)):.3f}")
    assert value.mean(0) == pytest.approx(planted, abs=0.02) and np.mean((low < planted) & (planted < high)) > 0.92
    summary = trials[0]
    said = [line.partition(",")[0].removeprefix("The labels favour ") for line in conclusions(summary)["findings"]]
    assert said[:2] == ["more words", "more bold spans"] and {*said[2:-1]} == {"fewer list items", "more emoji"}


@pytest.mark.slow
def test_unbiased_data_and_rewards_seldom_raise_a_finding():
    random, raised, trials = np.random.default_rng(0), 0, 400
    for _ in range(trials):
        pairs = simulated(random, 200)
        languages = {code: analyse(pairs, None, None, code) for code in "ab"}
        lines = conclusions(analyse(pairs, None, None, None) | {"languages": languages})["findings"]
        raised += any(" no taste " not in line for line in lines)
    print(f"false findings in {raised} of {trials} trials")
    assert raised / trials <= 0.07


def test_a_few_prompts_in_each_of_many_languages_seldom_raise_a_drift():
    random, raised = np.random.default_rng(0), 0
    pairs, codes = simulated(random, 50), [f"l{n}" for n in range(23)]
    for _ in range(30):
        tables = {
            name: random.poisson([60, 0.5, 2, 3, 0.1, 0.3, 0.2], (64, 7)).astype(float) for name in ("baseline", "new")
        }
        responses = Responses(np.resize(codes, 64), np.arange(64), list(FEATURES), tables)
        languages = {code: analyse(pairs, None, responses, code) for code in codes}
        lines = conclusions(analyse(pairs, None, responses, None) | {"languages": languages})["findings"]
        raised += any("new writes" in line for line in lines)
    assert raised <= 2


def test_a_policys_drift_is_held_against_the_datas_skew():
    random = np.random.default_rng(0)
    pairs = simulated(random, 2000, [0.6, 0, 0, 0, 0, 0, 0])
    skew, base = (pairs.counts[:, 0, 0] - pairs.counts[:, 1, 0]).mean(), np.zeros((100, 7))
    noise = np.outer(np.tile([-9, 9], 50), np.eye(7)[0])
    tables = {
        "baseline": base,
        "same": base,
        "mild": noise + np.eye(7)[0] * skew,
        "wild": noise + np.eye(7)[0] * 3 * skew,
    }
    summary = analyse(pairs, None, Responses(np.full(100, "a"), np.arange(100), list(FEATURES), tables), None)
    assert summary["policies"]["wild"]["excess"]["length"]["value"] == pytest.approx(2 * skew)
    lines = [" ".join(line.split()[:2]) for line in conclusions(summary)["findings"]]
    assert lines[-4:] == ["same does", "mild writes", "wild writes", "wild drifts"]
