"""Which GPUs vLLM gets, when it sleeps, and what NCCL sends. The engine has no model, and NCCL only takes notes."""

import os
from base64 import b64decode
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
import waiting_engine
import weights
from gpu_jobs import run_there
from pretend_gpu import GPUS_VARIABLE

from prefloop.core.errors import UserError

UNIQUE_ID = bytes(range(128))


@pytest.fixture
def engine_keys(policy, preferences, function_reward):
    keys = [f"model={policy}", f"data={preferences}", *function_reward("ord(r[0])"), "sampling.max_new_tokens=3"]
    return [*keys, "sampling.engine=vllm", f"sampling.vllm.python={waiting_engine.environment('env')}"]


@pytest.fixture
def keys(engine_keys):
    return [*engine_keys, waiting_engine.UNCHECKED, "batch_size=4", "trainer.max_steps=2", "trainer.learning_rate=1e-2"]


def routes(engine):
    """Those that it was asked, with each run of equal ones once."""
    asked = [route for route, _ in engine["posts"]]
    return [route for route, before in zip(asked, [None, *asked], strict=False) if route != before]


def on_four_gpus(*arguments, fails_at=None):
    """Run a job on the first of four GPUs, which Slurm has given other numbers. Also returns the calls of NCCL."""
    os.environ.update({GPUS_VARIABLE: "4", "CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    calls = []

    class Nccl:
        def __init__(self, library):
            self.group = None

        def unique_id(self):
            return UNIQUE_ID

        def join(self, *group):
            if group[0] == fails_at:
                raise RuntimeError("ncclCommInitRank: unhandled system error")
            self.group = group

        def sum(self, tensor):
            calls.append(("sum", self.group, tensor.is_cuda, tensor.cpu()))

        def broadcast(self, tensor):
            calls.append(("broadcast", self.group, tensor.is_cuda, tensor.cpu()))

        def leave(self):
            self.group = None

    with patch("prefloop.train.rollouts.nccl.Nccl", Nccl):
        try:
            return run_there(*arguments), calls
        except UserError as error:
            return str(error)


def test_on_the_trainers_gpus_each_engine_sleeps_while_a_step_trains(gpu, keys):
    gpu.call_on_ranks(2, run_there, "grpo", *keys, "deepspeed=zero3", "lora=default")
    engines = sorted(waiting_engine.started(), key=lambda engine: engine["variables"]["CUDA_VISIBLE_DEVICES"])
    assert [engine["variables"]["CUDA_VISIBLE_DEVICES"] for engine in engines] == ["0", "1"]
    for engine in engines:
        expected = {
            "enable-sleep-mode": True,
            "gpu-memory-utilization": "0.4",
            "dtype": "bfloat16",
            "max-num-seqs": "16",
        }
        assert engine["flags"].items() >= expected.items()
        assert not {"RANK", "MASTER_PORT", "PYTHONPATH", "PYTORCH_CUDA_ALLOC_CONF"} & engine["variables"].keys()
        trial = ["/v1/load_lora_adapter", "/v1/completions"]
        step = ["/v1/unload_lora_adapter", "/v1/load_lora_adapter", "/v1/completions", "/sleep?level=1"]
        assert routes(engine) == ["/sleep?level=1", "/wake_up", *trial, *step, "/wake_up", *step]
        assert sum(route == "/v1/completions" for route, _ in engine["posts"]) == 2 + 4


def test_on_gpus_of_its_own_it_gets_whole_weights_by_nccl(gpu, keys):
    experts = tiny.save("experts", "mixtral", tie_word_embeddings=True)  # Its files name the tensors differently.
    result, calls = gpu.call(on_four_gpus, "rloo", *keys, f"model={experts}", "sampling.vllm.gpus=[2,3]")
    engines = sorted(waiting_engine.started(), key=lambda engine: engine["variables"]["CUDA_VISIBLE_DEVICES"])
    assert [engine["variables"]["CUDA_VISIBLE_DEVICES"] for engine in engines] == ["6", "7"]
    step = [
        "/start_weight_update",
        "/update_weights",
        "/finish_weight_update",
        "/reset_prefix_cache",
        "/v1/completions",
    ]
    for offset, engine in zip((1, 3), engines, strict=True):  # Each says that it has two workers.
        assert routes(engine) == ["/collective_rpc", "/init_weight_transfer_engine", *step, *step]
        assert engine["flags"]["gpu-memory-utilization"] == "0.85" and "enable-sleep-mode" not in engine["flags"]
        group = engine["posts"][1][1]["init_info"]
        assert (group["rank_offset"], group["world_size"], b64decode(group["nccl_unique_id_b64"])) == (
            offset,
            5,
            UNIQUE_ID,
        )

    first, *broadcasts = [call for call in calls if call[1] == (5, UNIQUE_ID)]
    assert (first[0], first[3].numel()) == ("sum", 1) and all(call[2] for call in calls)
    described = engines[0]["posts"][3][1]["update_info"]
    sent = dict(zip(described["names"], [call[3] for call in broadcasts], strict=False))
    assert described["shapes"] == [list(tensor.shape) for tensor in sent.values()] and len(broadcasts) == 2 * len(sent)
    assert [f"torch.{name}" for name in described["dtype_names"]] == [str(tensor.dtype) for tensor in sent.values()]
    torch.testing.assert_close(sent, weights.saved(experts), check_dtype=False, atol=0, rtol=2**-8)
    assert not all(map(torch.equal, sent.values(), [call[3] for call in broadcasts[len(sent) :]]))
    assert "folder" not in result.log


@pytest.mark.parametrize(("fails_at", "starts"), [(1, 1), (3, 2)], ids=["alone", "with the workers"])
def test_where_nccl_fails_the_weights_go_through_a_folder(gpu, keys, fails_at, starts):
    result, _ = gpu.call(on_four_gpus, "rloo", *keys, "sampling.vllm.gpus=[1]", fails_at=fails_at)
    assert "unhandled system error" in result.log and "through a folder" in result.log
    assert result.log.count("Starting vLLM") == starts and result.summary["steps"] == 2
    assert next(Path().glob("[0-9]*.jsonl")).read_text().count("reload_weights") == 2


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("sampling.overlap=true", "sampling.overlap: needs GPUs that do not train, such as sampling.vllm.gpus=[1]"),
        ("sampling.vllm.gpus=[4]", "sampling.vllm.gpus: there is no GPU 4, since 4 are visible"),
        ("sampling.vllm.tensor_parallel=2", "must divide the 1 GPUs"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(gpu, keys, key, message):
    assert message in gpu.call(on_four_gpus, "rloo", *keys, key)


def test_each_rank_of_pairs_has_an_engine_in_place_of_its_model(gpu, engine_keys):
    (result, _) = gpu.call_on_ranks(2, run_there, "pairs", *engine_keys, "allow_cut_off=true")
    engines = waiting_engine.started()
    assert sorted(engine["variables"]["CUDA_VISIBLE_DEVICES"] for engine in engines) == ["0", "1"]
    assert {engine["flags"]["gpu-memory-utilization"] for engine in engines} == {"0.85"}
    assert sum(len(engine["posts"]) for engine in engines) == result.summary["pairs"] == 8
    assert not any("VLLM_SERVER_DEV_MODE" in engine["variables"] for engine in engines)
