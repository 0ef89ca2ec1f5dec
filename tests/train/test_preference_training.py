import json
import shutil
from math import log

import pytest
import tiny
import torch
import weights
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from prefloop.core.errors import RunError, UserError
from prefloop.train.dpo import LOSSES, Loss


def losses_of(result):
    return [row["loss"] for row in tiny.read_rows(result.folder / "metrics.jsonl") if "loss" in row]


def scores_of(run, reward, data):
    result = run("score", "reward=model", f"reward.path={reward}", data=data)
    return torch.tensor([row["scores"] for row in tiny.read_rows(result.folder / "scores.jsonl")])


@pytest.mark.parametrize("lora", ["none", "default"])
def test_the_first_dpo_loss_is_ln_2_also_from_a_trained_adapter(run, preferences, tmp_path, lora):
    start = tiny.save(tmp_path / "start", attention_dropout=0.3)
    keys = ("trainer.learning_rate=1e-2", "ce_weight=0", "batch_size=4", f"data={preferences}")
    first = run("dpo", *keys, model=start, lora="default")
    second = run("dpo", *keys, model=first.folder, lora=lora)
    for result in (first, second):
        assert losses_of(result)[0] == pytest.approx(log(2), abs=1e-5)
        assert abs(losses_of(result)[1] - log(2)) > 0.01
    cross_entropy = [tiny.read_rows(r.folder / "metrics.jsonl")[0]["cross_entropy"] for r in (first, second)]
    assert abs(cross_entropy[0] - cross_entropy[1]) > 0.05, "the second run did not start from the adapter"


@pytest.mark.parametrize(
    ("architecture", "noise"),
    [
        ("seed_oss", {"residual_dropout": 0.3}),
        ("starcoder2", {"residual_dropout": 0.3, "embedding_dropout": 0.3}),
        ("gpt_bigcode", {"attn_pdrop": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3}),
    ],
)
def test_dropout_is_off_whatever_an_architecture_calls_it(run, preferences, tmp_path, architecture, noise):
    result = run("dpo", model=tiny.save(tmp_path / "start", architecture, **noise), data=preferences, ce_weight=0)
    assert losses_of(result) == [pytest.approx(log(2), abs=1e-5)]


@pytest.mark.parametrize("job", ["dpo", "rm"])
def test_a_bf16_checkpoint_trains_at_a_learning_rate_of_1e_6(run, preferences, tmp_path, job):
    start = tiny.save(tmp_path / "start", dtype=torch.bfloat16, scorer=job == "rm")
    after = weights.saved(run(job, "trainer.learning_rate=1e-6", model=start, data=preferences).folder)
    moved = [(after[key] != value.float()).flatten() for key, value in weights.saved(start).items() if "proj" in key]
    assert torch.cat(moved).float().mean() > 0.99


@pytest.mark.parametrize("job", ["dpo", "rm"])
def test_how_a_step_is_split_changes_nothing(run, policy, preferences, job):
    keys = (*weights.sgd(learning_rate=0.1), f"model={policy}", f"data={preferences}", "batch_size=5")
    whole = run(job, *keys, "trainer.gradient_checkpointing=false", out="whole")
    weights.assert_same(run(job, *keys, micro_batch_tokens=1, out="split").folder, whole.folder)
    lean = run(job, *keys, "trainer.activation_checkpointing_kwargs.offload=true", mlp_tile_tokens=7, out="lean")
    weights.assert_same(lean.folder, whole.folder)


def test_tiles_are_refused_for_a_model_that_has_no_mlp_to_tile(run, preferences, tmp_path):
    with pytest.raises(UserError, match="mlp_tile_tokens"):
        run("rm", model=tiny.save(tmp_path / "start", "bert"), data=preferences, mlp_tile_tokens=7)


def test_the_cross_entropy_can_be_the_papers_sum_over_tokens(run, policy, preferences):
    result = run("dpo", model=policy, data=preferences, ce_weight=0.5, ce_reduction="sum")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(policy), AutoTokenizer.from_pretrained(policy)
    total = 0
    for row in tiny.preference_rows():
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["prompt"] + row["chosen"], return_tensors="pt")["input_ids"]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        total += model(ids, labels=labels).loss.item() * (ids.shape[1] - start)
    assert losses_of(result) == [pytest.approx(log(2) + 0.5 * total / 8, abs=1e-4)]


