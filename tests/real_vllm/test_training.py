"""On-policy jobs and the monitor against a running vLLM, in fp32."""

from pathlib import Path

import pytest
import real_vllm
import tiny
import verdict_task
import weights

from prefloop.core.errors import RunError, UserError
from prefloop.llm.vllm.client import VllmClient

pytestmark = pytest.mark.vllm


def gaps(result, name="logprob_gap"):
    return [row[name] for row in tiny.read_rows(result.folder / "metrics.jsonl") if name in row]


def assert_it_learns(result, steps):
    first, last = (result.summary[f"{part}_quarter"]["reward"] for part in ("first", "last"))
    print(f"reward {first['value']:.2f} to {last['value']:.2f}, largest gap {max(gaps(result)):.1e}")
    assert last["low"] > first["high"]
    assert len(gaps(result)) == steps and max(gaps(result)) < 1e-3


@pytest.mark.parametrize("ranks", ["one rank", "two under ZeRO-3"])
@pytest.mark.parametrize("lora", ["none", "default"])
@pytest.mark.parametrize("job", ["ppo", "rloo", "grpo"])
def test_a_reward_rises(run, on_two_ranks, small, server, job, lora, ranks):
    keys = [*small, f"sampling.url={server}", "sampling.n=8", "kl_coef=0.002", "trainer.max_steps=32", f"lora={lora}"]
    keys += ["trainer.lr_scheduler_type=constant"]
    result = run(job, *keys) if ranks == "one rank" else on_two_ranks(job, *keys, "deepspeed=zero3")
    assert_it_learns(result, 32)
    assert list(VllmClient(server).models()) == ["served"] and not list((result.folder / "vllm").iterdir())


@pytest.mark.parametrize("ranks", ["one rank", "two under ZeRO-3"])
def test_a_reward_rises_on_rollouts_that_are_one_step_old(run, on_two_ranks, small, server, preferences, ranks):
    keys = [*small, f"sampling.url={server}", "sampling.overlap=true", "trainer.max_steps=32"]
    keys += [f"eval_data={preferences}", "monitor.every=10", "trainer.lr_scheduler_type=constant"]
    result = run("grpo", *keys) if ranks == "one rank" else on_two_ranks("grpo", *keys, "deepspeed=zero3")
    assert_it_learns(result, 32)
    first, *later = gaps(result, "importance_weight")
    assert first == pytest.approx(1, abs=1e-5) and max(abs(weight - 1) for weight in later) > 0.01
    assert max(gaps(result, "monitor/logprob_gap")) < 1e-3


@pytest.mark.parametrize(("steps", "overlap"), [(0, False), (2, False), (2, True)])
def test_without_the_transfer_the_run_stops_and_says_why(run, small, server, steps, overlap):
    message = rf"After {steps} steps, vLLM at \S+ does not sample the policy in training.*its weights are old"
    with real_vllm.without_transfer(server, after=steps) as url, pytest.raises(RunError, match=message) as error:
        run("rloo", *small, f"sampling.url={url}", f"sampling.overlap={overlap}", "trainer.max_steps=4", out="run")
    print(error.value)
    assert len(tiny.read_rows(Path("run/metrics.jsonl")) if steps else list(Path("run").glob("metrics.*"))) == steps


def test_a_server_with_another_base_is_noticed_before_the_first_update(run, small, server):
    with pytest.raises(RunError, match=r"After 0 steps.*another model's"):
        run("rloo", *small, f"sampling.url={server}", "lora=default", model=real_vllm.save("other", seed=1))


def test_a_server_with_too_short_a_window_is_refused(run, small, server):
    keys = [f"sampling.url={server}", "sampling.max_new_tokens=3000", "rope_scaling={rope_type: yarn, factor: 2}"]
    with pytest.raises(UserError, match=r"(?s)reads 2048 tokens.*vllm serve.*--max-model-len 30\d\d.*--hf-overrides"):
        run("rloo", *small, *keys)


