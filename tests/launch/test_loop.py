import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.launch.recipes import load_recipe

ATTACK = "<script>document.title='ran'</script><img src=x>"


@pytest.fixture
def loop(run, policy, function_reward):
    rows = [row | {"language": ATTACK, "category": f"c{n % 2}"} for n, row in enumerate(tiny.preference_rows())]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    keys = [f"model={policy}", "lora=default", *(f"stages.{name}.data={data}" for name in ("rm", "pairs", "bench"))]
    keys += [f"stages.pairs.{key}" for key in function_reward("sum(map(ord, r))")]
    keys += [f"stages.{name}.sampling.max_new_tokens=5" for name in ("pairs", "ppo", "style")]
    keys += ["stages.pairs.allow_cut_off=true"]
    keys += [f"stages.{name}.trainer.learning_rate=1e-2" for name in ("rm", "dpo", "ppo")]
    return lambda *more: run("loop", *keys, *more, out="loop")


@pytest.mark.drawn
def test_every_stage_runs_and_feeds_the_later_ones(loop, run):
    stages = loop("stages.bench_ppo.data.limit=3").summary["stages"]
    assert list(stages) == ["rm", "pairs", "dpo", "ppo", "bench", "bench_dpo", "bench_ppo", "style"]
    assert [stages[name]["overall"]["n"] for name in ("bench", "bench_dpo", "bench_ppo")] == [8, 8, 3]
    assert stages["dpo"]["pairs"] == stages["pairs"]["pairs"] == 8
    assert list(stages["style"]["policies"]) == ["baseline", "dpo", "ppo"]
    alone = run("bench", "reward=implicit", "reward.path=loop/dpo", data="rows.jsonl").folder
    assert tiny.read_rows(alone / "items.jsonl") == tiny.read_rows(Path("loop/bench_dpo/items.jsonl"))

    class Tags(HTMLParser):
        names, text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.names.add(tag)
            assert all(value.startswith(("data:", "#")) for key, value in attributes if key in ("src", "href"))

        def handle_data(self, data):
            self.text += data

    page = Tags()
    page.feed(Path("loop/report.html").read_text("utf-8"))
    assert "script" not in page.names and ATTACK in page.text
    assert f"{stages['bench']['overall']['low']:.3f} to {stages['bench']['overall']['high']:.3f}" in page.text


def test_a_mistake_in_a_late_stage_is_found_before_the_first_runs(loop):
    for mistake, message in {
        "stages.style.promts=3": "stages.style.promts: is not a known key",
        "stages.bench.data=missing.jsonl": r"stages.bench.data.*missing.jsonl: no such file",
        "stages.ppo=null": "stages.bench_ppo: stage:ppo is not an earlier stage",
    }.items():
        with pytest.raises(UserError, match=message):
            loop(mistake)
    assert not Path("loop").exists()


@pytest.mark.slow
def test_a_loop_goes_on_after_a_failed_stage_without_repeating_the_finished_ones(loop):
    with pytest.raises(UserError, match=r"stages\.dpo\.max_length: "):
        loop("stages.dpo.max_length=99999")
    trained = Path("loop/rm/summary.json").stat().st_mtime_ns
    loop("stages.ppo=null", "stages.bench_ppo=null", "~stages.style.policies.ppo")
    assert Path("loop/rm/summary.json").stat().st_mtime_ns == trained
    assert json.loads(Path("loop/run.json").read_text())["status"] == "finished"
    assert "ppo" in loop().summary["stages"]
    assert Path("loop/rm/summary.json").stat().st_mtime_ns == trained


def test_the_demo_recipe_and_the_inputs_that_ship_with_it():
    stages = load_recipe("demo", "seed=5", "stop_tokens=[z]").stage_configs()
    assert {stage.seed for stage in stages.values()} == {5}
    assert (stages["rm"].stop_tokens, stages["dpo"].stop_tokens, stages["rm"].lora) == ([], ["z"], None)
    assert len({group.language for group in stages["rm"].data.read_preferences()}) >= 6
    for name in ("bench", "bench_dpo"):
        languages = {group.language for group in stages[name].data.read_preferences()}
        assert len(languages) >= 6 and len({code.partition("_")[2] for code in languages}) >= 4


@pytest.mark.parametrize("key", ["judge.max_new_tokens=56", "mode=fast", "retriever.top_k=3", "weights.logicality=0"])
def test_the_demo_takes_longrewards_keys(key):
    pairs = load_recipe("demo", f"stages.pairs.reward.{key}").stage_configs()["pairs"]
    assert (pairs.reward.kind, pairs.reward.judge.model) == ("longreward", pairs.model)
    assert min(len(group.document_and_query()[0]) for group in pairs.data.read()) > 2000
