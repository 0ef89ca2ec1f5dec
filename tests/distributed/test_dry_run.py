from pathlib import Path

import pytest
import tiny
from transformers import LlamaConfig

from prefloop.data.errors import UserError
from prefloop.launch.command import main

GIB = 2**30
# The sizes and parameter counts are those of Meta's model cards and configs.
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def config_alone(sizes):
    LlamaConfig(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=131072, **sizes).save_pretrained("m")
    return "m"


@pytest.mark.parametrize("job", ["sft", "rm", "dpo"])
def test_steps_and_tokens_are_those_of_the_run(run, policy, scorer, preferences, job):
    keys = [f"model={scorer if job == 'rm' else policy}", f"data={preferences}", "batch_size=3", "out=run"]
    keys += ["trainer.num_train_epochs=1.5", "trainer.activation_checkpointing=false"]
    plan = run(job, *keys, dry_run=True).summary["plan"]
    assert not Path("run").exists()
    with tiny.embedded_tokens() as passes:
        steps = run(job, *keys).summary["steps"]
    assert (plan["steps"], plan["batch_size"], plan["groups"]) == (steps, 3, 8)
    assert plan["tokens"] == sum(passes[job == "dpo" :])  # Its first pass is the reference's.


def test_a_70b_reward_model_fits_only_when_it_is_sharded_enough(run, preferences, capsys):
    keys = [f"model={config_alone(LLAMA_70B)}", f"data={preferences}", "dry_run=true", "launch.processes=8"]
    plan = run("rm", *keys, "deepspeed=zero3", "launch.nodes=4").summary["plan"]
    assert plan["parameters"] == 70_553_706_496 - 128256 * 8192 + 8192  # One score in place of the vocabulary.
    # The ZeRO paper's 16 bytes for each parameter, and some working room.
    state = sum(plan["memory"][part] for part in ("weights", "gradients", "optimiser"))
    assert 0 < state - 16 * plan["parameters"] / 32 / GIB < 8
    assert plan["warnings"] == [] and "Saving takes 259 GiB" in plan["notes"][1]  # 69.5 billion times 4 bytes.
    (idle,) = run("rm", *keys, "deepspeed=zero3", "launch.nodes=4", "batch_size=16").summary["plan"]["warnings"]
    assert "Raise batch_size to 32" in idle
    assert main(["rm", *keys, "deepspeed=zero2"]) == 0
    printed = capsys.readouterr().out
    assert "WARNING: It will probably not fit" in printed and "Try deepspeed=zero3" in printed
    offloaded = run("rm", *keys, "deepspeed=zero3_offload").summary["plan"]
    assert offloaded["total"] < 10 and offloaded["main_memory"] > 16 * plan["parameters"] / GIB


def test_each_key_for_long_rows_lowers_the_activations(run):
    row = {"prompt": "word " * 60_000, "chosen": "yes", "rejected": "no"}
    keys = [f"model={config_alone(LLAMA_8B)}", f"data={tiny.write_rows(Path('long.jsonl'), [row])}", "dry_run=true"]
    keys += ["max_length=65536", "deepspeed=zero3", "launch.processes=8", "launch.device_memory=40"]

    def plan(*more):
        return run("dpo", *keys, *more).summary["plan"]

    plain = plan()
    assert (plain["parameters"], plain["truncated"]) == (8_030_261_248, 1)
    assert "largest part is the activations" in plain["warnings"][0]
    sizes = [
        own["memory"]["activations"]
        for own in (plain, plan("trainer.activation_checkpointing_kwargs.offload=true"), plan("mlp_tile_tokens=4096"))
    ]
    assert sizes[0] - sizes[1] == pytest.approx(32 * 65536 * 4096 * 2 / GIB, abs=0.2)  # Each layer's input.
    assert sizes[2] < sizes[0] - 5
    assert plan("deepspeed.sequence_parallel=4")["memory"]["activations"] == pytest.approx(sizes[0] / 4, rel=0.05)
    with pytest.raises(UserError, match="the model's 32 attention heads"):
        plan("deepspeed.sequence_parallel=3", "launch.processes=6")
    assert plan("lora=default")["trained"] == 41_943_040


def test_the_reference_the_reward_and_the_critic_are_counted(run, preferences):
    keys = [f"model={config_alone(LLAMA_8B)}", f"data={preferences}", "dry_run=true", "reward=model", "reward.path=m"]
    whole, adapters = (run("ppo", *keys, lora=lora).summary["plan"]["memory"] for lora in ("none", "default"))
    assert whole["frozen models"] == pytest.approx((8.03e9 + 7.505e9) * 2 / GIB, abs=0.1)
    assert adapters["frozen models"] == pytest.approx(7.505e9 * 2 / GIB, abs=0.1)
    assert run("ppo", *keys, "critic=model").summary["plan"]["memory"]["optimiser"] > 1.9 * whole["optimiser"]