@pytest.mark.parametrize(
    ("key", "ranks"), [("lora.tokens=[e]", 1), ("lora.modules_to_save=[norm]", 1), ("lora.tokens=[e]", 2)]
)
def test_an_adapter_that_vllm_cannot_load_is_merged(run, on_two_ranks, small, server, key, ranks):
    keys = [*small, f"sampling.url={server}", key, "trainer.max_steps=3"]
    result = run("rloo", *keys) if ranks == 1 else on_two_ranks("rloo", *keys, "deepspeed=zero3")
    assert len(gaps(result)) == 3 and max(gaps(result)) < 1e-3 < abs(gaps(result, "kl")[-1])


def test_a_resumed_run_equals_one_that_went_through(run, small, server):
    keys = [
        *small,
        f"sampling.url={server}",
        "trainer.max_steps=4",
        "trainer.save_steps=2",
        "critic.learning_rate=1e-3",
    ]
    whole = run("ppo", *keys, out="whole").folder
    weights.interrupt(run("ppo", *keys, out="resumed").folder, after=2)
    resumed = run("ppo", *keys, out="resumed").folder
    responses = [[row["response"] for row in tiny.read_rows(folder / "rollouts.jsonl")] for folder in (whole, resumed)]
    assert responses[0] == responses[1]


def test_the_monitor_of_dpo_samples_from_it(run, model, server, preferences):
    keys = [f"monitor.data={preferences}", "monitor.sampling.max_new_tokens=6", "monitor.sampling.temperature=0"]
    keys += [f"model={model}", f"data={preferences}", "trainer.max_steps=2", "trainer.learning_rate=1e-2"]
    served, here = run("dpo", *keys, f"monitor.sampling.url={server}", out="served"), run("dpo", *keys, out="here")
    served_answers, answers = (
        [row["response"] for row in tiny.read_rows(result.folder / "monitor_samples.jsonl")]
        for result in (served, here)
    )
    assert served_answers == answers and answers[:8] != answers[8:]
    assert len(gaps(served, "monitor/logprob_gap")) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_genrm_trains_and_validates_through_it(run, on_two_ranks, model, server, ranks):
    keys = [f"model={model}", "batch_size=4", "sampling.max_new_tokens=16", "trainer.activation_checkpointing=false"]
    keys += [f"data={tiny.write_rows(Path('train.jsonl'), verdict_task.rows(64))}", f"sampling.url={server}"]
    keys += [f"eval_data={tiny.write_rows(Path('held_out.jsonl'), verdict_task.rows(15, 100))}"]
    keys += [f"warm_start.{key}" for key in ("enabled=true", "batch_size=2", "learning_rate=1e-2", "epochs=3")]
    keys += weights.trainer_keys(learning_rate=1e-3, max_steps=4)
    on_ranks = ["deepspeed=zero3", "sampling.overlap=true"]
    result = run("genrm", *keys) if ranks == 1 else on_two_ranks("genrm", *keys, *on_ranks)
    assert len(gaps(result)) == 4 and max(gaps(result)) < 1e-3
    assert min(gaps(result, "format_reward")) > 0
    assert result.summary["validation"]["no_verdict"].items() >= {"value": 0, "n": 15}.items()


def test_a_server_with_vllms_defaults_serves_long_prompts_at_temperature_1_in_half_precision(run, small, model):
    """It reads these prompts in chunks, and gives the log-probabilities before any temperature."""
    rows = [{"prompt": f"Is item {index} " + "really " * 150 + "ready?"} for index in range(4)]
    with real_vllm.serving(model, "--dtype=bfloat16", variables=real_vllm.FOR_TRAINING, log="server.log") as url:
        keys = [
            *small,
            f"sampling.url={url}",
            f"data={tiny.write_rows(Path('long.jsonl'), rows)}",
            "trainer.max_steps=2",
        ]
        with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
            run("grpo", *keys)
        result = run("grpo", *keys, "sampling.temperature=1")
    assert 1e-3 < max(gaps(result)) < 0.1 and gaps(result, "importance_weight") == pytest.approx([1, 1], abs=0.02)