def test_strength_scales_the_loss_and_every_row_is_accounted_for(run, scorer, tmp_path):
    labels = [(-3, "a", "b"), (2, "c", "d"), (0, "e", "f"), (1, "same", "same"), (-1, "g " * 90, "h")]
    rows = [{"context": "Hi", "response1": a, "response2": b, "overall_preference": p} for p, a, b in labels]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    result = run("rm", model=scorer, data=data, max_length=64)
    counts = {"rows": 5, "pairs": 3, "ties": 1, "identical": 1, "truncated": 1}
    assert {key: result.summary[key] for key in counts} == counts
    scored = run("score", "reward=model", f"reward.path={scorer}", "reward.max_length=64", data=data)
    scores = torch.tensor([row["scores"] for row in tiny.read_rows(scored.folder / "scores.jsonl")])[[0, 1, 4]]
    expected = -(torch.tensor([3, 2, 1]) * (scores[:, 0] - scores[:, 1]).sigmoid().log()).mean()
    assert losses_of(result) == [pytest.approx(float(expected), abs=1e-5)]


@pytest.mark.parametrize("lora", ["none", "default"])
@pytest.mark.parametrize("architecture", ["llama", "bert", "gpt_neox"])
def test_a_reward_model_learns_and_scores_alike_in_plain_transformers(run, preferences, tmp_path, architecture, lora):
    # The pad token ends each conversation, as in models whose pad is their EOS.
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad_token="<|im_end|>")
    start = tiny.save(tmp_path / "start", architecture, with_tokenizer=tokenizer, pad_token_id=2)
    keys = weights.trainer_keys(learning_rate=5e-3, num_train_epochs=8)
    result = run("rm", *keys, model=start, data=preferences, eval_data=preferences, lora=lora, batch_size=4)
    assert result.summary["validation"]["accuracy"]["value"] == 1
    assert losses_of(result)[-1] < 0.3

    folder = result.folder / "model"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if lora == "none":
        plain = AutoModelForSequenceClassification.from_pretrained(folder)
    else:
        base = AutoModelForSequenceClassification.from_pretrained(
            start, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        plain = PeftModel.from_pretrained(base, folder)
    chats = [row["prompt"] + row[side] for row in tiny.preference_rows() for side in ("chosen", "rejected")]
    expected = plain.eval()(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits.view(
        -1, 2
    )
    scores = scores_of(run, result.folder, preferences)
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    assert (scores[:, 0] > scores[:, 1]).all()

    continued = run("rm", "trainer.learning_rate=0", model=result.folder, data=preferences, lora=lora)
    torch.testing.assert_close(scores_of(run, continued.folder, preferences), scores, atol=1e-5, rtol=0)


def test_an_empty_response_has_a_finite_loss(run, policy, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "chosen": "", "rejected": "No"}])
    assert log(2) < losses_of(run("dpo", model=policy, data=data))[0] < 3


