import json
import shutil
from pathlib import Path

import killing
import pytest
import tiny
import weights

from prefloop.core.errors import UserError
from prefloop.eval.gates import Candidate, Gates
from prefloop.models.loading.locations import read_metadata

RECIPE = """
job: loop
rounds: 2
stages:
  pairs:
    job: pairs
    data: rows.jsonl
    reward: {kind: function, target: "taste.py:reward"}
    sampling: {n: 4, max_new_tokens: 5}
    allow_cut_off: true
  rm: {job: rm, data: "rounds:pairs", trainer: {learning_rate: 1e-2}}
  align:
    job: rloo
    data: rows.jsonl
    reward: {kind: model, path: "stage:rm"}
    sampling: {max_new_tokens: 5}
    batch_size: 4
    trainer: {learning_rate: 1e-2, max_steps: 6, save_steps: 2}
  compare:
    job: compare
    data: rows.jsonl
    policies: {new: "stage:align"}
    reward: ${stages.pairs.reward}
    sampling: {max_new_tokens: 5}
"""
CHAIN = [f"stages.dpo.{key}" for key in ("job=dpo", "model=stage:align", "data=stage:pairs", "monitor.data=rows.jsonl")]


@pytest.fixture
def keys(policy):
    Path("taste.py").write_text("def reward(prompt, responses):\n    return [sum(map(ord, r)) for r in responses]\n")
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": row["prompt"], "language": "en"} for row in tiny.preference_rows()])
    Path("own.yaml").write_text(RECIPE)
    return "own.yaml", f"model={policy}"


def model_of(stage):
    return json.loads(Path(stage, "run.json").read_text())["identity"]["model"]


def written(loop):
    return {file.parent.name: file.stat().st_mtime_ns for file in Path(loop).glob("*/summary.json")}


@pytest.mark.slow
def test_a_loop_that_was_killed_in_its_second_round_ends_with_the_same_weights(run, keys):
    killing.kill_once("killed/align.round2/checkpoints/*/complete", *keys, "out=killed")
    before = written("killed")
    assert before.keys() == {"pairs", "rm", "align", "compare", "pairs.round2", "rm.round2"}
    resumed, whole = run(*keys, out="killed").summary, run(*keys, out="whole").summary
    assert written("killed").items() > before.items()
    weights.assert_same("killed/align.round2", "whole/align.round2", atol=0)
    assert resumed["stages"]["compare.round2"] == whole["stages"]["compare.round2"]

    assert whole["policy"] == "align.round2" and [row["promoted"] for row in whole["rounds"]] == [True, True]
    assert model_of("whole/pairs.round2") == model_of("whole/align.round2") != model_of("whole/align")
    assert model_of("whole/rm.round2") == model_of("whole/rm")
    assert (whole["stages"]["rm"]["rows"], whole["stages"]["rm.round2"]["rows"]) == (8, 16)
    later = run("dpo", "trainer.learning_rate=0", model="whole", data="whole/pairs").folder
    assert weights.largest_change(weights.saved(later), weights.saved("whole/align.round2")) == 0


@pytest.mark.slow
@pytest.mark.drawn
def test_a_round_that_fails_a_gate_is_not_promoted_and_the_report_says_why(run, keys):
    gates = ("gates.require=['rm.rows > 10']", "gates.max_length_growth=9", "rounds=3", "lora=default")
    summary = run(*keys, *gates, "stages.align.trainer.max_steps=2", out="loop").summary
    assert [row["promoted"] for row in summary["rounds"]] == [False, True, True]
    assert model_of("loop/align.round2") == model_of("loop/align") != model_of("loop/align.round3")
    assert read_metadata("loop/align.round3").reference.endswith("align.round2/model")
    assert Path("loop/pairs/scored.jsonl").read_text() != Path("loop/pairs.round2/scored.jsonl").read_text()
    assert "Round 1 was not promoted: rm.rows is 8." in Path("loop/report.html").read_text("utf-8")

    before = written("loop")
    strict = run(
        *keys, *gates, "stages.align.trainer.max_steps=2", "gates.require=['rm.rows > 99']", rounds=2, out="loop"
    )
    assert strict.summary["policy"] is None and written("loop") == before
    with pytest.raises(UserError, match="promoted no policy"):
        run("dpo", model="loop", data="loop/pairs")


@pytest.mark.slow
def test_a_changed_setting_reruns_only_what_depends_on_it_and_loses_nothing(run, keys):
    keys = (*keys, "rounds=1", "stages.align.trainer.max_steps=1")
    run(*keys, out="loop")
    first = written("loop")
    run(*keys, "stages.align.kl_coef=1", "stages.align.trainer.learning_rate=0.1", out="loop")
    second = written("loop")
    assert {name for name in first if first[name] != second[name]} == {"align", "compare"}
    assert second["align.superseded1"] == first["align"]
    run(*keys, out="loop")
    assert written("loop").items() > first.items()

    one, other = (written(run(*keys, f"stages.compare.sampling.max_new_tokens={n}").folder) for n in (3, 4))
    assert {name for name in one if one[name] != other[name]} == {"compare"}


