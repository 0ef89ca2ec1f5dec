"""That the benchmarks run and that their checks can fail. No time is asserted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).parents[2]
ABSENT = ["prefloop", "trl", "datasets", "pydantic", "hydra", "xxhash", "deepspeed", "scipy", "sklearn"]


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
def test_both_starts_of_rm_reach_their_first_step(policy):
    sizes = ["--prompt", "100", "--documents", "2", "--document-tokens", "300"]
    output = benchmark("cpu", "--model", policy, *sizes, "--cases", "start", "--repeats", "1")
    assert "| first |" in output
    assert "| second |" in output


@pytest.mark.slow
def test_the_gpu_check_runs_with_only_torch_transformers_and_peft(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    output = benchmark("gpu", "--tiny", "--cases", "equality", "dpo", "--repeats", "1", PYTHONPATH=str(tmp_path))
    assert "| Gemma-2-9B | sampler |" in output
    assert "| two-row forward |" in output
    assert "TRL" not in output


def test_the_equality_check_fails_for_a_window_that_is_one_token_off(monkeypatch):
    from transformers import AttentionInterface

    from benchmarks import gpu, gpu_equality
    from models import attention

    def wider(*args, sliding_window, **kwargs):
        return attention._attention_forward(*args, sliding_window=sliding_window + 1, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, attention.SHARED_ATTENTION, wider)
    config = gpu.ARCHITECTURES["Mistral-7B-v0.1"] | gpu.TINY | {"sliding_window": 8}
    with pytest.raises(SystemExit, match="differ from a plain forward"):
        gpu_equality.check_equality({"Mistral": config}, 40)


@pytest.mark.parametrize(("loss", "agrees"), [(2.001, True), (2.01, False), (torch.nan, False)])
def test_a_side_that_disagrees_fails_the_comparison_and_keeps_its_row(monkeypatch, capsys, loss, agrees):
    from benchmarks import compare
    from benchmarks.measure import Measurement, Side

    results = {"ours": Measurement(2, 1, 1, {"loss": 2.0}), "peer": Measurement(7, 1, 1, {"loss": loss}), "big": None}
    monkeypatch.setattr(compare, "measure", lambda side: results[side.name])
    ours, *peers = (Side(name, "", {}) for name in results)
    assert compare.compare(compare.Case("", ours, peers, 1), repeats=2) == agrees
    output = capsys.readouterr().out
    assert "| peer | 7.0 | 1.0 | 3.50 |\n| big | out of memory |" in output
    assert ("peer DIFFERS" in output) != agrees


def test_the_operation_count_is_torchs_with_causal_attention_at_half():
    from benchmarks.operations import Work, _count

    model = tiny.model()
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 100, dtype=torch.long), logits_to_keep=30)
    counts = counter.get_flop_counts()["Global"]
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert _count(model.config, Work([]), [70, 30]) == pytest.approx(expected, rel=1e-3)
