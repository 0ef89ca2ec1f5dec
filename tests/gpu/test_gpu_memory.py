"""What a job's process and its ranks do with the GPU, beside computing on it."""

import json
import os
from pathlib import Path

import pytest
import tiny
import torch
from gpu_jobs import run_there

from prefloop.core import ranks
from prefloop.launch.cluster import membership
from prefloop.launch.gpu_memory import ALLOCATOR_VARIABLES, use_expandable_segments
from prefloop.launch.recipes import load_recipe


def test_a_stage_leaves_nothing_reserved_for_the_next(gpu, policy, preferences, function_reward):
    stages = {"rm": {"job": "rm", "data": preferences}, "score": {"job": "score", "data": preferences}}
    Path("two_stages.yaml").write_text(json.dumps({"job": "loop", "model": policy, "stages": stages}))
    keys = [f"stages.score.{key}" for key in function_reward("__import__('torch').cuda.memory_reserved()")]
    result = gpu.call(run_there, "two_stages.yaml", *keys)
    assert result.launches["mm"] > 0
    assert tiny.read_rows(result.folder / "score/scores.jsonl")[0]["scores"] == [0, 0]


@pytest.fixture
def no_allocator_setting(monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.setenv(name, "")  # So that it is put back afterwards.
        monkeypatch.delenv(name)


@pytest.mark.usefixtures("no_allocator_setting")
def test_a_job_runs_with_expandable_segments(run, preferences, function_reward):
    is_set = "int(__import__('os').environ['PYTORCH_CUDA_ALLOC_CONF'] == 'expandable_segments:True')"
    folder = run("score", *function_reward(is_set), data=preferences).folder
    assert tiny.read_rows(folder / "scores.jsonl")[0]["scores"] == [1, 1]


@pytest.mark.usefixtures("no_allocator_setting")
@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
def test_the_allocator_is_left_to_the_user(monkeypatch, name):
    monkeypatch.setenv(name, "max_split_size_mb:64")
    use_expandable_segments()
    assert {key: os.environ[key] for key in ALLOCATOR_VARIABLES if key in os.environ} == {name: "max_split_size_mb:64"}


@pytest.mark.on_gpu(ranks=2)
def test_ranks_talk_on_the_cpu_while_zero3_builds_a_model(policy, preferences):
    import deepspeed
    from pretend_gpu import activity

    membership.join(config := load_recipe("dpo", f"model={policy}", f"data={preferences}", "deepspeed=zero3"))
    with (
        config.deepspeed.in_force(),
        deepspeed.zero.Init(config_dict_or_path={"zero_optimization": {"stage": 3}, "train_batch_size": 2}),
    ):
        assert torch.tensor(0).is_cuda
        with activity.watched() as seen, membership.together():  # It ends with a heartbeat.
            assert ranks.least(ranks.index()) == 0
    assert not seen.launches


@pytest.mark.on_gpu(ranks=2)
@pytest.mark.parametrize("preset", ["zero2", "zero3"])
def test_zero_adds_up_the_passes_gradients_in_fp32(policy, preferences, preset):
    import deepspeed

    membership.join(config := load_recipe("dpo", f"model={policy}", f"data={preferences}", f"deepspeed={preset}"))
    inputs = [1, *[2**-10] * 4]  # In bf16, the sum stays 1.
    settled = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 5, "train_batch_size": 10}
    settled |= {"bf16": {"enabled": True}, "fp16": {}, "gradient_clipping": 0}
    torch.nn.init.zeros_((model := torch.nn.Linear(4, 1, bias=False)).weight)
    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    settings = config.deepspeed.settings() | settled | {"zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimiser, config=settings)
    for value in inputs:
        engine.backward(engine(torch.full((4,), value, dtype=torch.bfloat16, device="cuda")).sum(), scale_wrt_gas=False)
        engine.step()
    assert deepspeed.utils.safe_get_full_fp32_param(model.weight).tolist() == [[-sum(inputs)] * 4]
