"""What holds for `ppo`, `rloo` and `grpo` alike."""

import shutil
from pathlib import Path

import documents
import pytest
import rules
import scripted
import tiny
import weights
from server import chat_server
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from prefloop.core.errors import RunError, UserError
from prefloop.models.sampling.rollouts import OwnSampler

pytestmark = pytest.mark.parametrize("job", ["ppo", "rloo", "grpo"])


def rows(result, name="rollouts"):
    return tiny.read_rows(result.folder / f"{name}.jsonl")


@pytest.mark.slow
def test_it_raises_a_reward_and_the_kl_penalty_holds_it_back(align, job):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=30, activation_checkpointing=False)
    free, held = (align(job, *keys, "sampling.n=8", kl_coef=c, seed=1).summary for c in (0.002, 1))
    assert free["last_quarter"]["reward"]["low"] > free["first_quarter"]["reward"]["high"] + 0.1
    assert held["last_quarter"]["kl"]["value"] < free["last_quarter"]["kl"]["value"] / 2


@pytest.mark.parametrize("lora", ["none", "default"])
def test_a_resumed_run_equals_an_uninterrupted_one(align, job, lora):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=5, save_steps=3)
    keys += [f"lora={lora}", "reward_scaling=running", "kl_coef=0.05", "kl_target=0.01", "kl_horizon=16"]
    whole = align(job, *keys, out="whole")
    weights.interrupt(shutil.copytree("whole", "cut"), after=3)
    cut = align(job, *keys, out="cut")
    weights.assert_same("cut", "whole", atol=1e-7)
    assert rows(cut) == rows(whole)
    assert len({row["kl_coef"] for row in rows(cut, "metrics")}) > 2


def test_a_reward_model_with_another_tokenizer_scores_the_text(align, job):
    path = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    keys = ("reward=model", f"reward.path={path}", "reward.input=response", "reward.label=positive")
    rollouts = rows(align(job, *keys, "trainer.max_steps=1", reward=None, batch_size=1))
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    logits = model(**tokenizer([row["response"] for row in rollouts], padding=True, return_tensors="pt")).logits
    assert [row["reward"] for row in rollouts] == pytest.approx((logits[:, 1] - logits[:, 0]).tolist(), abs=1e-3)


def test_every_end_of_sequence_id_ends_a_response(align, job, tmp_path, monkeypatch):
    ends, sampled, sample = list(range(2, 80)), [], OwnSampler.sample
    monkeypatch.setattr(OwnSampler, "sample", lambda *args: sampled.extend(new := sample(*args)) or new)
    result = align(job, "trainer.max_steps=1", "sampling.n=8", model=tiny.save(tmp_path / "m", eos_token_id=ends))
    responses = [ids.tolist() for group in sampled for ids in group]
    assert not any(set(ids[:-1]) & set(ends) for ids in responses)
    assert len({ids[-1] for ids in responses} & set(ends)) > 10
    assert [row["finished"] for row in rows(result)].count(True) == sum(ids[-1] in ends for ids in responses)
    assert all(ids[-1] in ends or len(ids) == 6 for ids in responses)


def test_a_models_own_sampling_settings_do_not_leak_in(align, job, policy):
    settings = {"top_k": 1, "top_p": 0.1, "temperature": 0.1, "repetition_penalty": 9.0, "min_p": 0.9}
    GenerationConfig(do_sample=True, eos_token_id=2, **settings).save_pretrained(shutil.copytree(policy, "own"))
    plain, configured = (
        align(job, *weights.sgd(learning_rate=0.1, max_steps=2), model=name) for name in (policy, "own")
    )
    assert rows(configured) == rows(plain) and len({row["response"] for row in rows(configured)}) > 28
    weights.assert_same(configured.folder, plain.folder, atol=0)
    with pytest.raises(UserError, match=f"sampling: {job.upper()} must sample"):
        align(job, "sampling.top_p=0.9")


