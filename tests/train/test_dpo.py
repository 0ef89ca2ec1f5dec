"""DPO's variants, ranked lists and the reference's file. test_against_trl.py has the losses that TRL has too."""

import shutil
from math import exp, log
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
import weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from prefloop.core.errors import UserError
from prefloop.core.files import read_json, write_json
from prefloop.train import dpo as dpo_module

RANKED = {
    "prompt": "with a class " * 40,
    "responses": [f"word {n}" * (n % 3 + 1) for n in range(10)],
    "ranks": list(range(1, 11)),
}


def first_step(result):
    return tiny.read_rows(result.folder / "metrics.jsonl")[0]


def response_logprobs(model, prompt, response):
    """Of each token, by transformers' own forward."""
    tokenizer = tiny.tokenizer()
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(prompt + response)["input_ids"])
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)[range(len(ids) - start), ids[start:]]


def log_sigmoid(x):
    return -log(1 + exp(-x))


def test_simpo_equals_a_hand_calculation_and_runs_no_reference_pass(run, policy, preferences):
    with tiny.embedded_tokens() as passes:
        result = run("dpo", *weights.sgd(), "loss=simpo", "simpo_gamma=0.7", model=policy, data=preferences)
    assert len(passes) == 1 and not (result.folder / "reference.safetensors").exists()
    model, losses = AutoModelForCausalLM.from_pretrained(policy), []
    for row in tiny.preference_rows():
        chosen, rejected = (response_logprobs(model, row["prompt"], row[key]).mean() for key in ("chosen", "rejected"))
        losses.append(torch.log(1 + torch.exp(-(2 * chosen - 2 * rejected - 0.7))))  # β is 2 by default.
    (loss := torch.stack(losses).mean()).backward()
    assert first_step(result)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: parameter.detach() - parameter.grad for name, parameter in model.named_parameters()}
    assert weights.largest_change(weights.saved(policy), expected) > 1e-2
    torch.testing.assert_close(weights.saved(result.folder), expected, atol=2e-5, rtol=0)


def test_simpo_validates_by_its_own_reward(run, policy, preferences):
    keys = weights.trainer_keys(learning_rate=1e-2, num_train_epochs=6)
    result = run("dpo", *keys, "loss=simpo", "remove=[]", model=policy, data=preferences, eval_data=preferences)
    assert first_step(result)["accuracy"] < 1 == result.summary["validation"]["accuracy"]["value"]


def test_label_smoothing_mixes_in_the_loss_of_the_opposite_label(run, policy, preferences):
    reference = tiny.save("reference", seed=1)
    result = run("dpo", "label_smoothing=0.2", "ce_weight=0", model=policy, reference=reference, data=preferences)
    models, losses = [AutoModelForCausalLM.from_pretrained(name) for name in (policy, reference)], []
    for row in tiny.preference_rows():
        (pi_w, pi_l), (ref_w, ref_l) = (
            [response_logprobs(model, row["prompt"], row[key]).sum().item() for key in ("chosen", "rejected")]
            for model in models
        )
        margin = 0.15 * ((pi_w - ref_w) - (pi_l - ref_l))
        losses.append(-0.8 * log_sigmoid(margin) - 0.2 * log_sigmoid(-margin))
    assert first_step(result)["loss"] == pytest.approx(fmean(losses), abs=1e-5)


def test_keys_that_the_loss_would_not_use_are_refused(run, policy, preferences):
    for keys, message in [
        (["simpo_gamma=0.5"], "simpo_gamma: has no effect without loss=simpo"),
        (["loss=simpo", f"reference={policy}"], "reference: has no effect with loss=simpo"),
        (
            [f"monitor.data={preferences}", "monitor.best=reward"],
            "monitor.best: `reward` needs monitor.training_reward",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            run("dpo", *keys, model=policy, data=preferences)


def test_a_ranked_list_runs_its_prompt_once_and_trains_as_the_mean_of_its_pairs(run, policy):
    responses = RANKED["responses"]
    pairs = [
        {"prompt": RANKED["prompt"], "chosen": responses[a], "rejected": responses[b]}
        for b in range(10)
        for a in range(b)
    ]
    keys = ["dpo", *weights.sgd(learning_rate=0.1), f"model={policy}", f"reference={tiny.save('reference', seed=1)}"]
    with tiny.embedded_tokens() as passes:
        as_list = run(*keys, data=tiny.write_rows(Path("list.jsonl"), [RANKED]))
    assert len(passes) == 2 and passes[0] == passes[1]  # The reference's and the policy's.
    as_pairs = run(*keys, "remove=[]", data=tiny.write_rows(Path("pairs.jsonl"), pairs), batch_size=45)
    assert (as_list.summary["lists"], as_pairs.summary["pairs"]) == (1, 45)
    assert weights.largest_change(weights.saved(policy), weights.saved(as_list.folder)) > 1e-2
    weights.assert_same(as_list.folder, as_pairs.folder)


def as_first_version(path):
    with safe_open(path, "pt") as file:
        key = {name: file.metadata()[name] for name in ("tokens", "bf16")}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, key)


def test_a_run_that_began_on_a_lists_pairs_goes_on_with_them(run, policy, monkeypatch):
    keys = ["dpo", *weights.sgd(learning_rate=0.1, save_steps=2), f"model={policy}"]
    keys += [f"data={tiny.write_rows(Path('list.jsonl'), [RANKED])}"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(dpo_module, "keeps_lists_whole", lambda *_: False)
        whole = run(*keys, out="whole").folder
    weights.interrupt(shutil.copytree(whole, "cut"), after=2)
    as_first_version(Path("cut/reference.safetensors"))
    assert run(*keys, out="cut").summary["steps"] == 3
    weights.assert_same("cut", whole, atol=0)
    weights.assert_same(run(*keys, resume_from="cut/checkpoints/checkpoint-2", out="adopted").folder, whole)


@pytest.mark.parametrize("version", [1, 2])
def test_resume_from_does_not_take_over_the_reference_of_a_failed_run(run, policy, preferences, version):
    keys = ["dpo", *weights.sgd(learning_rate=0.1, save_steps=2), f"data={preferences}", "batch_size=2"]
    origin = run(*keys, model=policy, out="origin").folder
    failed = run(*keys, model=tiny.save("other", seed=1), out="failed").folder
    for name in ("model", "checkpoints", "summary.json", "report.html"):
        shutil.rmtree(failed / name) if (failed / name).is_dir() else (failed / name).unlink()
    write_json(failed / "run.json", read_json(failed / "run.json") | {"status": "failed"})
    if version == 1:
        as_first_version(failed / "reference.safetensors")
    run(*keys, model=policy, resume_from=origin / "checkpoints/checkpoint-2", out=failed)
    weights.assert_same(failed, origin)
