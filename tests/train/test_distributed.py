"""Real ranks on the CPU, started as `launch.processes` starts them."""

import json
from pathlib import Path

import killing
import planted
import psutil
import pytest
import tiny
import torch
import weights
from transformers import AutoModelForCausalLM

from prefloop.data.errors import UserError


@pytest.mark.parametrize(
    ("job", "deepspeed", "lora"),
    [("dpo", "zero2", "none"), ("rm", "zero2", "none"), ("dpo", "zero2", "default"), ("rm", "none", "default")],
)
def test_two_ranks_train_as_one_process_does(run, policy, scorer, preferences, monkeypatch, job, deepspeed, lora):
    # Steps of 7 and 1 groups: the ranks get unequal work, and then one gets none.
    start = policy if job == "dpo" else scorer
    keys = [*weights.sgd(learning_rate=0.1, max_steps=3), f"model={start}", f"lora={lora}", "batch_size=7"]
    keys += [f"data={preferences}", f"eval_data={preferences}"]
    one = run(job, *keys, out="one")
    monkeypatch.setenv("PREFLOOP_CACHE", "another")
    keys += ["mlp_tile_tokens=9", "trainer.activation_checkpointing_kwargs.offload=true"]
    two = run(job, *keys, "launch.processes=2", deepspeed=deepspeed, micro_batch_tokens=1, out="two")
    weights.assert_same(two.folder, one.folder)
    for ours, expected in zip(*(tiny.read_rows(r.folder / "metrics.jsonl") for r in (two, one)), strict=True):
        assert ours == pytest.approx(expected, abs=1e-4)
        assert ours["grad_norm"] > 0.1
    assert two.summary["validation"] == one.summary["validation"]
    shards = list(two.folder.glob("checkpoints/checkpoint-3/global_step3/*zero_pp_rank_*_optim_states.pt"))
    assert len(shards) == (2 if deepspeed == "zero2" else 0)


def test_the_style_term_and_benchmarks_on_two_ranks_are_those_of_one_process(run, scorer):
    data = tiny.write_rows(Path("planted.jsonl"), planted.preferences(15, seed=0))
    keys = [*weights.sgd(learning_rate=0.1, max_steps=3), f"model={scorer}", f"data={data}", "batch_size=7"]
    keys += ["style_term=true", f"benchmarks.own={data}"]
    one, two = run("rm", *keys, out="one"), run("rm", *keys, "launch.processes=2", "deepspeed=zero2", out="two")
    weights.assert_same(two.folder, one.folder)
    assert two.summary["style_term"]["bold"] == pytest.approx(one.summary["style_term"]["bold"], abs=1e-4)
    assert two.summary["benchmarks"] == one.summary["benchmarks"]


def test_sft_on_two_ranks_trains_as_one_process_does(run, policy, preferences):
    # Steps of 7 and 1 rows, neither of which divides between the ranks.
    keys = [*weights.sgd(learning_rate=0.1, max_steps=3), f"model={policy}", f"data={preferences}", "batch_size=7"]
    one = run("sft", *keys, eval_data=preferences, out="one")
    two = run("sft", *keys, "launch.processes=2", eval_data=preferences, deepspeed="zero2", out="two")
    assert weights.largest_change(weights.saved(policy), weights.saved(one.folder)) > 1e-2
    weights.assert_same(two.folder, one.folder)
    losses = [[row["loss"] for row in tiny.read_rows(r.folder / "metrics.jsonl")] for r in (two, one)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert two.summary["validation"]["loss"] == pytest.approx(one.summary["validation"]["loss"], abs=1e-4)


def test_zero2_in_bf16_saves_the_fp32_masters(run, preferences, tmp_path):
    start = tiny.save(tmp_path / "start", dtype=torch.bfloat16, tie_word_embeddings=True)
    keys = ("trainer.bf16=true", "trainer.learning_rate=1e-6", "launch.processes=2", "deepspeed=zero2")
    folder = run("dpo", *keys, model=start, data=preferences).folder
    before, after = weights.saved(start), AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()
    assert (
        torch.cat([(after[k] != v.float()).flatten() for k, v in before.items() if "proj" in k]).float().mean() > 0.99
    )
    assert weights.largest_change(before, after) < 2e-6
    assert weights.saved(folder).keys() == before.keys()


def test_one_ranks_error_stops_all_and_is_shown(run, policy, preferences, function_reward):
    reward = function_reward("1 / (1 - int(__import__('os').environ['RANK']))")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run("ppo", *reward, "sampling.max_new_tokens=2", "launch.processes=2", model=policy, data=preferences)


def test_a_killed_zero2_job_leaves_no_rank_behind_and_resumes(run, policy, preferences):
    keys = weights.trainer_keys(learning_rate=1e-3, max_steps=24, save_steps=5)
    keys += [f"model={policy}", f"data={preferences}", "batch_size=3", "deepspeed=zero2", "launch.processes=2"]
    ranks = killing.kill_once("killed/checkpoints/*/complete", "dpo", *keys, "out=killed")
    _, alive = psutil.wait_procs(ranks, timeout=20)
    assert [rank for rank in alive if rank.status() != psutil.STATUS_ZOMBIE] == []
    assert not Path("killed/model").exists()
    with pytest.raises(UserError, match=r"saved with ZeRO-2 and launch\.processes=2, and cannot resume with no Deep"):
        run("dpo", *keys[:-2], out="killed")
    resumed = run("dpo", *keys, out="killed")
    weights.assert_same(resumed.folder, run("dpo", *keys, out="whole").folder, atol=1e-7)
    assert [row["step"] for row in tiny.read_rows(resumed.folder / "metrics.jsonl")] == list(range(1, 25))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage 3"),
        ({"gradient_accumulation_steps": 4}, "follows from `batch_size`"),
    ],
)
def test_a_deepspeed_file_that_would_train_wrongly_is_refused(run, policy, preferences, settings, message):
    Path("ds.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=f"deepspeed.config: .*{message}"):
        run("dpo", "deepspeed.config=ds.json", model=policy, data=preferences)
