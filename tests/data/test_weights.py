"""A source's weight in the jobs that take distinct prompts."""

from collections import Counter
from pathlib import Path

import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.core.files import write_json
from prefloop.core.run_folder import RunFolder
from prefloop.data.records import distinct_prompts
from prefloop.data.sources import DataConfig, weighted_prompts
from prefloop.eval.style import StyleConfig, _draw_prompts
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job


def source(name, prompts, weight=1):
    rows = [{"prompt": prompt, "chosen": f"yes {n}", "rejected": "no"} for n, prompt in enumerate(prompts)]
    return {"path": tiny.write_rows(Path(f"{name}.jsonl"), rows), "weight": weight}


def numbered(name, count):
    return [f"{name}{n}" for n in range(count)]


def times_drawn(*sources):
    data = DataConfig.model_validate(list(sources))
    prompts, draws = weighted_prompts(data)
    assert list(prompts) == list(distinct_prompts(data.read()))
    return Counter(prompts[index].prompt[0]["content"] for index in draws)


def test_without_weights_each_prompt_is_drawn_once_in_order():
    prompts, draws = weighted_prompts(DataConfig.model_validate([source("a", "xyxz"), source("b", "wy")]))
    assert ([group.prompt[0]["content"] for group in prompts], draws) == (list("xyzw"), [0, 1, 2, 3])


def test_weights_5_and_1_draw_prompts_5_to_1_however_many_rows_a_prompt_has():
    assert times_drawn(source("a", "xxxy", 5), source("b", "zzw")) == {"x": 5, "y": 5, "z": 1, "w": 1}


def test_a_prompt_in_two_sources_takes_the_higher_weight():
    assert times_drawn(source("a", "xy", 2), source("b", "yz", 3)) == {"x": 2, "y": 3, "z": 3}


@pytest.mark.parametrize("rows_per_prompt", [1, 10])
def test_a_fraction_is_one_of_the_prompts(rows_per_prompt):
    times = times_drawn(source("a", numbered("a", 20) * rows_per_prompt, 0.25), source("b", numbered("b", 4), 1.5))
    assert sorted(count for prompt, count in times.items() if prompt[0] == "a") == [1] * 5
    assert sorted(count for prompt, count in times.items() if prompt[0] == "b") == [1, 1, 2, 2]


def test_style_draws_its_prompts_by_weight():
    sources = [source("a", numbered("a", 1000), 5), source("b", numbered("b", 1000))]
    drawn = [group.prompt[0]["content"] for group in _draw_prompts(StyleConfig(data=sources, prompts=120))]
    assert len(set(drawn)) == 120
    # Five sixths are 100, with a standard deviation of 4. An even draw would give 60.
    assert 88 <= sum(prompt[0] == "a" for prompt in drawn) <= 112


@pytest.fixture
def pairs_config(policy, function_reward):
    def config(first_weight, second_weight):
        first, second = source("a", numbered("a", 5)), source("b", numbered("b", 5))
        sources = f"[{{path:{first['path']},weight:{first_weight}}},{{path:{second['path']},weight:{second_weight}}}]"
        keys = ["sampling.n=2", "sampling.max_new_tokens=4", "allow_cut_off=true", f"model={policy}", "out=out"]
        return load_recipe("pairs", *function_reward("sum(map(ord, r))"), *keys, f"data.sources={sources}")

    return config


def test_pairs_refuses_a_weight_above_1_and_the_advised_weights_mix_5_to_1(pairs_config):
    with pytest.raises(UserError, match=r"^data\.sources\.0\.weight: 5 would have no effect.* 1 and 0\.2"):
        run_job(pairs_config(5, 1))
    assert run_job(pairs_config(1, 0.2)).summary["prompts"] == 5 + 1


def test_a_finished_run_with_a_weight_that_is_now_refused_is_still_finished(pairs_config):
    config, folder = pairs_config(5, 1), RunFolder(Path("out"))
    folder.path.mkdir()
    folder.start("pairs", config.identity())
    write_json(folder.path / "summary.json", {"pairs": 10})
    folder.end("finished", 1)
    assert run_job(config).summary == {"pairs": 10}


def test_the_monitor_refuses_a_weight_above_1(run, policy, preferences):
    with pytest.raises(UserError, match=r"^monitor\.data\.weight: 2 would have no effect"):
        run("dpo", f"monitor.data.path={preferences}", "monitor.data.weight=2", model=policy, data=preferences)