def test_another_sources_rollouts_get_the_trainers_own_log_probabilities(align, job, policy, tmp_path, monkeypatch):
    asked, reference = scripted.dictate(monkeypatch), tiny.save(tmp_path / "reference", seed=1)
    result = align(
        job,
        "trainer.max_steps=1",
        "sampling.temperature=0.7",
        "sampling.n=4",
        "kl_coef=0.05",
        reference=reference,
        batch_size=1,
    )
    ids, attention, mask = scripted.padded(asked)
    ours, theirs = (
        scripted.logprobs(AutoModelForCausalLM.from_pretrained(name), ids, attention, 0.7) * mask
        for name in (policy, reference)
    )
    assert [row["kl"] for row in rows(result)] == pytest.approx((ours - theirs).sum(1).tolist(), abs=1e-4)
    assert [row["finished"] for row in rows(result)] == [True, True, True, False]
    assert rows(result, "metrics")[0]["entropy"] == pytest.approx(-(ours.sum() / mask.sum()).item(), abs=1e-4)


def test_a_failed_reward_is_left_out_and_counted(align, job, monkeypatch):
    keys = (*weights.sgd(learning_rate=0.1, max_steps=1), "sampling.n=4")
    scripted.dictate(monkeypatch)
    failing = align(job, *keys, reward="len(r) or None", out="failing")
    scripted.dictate(monkeypatch, [ids for ids in scripted.RESPONSES if len(ids) > 1])
    without = align(job, *keys, "sampling.n=3", reward="len(r)", out="without")
    assert (failing.summary["rollouts"], failing.summary["failures"], without.summary["failures"]) == (16, 4, 0)
    assert rows(failing, "metrics")[0]["grad_norm"] > 0.1
    weights.assert_same("failing", "without")


def test_a_step_without_any_reward_is_skipped_and_three_stop_the_run(align, job):
    reward = "None if ' 3 ' in prompt[0]['content'] else 1.5"
    metrics = rows(align(job, "trainer.max_steps=8", "sampling.n=4", reward=reward, batch_size=1), "metrics")
    assert [row["reward"] for row in metrics if "reward" in row] == [1.5] * 7
    assert [row["reward_failures"] for row in metrics if "reward" not in row] == [4]
    with pytest.raises(RunError, match="failed on every rollout"):
        align(job, reward="None")


def test_the_prompt_runs_once_in_each_part_of_a_step(align, job, scorer):
    data = tiny.write_rows(Path("long.jsonl"), [{"prompt": "with a class " * 150}])
    keys = ("reward=model", f"reward.path={scorer}", "sampling.n=8", "sampling.max_new_tokens=4")
    with tiny.embedded_tokens() as passes:
        align(job, *keys, reward=None, data=data)
    # Sampling, reward, policy, reference, and each update. `grpo` needs neither of the middle two.
    prompt, parts = passes[0], {"ppo": 6, "rloo": 5, "grpo": 3}[job]
    assert prompt > 400
    assert [tokens // prompt for tokens in passes if tokens >= prompt] == [1] * parts
    assert sum(passes) < (parts + 1) * prompt


def test_longreward_on_documents_drives_it(align, job, policy, monkeypatch):
    texts = [" ".join(documents.facts(0)[:count]) for count in (1, 4)]
    scripted.dictate(monkeypatch, responses := [[*tiny.tokenizer().encode(text), scripted.END] for text in texts])
    keys = [*weights.sgd(learning_rate=1e-3, max_steps=2), "sampling.n=2", "sampling.max_new_tokens=200"]
    keys += [f"data={documents.write(1)['data']}", "kl_coef=0.05"]
    keys += ["gae_lambda=1"] if job == "ppo" else []  # Or a new critic credits only the last tokens.
    with chat_server(rules.judge) as (url, requests):
        result = align(job, *keys, *documents.reward_keys(url), reward=None)
    short, whole = rows(result)[2:]
    assert whole["reward"] > short["reward"] and whole["tokens"] == len(responses[1])
    assert whole["kl"] > short["kl"] and result.summary["failures"] == 0
    assert {"helpfulness", "logicality", "completeness", "statements"} <= set(map(rules.kind, requests))
    assert (result.folder / "usage.jsonl").is_file()
