"""HelpSteer3's recipes, with a tiny model and local files in place of theirs."""

import pytest
import tiny
import verdict_task
from server import chat_server

SMALL = ("sampling.max_new_tokens=5", "batch_size=4", "trainer.max_steps=2", "trainer.warmup_steps=0")


@pytest.fixture
def files(tmp_path):
    """A folder with HelpSteer3's two splits."""
    rows = [row | {"language": "en"} for row in tiny.preference_rows(12)]
    (folder := tmp_path / "set").mkdir()
    tiny.write_rows(folder / "train.jsonl", rows[:8])
    tiny.write_rows(folder / "validation.jsonl", rows[8:])
    return folder


def test_rloo(run, policy, scorer, files):
    data = [f"{key}.{setting}" for key in ("data", "monitor.data") for setting in (f"path={files}", "config=null")]
    summary = run("helpsteer3/rloo", *SMALL, *data, f"reward.path={scorer}", model=policy, max_length=256).summary
    assert (summary["rollouts"], summary["monitor"]["prompts"]) == (2 * 4 * 4, 4)


@pytest.mark.slow
def test_rounds_add_the_judges_pairs_to_the_reward_models_data(run, policy, files):
    data = [
        f"{key}.{setting}"
        for key in ("pairs.data", "rm.eval_data", "rloo.data", "compare.data")
        for setting in (f"path={files}", "config=null")
    ]
    keys = [*data, f"rm.data.sources=[{files}/train.jsonl,'rounds:pairs']", *(f"rloo.{key}" for key in SMALL)]
    keys += ["pairs.data.weight=1", "pairs.sampling.max_new_tokens=5", "pairs.allow_cut_off=true"]
    keys += ["compare.sampling.max_new_tokens=5", "pairs.reward.judge.model=judge"]
    with chat_server(lambda request: f"[[{1 + request['seed'] % 10}]]") as (url, _):
        keys = [f"stages.{key}" for key in (*keys, f"pairs.reward.judge.url={url}")]
        summary = run("helpsteer3/rounds", *keys, model=policy, max_length=256, rounds=2).summary
    stages = summary["stages"]
    assert stages["rm.round2"]["rows"] == 8 + stages["pairs"]["pairs"] + stages["pairs.round2"]["pairs"] > 16
    assert [gate["name"] for gate in summary["rounds"][1]["gates"]] == ["no language worse", "length"]
    assert stages["rloo.round2"]["monitor"]["mean"]["second_reward"]["n"] == 4


@pytest.fixture
def helpsteer3(tmp_path):
    """Its own columns, in two splits."""
    rows = [row | {"domain": ("general", "multilingual")[row["id"] % 2]} for row in verdict_task.rows(12)]
    (folder := tmp_path / "set").mkdir()
    tiny.write_rows(folder / "train.jsonl", rows[:8])
    tiny.write_rows(folder / "validation.jsonl", rows[8:])
    return [f"data={folder}/train.jsonl", f"eval_data={folder}/validation.jsonl", "max_length=1024", *SMALL[1:]]


@pytest.mark.parametrize(("recipe", "pairs"), {"english": 4, "multilingual": 4, "single_gpu": 8, "small": 8}.items())
def test_reward_models(run, policy, helpsteer3, recipe, pairs):
    summary = run(f"helpsteer3/{recipe}", *helpsteer3, model=policy).summary
    assert (summary["steps"], summary["pairs"], summary["validation"]["pairs"]) == (2, pairs, pairs // 2)


def test_the_generative_reward_model(run, helpsteer3):
    keys = ["warm_start.epochs=12", "warm_start.batch_size=1", "warm_start.learning_rate=1e-2"]
    keys += ["sampling.max_new_tokens=16", "trainer.activation_checkpointing=false"]
    summary = run("helpsteer3/generative", *helpsteer3, *keys, model=tiny.save("start", initializer_range=0.1)).summary
    assert (summary["warm_start"]["steps"], summary["steps"], summary["pairs"]) == (48, 2, 4)
