import json
import shutil

import pytest
import tiny
import weights
from transformers import AutoModelForCausalLM

from prefloop.data.errors import RunError, UserError

VOWEL_SHARE = "sum(c in 'aeiou' for c in r) / max(len(r), 1)"


@pytest.fixture
def ppo(run, policy, preferences, function_reward):
    def ppo(*arguments, reward=VOWEL_SHARE, **keys):
        small = ("sampling.max_new_tokens=6", "batch_size=4", f"model={policy}", f"data={preferences}")
        return run("ppo", *small, *function_reward(reward), *arguments, **keys)

    return ppo


def metrics(result):
    return tiny.read_rows(result.folder / "metrics.jsonl")


@pytest.mark.parametrize(("lora", "rate", "steps"), [("none", 1e-2, 30), ("default", 5e-3, 100)])
def test_ppo_raises_a_function_reward(ppo, lora, rate, steps):
    keys = weights.trainer_keys(learning_rate=rate, max_steps=steps, activation_checkpointing=False)
    result = ppo(*keys, "sampling.n=8", lora=lora, kl_coef=0.002, seed=1)
    first, last = (result.summary[part]["reward"] for part in ("first_quarter", "last_quarter"))
    assert last["low"] > first["high"] + 0.1
    assert max(row["clip_fraction"] for row in metrics(result)) > 0
    assert weights.saved(result.folder)["weight"].abs().max() > 0, "the value head did not train"


def test_the_kl_penalty_holds_the_policy_near_the_reference(ppo):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=16, activation_checkpointing=False)
    free, held = (ppo(*keys, "sampling.n=8", kl_coef=c).summary["last_quarter"]["kl"]["value"] for c in (0, 1))
    assert held < free / 2


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_first_ratio_is_1_and_the_first_kl_is_0(ppo, tmp_path, architecture):
    model = tiny.save(tmp_path / "model", architecture, attention_dropout=0.5)
    result = ppo("sampling.temperature=0.7", "trainer.max_steps=1", model=model, epochs=1)
    assert metrics(result)[0]["ratio_deviation"] < 1e-5
    assert abs(metrics(result)[0]["kl"]) < 1e-5
    _, report = AutoModelForCausalLM.from_pretrained(result.folder / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


@pytest.mark.parametrize("lora", ["none", "default"])
def test_a_resumed_run_equals_an_uninterrupted_one(ppo, lora):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=5, save_steps=3)
    whole = ppo(*keys, lora=lora, out="whole").folder
    cut = shutil.copytree(whole, whole.with_name("cut"))
    shutil.rmtree(cut / "checkpoints" / "checkpoint-5")
    (cut / "run.json").write_text(json.dumps(json.loads((cut / "run.json").read_text()) | {"status": "running"}))
    ppo(*keys, lora=lora, out=cut)
    weights.assert_same(cut, whole, atol=1e-7)
    assert tiny.read_rows(cut / "rollouts.jsonl") == tiny.read_rows(whole / "rollouts.jsonl")


def test_the_prompt_runs_once_in_each_part_of_a_step(run, policy, scorer, tmp_path):
    data = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "with a class " * 150}])
    keys = ("reward=model", f"reward.path={scorer}", "sampling.n=8", "sampling.max_new_tokens=4", "epochs=2")
    with tiny.embedded_tokens() as passes:
        run("ppo", *keys, model=policy, data=data)
    prompt = passes[0]
    assert prompt > 400
    # Sampling, reward, policy with value, reference, and the two updates.
    assert [tokens // prompt for tokens in passes if tokens >= prompt] == [1] * 6
    assert sum(passes) < 7 * prompt


def test_a_failed_reward_is_left_out_and_counted(ppo):
    result = ppo("trainer.max_steps=8", reward="None if ' 3 ' in prompt[0]['content'] else 1.5", batch_size=1)
    assert (result.summary["rollouts"], result.summary["failures"]) == (32, 4)
    assert [row["reward"] for row in metrics(result) if "loss" in row] == [1.5] * 7
    assert [row["reward_failures"] for row in metrics(result) if "loss" not in row] == [4]


def test_a_reward_that_always_fails_stops_the_run(ppo):
    with pytest.raises(RunError, match="failed on every rollout"):
        ppo(reward="None")


def test_a_reward_model_with_another_tokenizer_drives_it(run, policy, preferences):
    scorer = run("rm", "trainer.save_strategy='no'", model=tiny.MINILM, data=preferences, lora="default").folder
    keys = ("reward=model", f"reward.path={scorer}", "sampling.max_new_tokens=4")
    assert run("ppo", *keys, model=policy, data=preferences).summary["last_quarter"]["reward"]["n"] == 32


def test_sampling_that_is_not_the_scored_distribution_is_refused(ppo):
    with pytest.raises(UserError, match="sampling: PPO must sample"):
        ppo("sampling.top_p=0.9")