@pytest.mark.slow
def test_an_adapter_keeps_its_base_when_that_stage_is_set_aside_or_its_loop_is_deleted(run, policy, preferences):
    stages = {"sft": {"job": "sft"}, "dpo": {"job": "dpo", "model": "stage:sft", "lora": "default"}}
    stages = {
        name: keys | {"data": str(preferences), "trainer": {"learning_rate": 0.01}} for name, keys in stages.items()
    }
    Path("own.yaml").write_text(json.dumps({"job": "loop", "model": str(policy), "stages": stages}))

    def scores(kind, path):
        result = run("score", f"reward.path={path}", reward=kind, data=preferences, out="scored")
        rows = tiny.read_rows(result.folder / "scores.jsonl")
        shutil.rmtree("scored")
        return rows

    first = run("own.yaml").folder
    run("rm", "trainer.learning_rate=0.01", model=first / "sft", lora="default", data=preferences, out="rm")
    expected = scores("model", "rm"), scores("implicit", first / "dpo")
    second = run("own.yaml", "stages.look.job=inspect", f"stages.look.data={preferences}").folder
    run("own.yaml", "stages.sft.trainer.learning_rate=0.05", out=first)
    assert (scores("model", "rm"), scores("implicit", first / "dpo.superseded1")) == expected
    shutil.rmtree(first / "sft.superseded1")
    with pytest.raises(UserError, match="adapter for weights that are no longer in"):
        scores("model", "rm")
    shutil.rmtree(first)
    assert scores("implicit", second / "dpo") == expected[1]


def test_gates_that_nothing_measures_are_refused_before_any_stage_runs(run, keys):
    for mistake, message in {
        ("gates.no_warnings=true",): r"gates.no_warnings: needs stages.align.monitor.data",
        ("gates.no_language_worse=true", "stages.compare=null"): "needs a `compare` stage",
        ("gates.require=['bench.overall > 1']",): "must start with a stage",
        ("gates.require=['rm.rows is big']",): "is not a figure",
        (*CHAIN, "gates.max_length_growth=1", "stages.compare=null"): "a monitor sees only its own stage",
        (*CHAIN, "gates.no_warnings=true"): r"needs stages.align.monitor.data$",
        ("gates.no_language_worse=true", "stages.compare.model=old.jsonl"): "stages.compare.model: must be ",
        ("model=loop/align",): "out: holds `model`",
        ("promote=rm",): "promote: must be a stage whose job",
    }.items():
        with pytest.raises(UserError, match=message):
            run(*keys, *mistake, out="loop")
    assert not Path("loop").exists()


def verdict(run, function_reward, gates, old, new):
    """The gate's, on answers that start with their reward, by language."""
    rows = [{"id": f"{code}{n}", "prompt": f"{code} {n}", "language": code} for code in old for n in range(30)]
    for name, answers in {"old": old, "new": new}.items():
        samples = [{"id": f"{code}{n}", "response": answer(n)} for code, answer in answers.items() for n in range(30)]
        tiny.write_rows(Path(f"{name}.jsonl"), samples)
    keys = ("model=old.jsonl", "policies.new=new.jsonl", f"data={tiny.write_rows(Path('rows.jsonl'), rows)}")
    summary = run("compare", *keys, *function_reward("float(r.split()[0]) if r[0].isdigit() else None")).summary
    (found,) = Gates(**gates).verdicts(Candidate("a", {"a": False}, ("compare", "new")), {"a": {}, "compare": summary})
    return found["passed"], found["reason"]


def test_one_language_that_is_worse_beyond_chance_fails_a_policy_that_is_better_overall(run, function_reward):
    old = dict.fromkeys(["de", "th", "ar"], lambda n: "5")
    new = {"de": lambda n: f"{9 + n % 2}", "th": lambda n: f"{3 + n % 2}", "ar": lambda n: f"{1.9 + 6 * (n % 2)}"}
    passed, reason = verdict(run, function_reward, {"no_language_worse": True}, old, new)
    assert not passed and reason.startswith("worse beyond chance in th by -1.5") and " ar " not in reason
    assert verdict(run, function_reward, {"no_language_worse": True}, old, new | {"th": new["de"]})[0]


def test_what_could_not_be_measured_fails_its_gate(run, function_reward):
    old = dict.fromkeys(["de", "th"], lambda n: "5")
    new = {"de": lambda n: f"{9 + n % 2}", "th": lambda n: "garbage" if n > 5 else "9"}
    found = verdict(run, function_reward, {"no_language_worse": True}, old, new)
    assert found == (False, "most answers in th could not be scored")
    quiet, warning = {"warnings": [], "too_few": False}, {"warnings": [{"message": "it is bad"}]}
    for first, passed in [({}, True), ({"too_few": True}, False), (warning, False)]:
        summaries = {"a": {"monitor": quiet | first}, "b": {"monitor": quiet}}
        (gate,) = Gates(no_warnings=True).verdicts(Candidate("b", {"a": True, "b": True}, None), summaries)
        assert gate["passed"] == passed


@pytest.mark.parametrize(("limit", "expected"), [(0.2, False), (0.3, True)])
def test_the_length_gate(run, function_reward, limit, expected):
    old, new = {"en": lambda n: "1 b c d"}, {"en": lambda n: "1 b c d" + " e e" * (n % 2)}
    passed, reason = verdict(run, function_reward, {"max_length_growth": limit}, old, new)
    assert passed == expected and reason.startswith("length changed by +25%")
