"""That the benchmarks run and that their checks can fail. No time is asserted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import templates
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def from_the_clone(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def benchmark(module, *arguments, **environment):
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    child = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


@pytest.mark.slow
def test_sampling_and_a_dpo_step_agree_with_generate_and_trl(policy):
    output = benchmark("cpu", "--model", policy, "--prompt", "100", "--cases", "update", "--repeats", "1")
    assert "| TRL `DPOTrainer` after `generate` |" in output
    assert "loss 0.69315" in output


@pytest.mark.slow
def test_a_grpo_step_agrees_with_trl(policy):
    output = benchmark("cpu", "--model", policy, "--prompt", "100", "--cases", "grpo", "--repeats", "1")
    assert "| TRL `GRPOTrainer`, a row a pass |" in output and "all give reward" in output


@pytest.mark.slow
def test_an_sft_step_agrees_with_trls_packing():
    model = Path(templates.save("start", "smollm2", max_position_embeddings=8192)).resolve()
    output = benchmark("cpu", "--model", model, "--prompt", "200", "--cases", "sft", "--repeats", "1")
    assert "| TRL `SFTTrainer`, packed |" in output and "all give loss" in output


@pytest.mark.slow
def test_both_starts_of_rm_reach_their_first_step(policy):
    sizes = ["--prompt", "100", "--documents", "2", "--document-tokens", "300"]
    output = benchmark("cpu", "--model", policy, *sizes, "--cases", "start", "--repeats", "1")
    assert "| first |" in output
    assert "| second |" in output


@pytest.mark.slow
def test_the_gpu_check_runs_a_job_and_agrees_with_trl_offline():
    output = benchmark("gpu", "--tiny", "--cases", "longest", "rm", "--repeats", "1", HF_HUB_OFFLINE="1")
    assert "longest: passed" in output
    assert "| TRL |" in output


def test_a_job_that_fails_fails_the_gpu_check(tmp_path, capsys):
    from benchmarks.on_gpu import jobs as gpu_jobs

    assert not gpu_jobs.show(gpu_jobs.prefloop("job", tmp_path, "no_such_recipe"))
    assert "job: status 2" in capsys.readouterr().out


@pytest.mark.parametrize("error", [0, 1])
def test_the_equality_check_fails_for_a_window_that_is_one_token_off(monkeypatch, error):
    from transformers import AttentionInterface

    from benchmarks.on_gpu import equality as gpu_equality
    from benchmarks.on_gpu import models as gpu_models
    from prefloop.models import attention

    def wider(*args, sliding_window, **kwargs):
        return attention._attention_forward(*args, sliding_window=sliding_window + error, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, attention.SHARED_ATTENTION, wider)
    config = gpu_models.made_tiny(gpu_models.ARCHITECTURES["Mistral-7B-v0.1"]) | {"sliding_window": 8}
    assert gpu_equality.check_equality({"Mistral": config}, 40) == (not error)


@pytest.mark.parametrize(("loss", "agrees"), [(2.001, True), (2.01, False), (torch.nan, False)])
def test_a_side_that_disagrees_fails_the_comparison_and_keeps_its_row(monkeypatch, capsys, loss, agrees):
    from benchmarks import compare
    from benchmarks.measure import Measurement, Side

    results = {"ours": Measurement(2, 1, 1, {"loss": 2.0}), "peer": Measurement(7, 1, 1, {"loss": loss}), "big": None}
    monkeypatch.setattr(compare, "measure", lambda side: results[side.name])
    ours, *peers = (Side(name, "", {}) for name in results)
    assert compare.compare(compare.Case("", ours, peers, 1), repeats=2) == agrees
    output = capsys.readouterr().out
    assert "| peer | 7.00 | 1.0 | 3.50 |\n| big | out of memory |" in output
    assert ("peer DIFFERS" in output) != agrees


def test_the_operation_count_is_torchs_with_causal_attention_at_half():
    from benchmarks.operations import Work, _count

    model = tiny.model()
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 100, dtype=torch.long), logits_to_keep=30)
    counts = counter.get_flop_counts()["Global"]
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert _count(model.config, Work([]), [70, 30]) == pytest.approx(expected, rel=1e-3)
