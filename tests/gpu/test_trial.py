"""The trial of the largest pass, and activation checkpointing where a pass needs it."""

import re
from collections import Counter

import pytest
import tiny
import torch
import weights
from gpu_jobs import run_there
from transformers.models.llama.modeling_llama import LlamaMLP

from prefloop.core.errors import RunError
from prefloop.train.engine import recomputation

ONE_STEP = [*weights.sgd(learning_rate=0.01, max_steps=1), "batch_size=9", "micro_batch_tokens=64"]


@pytest.fixture
def with_a_long_row(tmp_path):
    long_row = {"id": "long", "prompt": "Is it " + "really " * 150 + "ready?", "chosen": "yes", "rejected": "no"}
    rows = [row | {"id": index} for index, row in enumerate(tiny.preference_rows())]
    return tiny.write_rows(tmp_path / "rows.jsonl", [*rows[:5], long_row, *rows[5:]])


def passes_until_out_of_memory(*keys):
    """Memory runs out in any training pass of over 300 tokens."""
    from pretend_gpu import memory

    passes = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(torch.is_grad_enabled())
            if torch.is_grad_enabled() and inputs[0].numel() > 300:
                memory.set_size(torch.cuda.memory_allocated())

    with torch.nn.modules.module.register_module_forward_pre_hook(note), pytest.raises(RunError) as error:
        run_there(*keys)
    return str(error.value), passes


@pytest.mark.parametrize("job", ["dpo", "sft", "rloo"])
def test_a_row_that_does_not_fit_stops_the_job_before_any_other_pass(
    gpu, policy, with_a_long_row, function_reward, job
):
    keys = [job, f"model={policy}", f"data={with_a_long_row}", "batch_size=1"]
    keys += [*function_reward("len(r)"), "sampling.max_new_tokens=4"] if job == "rloo" else []
    message, passes = gpu.call(passes_until_out_of_memory, *keys)
    assert "with row long, ran out of memory in a trial" in message and "mlp_tile_tokens" in message
    assert passes == [True]


def mlp_calls(*keys, spare=None):
    """The run, and the calls of an MLP with gradients by its tokens. `spare` is the bytes beside the trial's."""
    calls = Counter()

    def note(module, inputs):
        if isinstance(module, LlamaMLP) and torch.is_grad_enabled():
            calls[inputs[0].shape[1]] += 1

    stock = recomputation.Recomputation.__init__

    def with_little_memory(self, model, trial_tokens, trial_bytes):
        stock(self, model, trial_tokens, trial_bytes)
        recomputation.free_bytes = lambda device: trial_bytes + spare

    if spare is not None:
        recomputation.Recomputation.__init__ = with_little_memory
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        return run_there(*keys), calls


def test_only_the_passes_that_need_it_are_recomputed_and_training_is_the_same(gpu, policy, with_a_long_row):
    keys = ["dpo", *ONE_STEP, f"model={policy}", f"data={with_a_long_row}"]
    always, all_twice = gpu.call(mlp_calls, *keys, "trainer.activation_checkpointing=true", "out=always")
    roomy, all_once = gpu.call(mlp_calls, *keys, "out=roomy")
    tight, mixed = gpu.call(mlp_calls, *keys, "out=tight", spare=600_000)
    longest, shortest = max(all_twice), min(all_twice)
    assert int(re.search(r"Trial: the largest pass, of (\d+) tokens with row long", always.log)[1]) == longest
    # Two layers. The longest row is run in the trial, with checkpointing, and then in the step.
    assert (all_twice[longest], all_once[longest], mixed[longest]) == (4 + 4, 4 + 2, 4 + 4)
    assert all_twice[shortest] == 2 * all_once[shortest] == 2 * mixed[shortest]
    assert "checkpointing" not in always.log
    assert "Activation checkpointing is not needed" in roomy.log
    assert "recomputes 2 of 2 layers in the largest pass" in tight.log
    for other in (roomy, tight):
        weights.assert_same(other.folder, always.folder, atol=1e-7)


def test_zero3_recomputes_every_layer_so_that_none_holds_on_to_its_gathered_weights(gpu, policy, preferences):
    keys = ["dpo", *ONE_STEP, f"model={policy}", f"data={preferences}"]
    ((zero2, once),), ((zero3, twice),) = (
        gpu.call_on_ranks(1, mlp_calls, *keys, f"deepspeed={kind}", f"out={kind}") for kind in ("zero2", "zero3")
    )
    assert "not needed" in zero2.log and "checkpointing" not in zero3.log
    assert twice[min(twice)] == 2 * once[min(twice)]


def gradients_at_each_pass(*keys):
    found = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            found.append(module.weight.grad is not None)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run_there(*keys)
    return found


def test_the_trial_holds_the_gradients_that_a_steps_later_passes_do(gpu, policy, preferences):
    trial, _probe, first, second, *_ = gpu.call(
        gradients_at_each_pass, "dpo", *ONE_STEP, f"model={policy}", f"data={preferences}"
    )
    assert (trial, first, second) == (True, False, True)


def kept_bytes_and_estimate(policy):
    from prefloop.models.chat.template import ChatTemplate
    from prefloop.models.loading.weights import load_trainable
    from prefloop.models.passes import TokenGroup, response_logprobs

    model = load_trainable(ChatTemplate(policy), None, bf16=True).cuda().train()
    model.activation_checkpointing_enable()

    def output(groups):
        with torch.autocast("cuda", torch.bfloat16):
            return response_logprobs(model, groups).sum()

    budget = recomputation.Recomputation(model, 1, 0)
    budget.probe(lambda groups: output(groups).backward(), sequence_parallel=1)
    model.activation_checkpointing_disable()
    before = torch.cuda.memory_allocated()
    _held = output([TokenGroup(torch.arange(1500) % 300, [torch.arange(5), torch.arange(7)])])
    return torch.cuda.memory_allocated() - before, 1512 * budget._token_bytes


def test_the_probe_predicts_what_a_long_row_keeps(gpu, policy):
    kept, estimate = gpu.call(kept_bytes_and_estimate, policy)
    assert estimate == pytest.approx(kept, rel=0.1)