@pytest.mark.parametrize("lora", ["none", "default"])
@pytest.mark.parametrize("job", ["dpo", "rm"])
def test_a_resumed_run_equals_an_uninterrupted_one(run, policy, preferences, job, lora):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=5, save_steps=1, save_total_limit=9)
    keys += [f"model={policy}", f"data={preferences}", "batch_size=3", f"lora={lora}"]
    whole = run(job, *keys, out="whole").folder
    for last in (2, 3, 5):  # Within an epoch, at its end, and at the run's end.
        cut = shutil.copytree(whole, whole.with_name(f"cut{last}"))
        shutil.rmtree(cut / "model")
        for step in range(last + 1, 6):  # Half written.
            (cut / "checkpoints" / f"checkpoint-{step}" / "complete").unlink()
            (cut / "checkpoints" / f"checkpoint-{step}" / "optimizer.pt").write_bytes(b"")
        (cut / "run.json").write_text(json.dumps(json.loads((cut / "run.json").read_text()) | {"status": "running"}))
        run(job, *keys, out=cut)
        weights.assert_same(cut, whole, atol=1e-7)
        assert tiny.read_rows(cut / "metrics.jsonl") == tiny.read_rows(whole / "metrics.jsonl")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda x: x * torch.nan, r"loss is not finite for row \d"), (lambda x: (x * 0).sqrt(), r"gradient .* rows \d")],
)
def test_a_nan_stops_the_run_with_the_row_and_keeps_the_last_checkpoint(
    run, policy, preferences, monkeypatch, fault, message
):
    faults, stock = iter([lambda x: x, lambda x: x, fault]), LOSSES["dpo"].function
    monkeypatch.setitem(LOSSES, "dpo", Loss(lambda *args: next(faults)(stock(*args)), per_token=False))
    with pytest.raises(RunError, match=f"Step 3: the {message}"):
        run("dpo", "trainer.save_steps=1", model=policy, data=preferences, batch_size=1, out="out")
    assert all(tensor.isfinite().all() for tensor in weights.saved("out/checkpoints/checkpoint-2").values())
    with pytest.raises(UserError, match="failed `dpo` run"):
        run("dpo", model="out", data=preferences)


def test_dpo_validates_during_training_by_its_implicit_reward(run, policy, preferences):
    keys = weights.trainer_keys(learning_rate=1e-2, eval_strategy="steps", eval_steps=2, eval_on_start=True)
    result = run("dpo", *keys, model=policy, data=preferences, eval_data=preferences, batch_size=2)
    logged = {
        r["step"]: r["eval_accuracy"] for r in tiny.read_rows(result.folder / "metrics.jsonl") if "eval_accuracy" in r
    }
    assert (list(logged), logged[0], logged[4]) == ([0, 2, 4], 0, 1)
    bench = run("bench", "reward=implicit", f"reward.path={result.folder}", data=preferences)
    assert bench.summary["overall"] == result.summary["validation"]["accuracy"]


def test_in_bf16_the_reference_is_exact_and_autocast_ends_with_the_run(run, policy, preferences):
    result = run("dpo", "trainer.bf16=true", model=policy, reference=policy, data=preferences, ce_weight=0)
    assert losses_of(result) == [pytest.approx(log(2), abs=1e-4)]
    assert not torch.is_autocast_enabled("cpu")


def test_the_best_checkpoint_can_be_kept_and_the_last_step_is_always_logged(run, policy, preferences):
    keys = weights.trainer_keys(eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True)
    keys += weights.trainer_keys(learning_rate=1e-2, logging_steps=50)
    result = run("rm", *keys, model=policy, data=preferences, eval_data=preferences, batch_size=2)
    rows = tiny.read_rows(result.folder / "metrics.jsonl")
    best = max((row for row in rows if "eval_accuracy" in row), key=lambda row: row["eval_accuracy"])
    weights.assert_same(result.folder, result.folder / "checkpoints" / f"checkpoint-{best['step']}", atol=0)
    assert [row["step"] for row in rows if "loss" in row] == [4]


def test_a_template_that_writes_the_time_gives_a_resumed_run_the_same_tokens(run, policy, preferences):
    keys = ["trainer.save_steps=1", "trainer.learning_rate=0", "ce_weight=0", "batch_size=4", "out=out"]
    keys += [f"model={policy}", f"data={preferences}", "chat_template={{ strftime_now('%c %f') }}" + tiny.CHATML]
    folder = run("dpo", *keys).folder
    shutil.rmtree(folder / "checkpoints" / "checkpoint-2")
    record = json.loads((folder / "run.json").read_text()) | {"status": "running"}
    (folder / "run.json").write_text(json.dumps(record | {"started": "2020-01-01T00:00:00"}))
    with pytest.raises(RunError, match="The tokens or the precision have changed"):
        run("dpo", *keys)
    (folder / "run.json").write_text(json.dumps(record))
    assert losses_of(run("dpo", *keys)) == pytest.approx([log(2)] * 2, abs=1e-5)
