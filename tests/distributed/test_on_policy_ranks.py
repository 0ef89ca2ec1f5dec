from itertools import pairwise, product
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
import weights
from rank_pool import matrix

from prefloop.core.files import write_json

VOWEL_SHARE = "sum(c in 'aeiou' for c in r) / max(len(r), 1)"


@pytest.fixture
def small(policy, preferences):
    return ["sampling.max_new_tokens=6", f"model={policy}", f"data={preferences}"]


@pytest.mark.parametrize(
    ("job", "deepspeed", "lora"),
    matrix(
        product(("ppo", "rloo", "grpo"), ("none", "zero2", "zero3", "zero3_offload"), ("none", "default")),
        quick=[("ppo", "zero3", "none"), ("rloo", "zero2", "default"), ("grpo", "zero3", "default")],
    ),
)
def test_two_ranks_align_as_one_process_does(run, on_two_ranks, small, policy, scorer, job, deepspeed, lora):
    # Steps of 7 and 1 prompts: the ranks get unequal work, and then one gets none.
    held_out = tiny.write_rows(Path("held_out.jsonl"), [{"prompt": f"Why {word}?"} for word in ("a", "bb", "ccc")])
    keys = [*small, *weights.sgd(learning_rate=0.05, max_grad_norm=1.0), "batch_size=7", "reward_scaling=running"]
    keys += [f"eval_data={held_out}", "reward=model", f"reward.path={scorer}", f"lora={lora}"]
    if job == "ppo":
        keys += ["critic=model", "critic.learning_rate=0.01", "critic.warmup_steps=1"]
        keys += ["mini_batches=2", "trainer.num_train_epochs=2"]
    if job == "grpo":
        keys += ["loss=dapo", "epochs=2", "mini_batches=2", "kl_coef=0.05"]
    one = run(job, *keys, out="one")
    two = on_two_ranks(job, *keys, deepspeed=deepspeed, out="two", probe="gatherings")
    weights.assert_same("two", "one")
    assert weights.assert_loads_plainly(two.folder, policy) > 1e-3
    assert two.summary["monitor"]["mean"]["reward"] == pytest.approx(one.summary["monitor"]["mean"]["reward"], abs=1e-4)
    if job == "ppo":
        critics = [weights.saved(Path(name, "checkpoints/checkpoint-4")) for name in ("one", "two")]
        torch.testing.assert_close(*critics, atol=1e-5, rtol=0)
    models = 2 + (job == "ppo") + (lora == "none")  # The reward, the policy, a critic, a reference.
    for seen in two.summary["seen"]:
        assert seen["held"] == pytest.approx([0.5 if "zero3" in deepspeed else 1] * models, abs=0.01)


@pytest.mark.parametrize("deepspeed", ["zero2", "zero3"])
@pytest.mark.slow
def test_ppo_raises_its_reward(on_two_ranks, small, policy, function_reward, deepspeed):
    keys = [*small, *function_reward(VOWEL_SHARE), "batch_size=8", "sampling.n=8", "kl_coef=0.001"]
    keys += weights.trainer_keys(learning_rate=3e-3, max_steps=20, lr_scheduler_type="constant")
    result = on_two_ranks("ppo", *keys, deepspeed=deepspeed)
    first, last = (result.summary[name]["reward"] for name in ("first_quarter", "last_quarter"))
    print(deepspeed, first, last)
    assert last["low"] > first["high"] + 0.1
    assert weights.assert_loads_plainly(result.folder, policy) > 1e-2


@pytest.mark.slow
def test_zero3_samples_answers_of_any_length_and_gathers_once_where_there_is_room(
    run, on_two_ranks, small, function_reward
):
    # One rank has two prompts and the other has one, and stop tokens end their answers at different times.
    keys = [*small, *function_reward("len(r)"), "sampling.max_new_tokens=12", "batch_size=3", "sampling.cache_tokens=1"]
    keys += ["stop_tokens=[a,e,i,o,u,t,s,n,r,h,l,d]", "trainer.max_steps=1"]
    expected = tiny.read_rows(run("rloo", *keys, out="one").folder / "rollouts.jsonl")
    assert len({row["tokens"] for row in expected}) > 1
    exchanges = {}
    for share in (0.5, 0):
        result = on_two_ranks(
            "rloo", *keys, f"deepspeed.gather_share={share}", deepspeed="zero3", out=f"share{share}", probe="gatherings"
        )
        rows = tiny.read_rows(result.folder / "rollouts.jsonl")
        assert [row["response"] for row in rows] == [row["response"] for row in expected]
        exchanges[share] = fmean(seen["gathered"] for seen in result.summary["seen"])
    assert exchanges[0.5] == 2 * 5  # Policy and reference: two layers, the embeddings, the norm and the head.
    assert exchanges[0] > 5 * 12


def test_a_scheduler_of_deepspeeds_moves_once_a_step_however_many_updates_it_has(on_two_ranks, small, function_reward):
    warm_up = {"warmup_min_lr": 0, "warmup_max_lr": 0.01, "warmup_num_steps": 10, "warmup_type": "linear"}
    write_json(
        Path("zero.json"), {"zero_optimization": {"stage": 2}, "scheduler": {"type": "WarmupLR", "params": warm_up}}
    )
    keys = [*small, *function_reward("len(r)"), "deepspeed.config=zero.json", "batch_size=2"]
    keys += weights.trainer_keys(learning_rate=0.01, warmup_steps=10, max_steps=3)
    one, three = (
        [row["learning_rate"] for row in tiny.read_rows(on_two_ranks("ppo", *keys, epochs=n).folder / "metrics.jsonl")]
        for n in (1, 3)
    )
    assert one == three and [later - earlier for earlier, later in pairwise(one)] == pytest.approx([0.001] * 2)
