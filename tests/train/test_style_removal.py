import shutil
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import weights
from scipy.special import expit
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.data.sources import DataConfig
from prefloop.data.text.style_features import FEATURES, style_levels
from prefloop.launch.recipes import load_recipe
from prefloop.train.preference.style_removal import StyleTerm, rebalanced


@pytest.mark.slow
def test_each_removal_cuts_the_planted_bias_and_keeps_the_content(run, policy):
    data = tiny.write_rows(Path("biased.jsonl"), planted.preferences(3200, seed=0))
    matched = tiny.write_rows(Path("matched.jsonl"), planted.preferences(300, seed=1, biased=False))
    keys = (f"model={policy}", f"data={data}", "batch_size=32", "trainer.learning_rate=3e-3")
    keys += ("trainer.activation_checkpointing=false", "trainer.save_strategy=no")
    rewards = {
        switch: ("reward=model", f"reward.path={run('rm', *keys, switch).folder}")
        for switch in ("style_term=false", "style_term=true", "rebalance=true")
    }
    plain = rewards["style_term=false"][1].replace("reward.", "reward.base.")
    rewards["wrapper"] = ("reward=debiased", "reward.base=model", plain, f"reward.data={data}", "reward.data.limit=500")
    effects, accuracy = {}, {}
    for name, reward_keys in rewards.items():
        reward = load_recipe("score", *reward_keys, f"data={data}").reward.load()
        prompt = [{"role": "user", "content": "2 7"}]
        effects[name] = planted.style_effects(
            lambda texts, reward=reward, prompt=prompt: [s.value for s in reward.score([Group(0, prompt, texts)])[0]]
        )
        accuracy[name] = run("bench", *reward_keys, data=matched).summary["overall"]["value"]
    print(effects, accuracy)
    bias = effects.pop("style_term=false")
    assert (bias > 0.8).all()  # The labels have 1.25 for bold and 1.9 for length.
    for name, left in effects.items():
        assert (abs(left) <= bias * (0.5 if name == "rebalance=true" else 0.25)).all()
        assert accuracy[name] >= accuracy["style_term=false"] - 0.02


def test_rebalanced_rows_have_the_same_style_on_both_sides():
    groups = DataConfig.model_validate(tiny.write_rows(Path("p.jsonl"), planted.preferences(1000, seed=0))).read()
    gaps = np.array([np.subtract(*style_levels(group.responses)) for group in groups])[:, [0, 2]]
    places = rebalanced(groups, FEATURES)
    assert len(places) == 1000 and (gaps.mean(0) > 0.15).all()
    assert gaps[places].mean(0) == pytest.approx([0, 0], abs=0.02)
    assert gaps[rebalanced(groups, ["bold"])].mean(0)[0] > 0.15


def test_the_wrapper_adds_a_taste_on_purpose_and_keeps_failures(run, function_reward):
    base = [key.replace("reward", "reward.base", 1) for key in function_reward("None if r == '?' else 10")]
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Q", "responses": ["a", "a b c", "# a", "?"]}])
    keys = ("reward=debiased", *base, f"data={data}")
    result = run("score", *keys, "reward.prefer.length=-0.5", "reward.prefer.headings=-2")
    (row,) = tiny.read_rows(result.folder / "scores.jsonl")
    assert row["scores"] == [9.5, 9, 7.5, None] and row["details"][0] == {"base_score": 10}
    for mistake, message in {
        "seed=1": "reward: needs `data`",
        f"reward.data={data}": "reward.data: gives 3 scored pairs",
        "reward.prefer.italics=1": "reward.prefer.italics",
        "reward.base.paht=x": "reward.base.paht: is not a known key",
    }.items():
        with pytest.raises(UserError, match=message):
            run("score", *keys, mistake)


def test_the_style_term_takes_ties_and_lists_and_survives_a_resume(run, policy):
    rows = planted.preferences(12, seed=0)
    rows[0] |= {"strength": 0}
    ranked = [{"prompt": "Q", "responses": ["**a**", "b b b", "c"], "ranks": [1, 2, 2]}]
    files = [
        tiny.write_rows(Path(name), content) for name, content in {"pairs.jsonl": rows, "lists.jsonl": ranked}.items()
    ]
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=5, save_steps=2, save_total_limit=9)
    keys += [f"model={policy}", f"data.sources=[{','.join(files)}]", "batch_size=4", "use_ties=true", "rebalance=true"]
    whole = run("rm", *keys, "style_term=true", out="whole")
    weights.interrupt(shutil.copytree("whole", "cut"), after=2)
    assert run("rm", *keys, "style_term=true", out="cut").summary == whole.summary
    weights.assert_same("cut", "whole", atol=1e-7)
    assert weights.largest_change(weights.saved("whole"), weights.saved(run("rm", *keys).folder)) > 1e-3


def two_tastes(count=1500):
    """Length is worth 1.2 log-odds for each doubling in `zh` and nothing in `en`. `th` has four pairs."""
    random, groups = np.random.default_rng(0), []
    for index in range(count):
        language = "th" if index < 4 else ("zh", "en")[index % 2]
        sizes = random.integers(1, 40, 2)
        first_wins = random.random() < expit((language == "zh") * 1.2 * np.subtract(*np.log2(1 + sizes)))
        responses = ["w " * size for size in sizes[:: 1 if first_wins else -1]]
        groups.append(Group(index, [{"role": "user", "content": f"Q{index}"}], responses, 1, language))
    return groups


def test_each_language_gets_its_own_term_and_a_rare_one_stays_near_the_others(tmp_path):
    groups = two_tastes()
    pooled, single = StyleTerm(groups, FEATURES, ["language", "source"]), StyleTerm(groups, FEATURES, [])
    for term in (pooled, single):
        term.observe(((row, [0.0, 0.0]) for row in range(len(groups))), by_strength=False)
    by_language = {code: term["length"] for code, term in pooled.estimates_by_language().items()}
    for code in ("zh", "en"):
        gaps = [np.subtract(*style_levels(group.responses))[0] for group in groups if group.language == code]
        alone = GLM(np.ones(len(gaps)), np.array(gaps), Binomial()).fit()
        assert by_language[code]["value"] == pytest.approx(alone.params[0], abs=0.03)
        assert by_language[code]["high"] - by_language[code]["value"] == pytest.approx(1.96 * alone.bse[0], rel=0.2)
    assert 0 < by_language["th"]["value"] < 1.2 and 0.3 < single.estimates()["length"]["value"] < 0.7
    for saved in (single, pooled):  # A checkpoint with one term for all goes on with one.
        saved.save(tmp_path)
        resumed = StyleTerm(groups, FEATURES, ["language", "source"])
        resumed.load(tmp_path)
        assert [resumed.of(row) for row in range(8)] == [saved.of(row) for row in range(8)]


def test_the_wrapper_corrects_each_language_by_its_own_slope(function_reward):
    base = function_reward(
        "__import__('math').log2(1 + len(r.split())) * (2 if int(prompt[0]['content'][1:]) % 2 else 0)"
    )
    data = tiny.write_rows(Path("rows.jsonl"), [group.to_row() for group in two_tastes()[4:]])
    keys = ("reward=debiased", *(key.replace("reward", "reward.base", 1) for key in base), f"reward.data={data}")
    reward = load_recipe("score", *keys, "reward.by_language=true", f"data={data}").reward.load()

    def left(prompt, language):
        short, long = reward.score(
            [Group(0, [{"role": "user", "content": prompt}], ["w", "w w w"], language=language)]
        )[0]
        return long.value - short.value

    assert [left("Q1", "English"), left("Q2", "zho_Hans"), left("Q1", "und")] == pytest.approx([0, 0, 1], abs=0.05)
