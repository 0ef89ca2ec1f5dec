"""Rollouts from an engine whose replies a test dictates. tests/real_vllm has the same against vLLM itself."""

import logging
import os
import signal
import threading
import time
from pathlib import Path

import killing
import psutil
import pytest
import scripted
import tiny
import torch
import waiting_engine
import weights
from server import chat_server
from transformers import AutoModelForCausalLM, AutoTokenizer
from waiting_engine import UNCHECKED

from prefloop.core.errors import RunError, UserError
from prefloop.launch.recipes import load_recipe
from prefloop.train.rl.on_policy import OnPolicy


def metrics(folder, name):
    return [row[name] for row in tiny.read_rows(Path(folder, "metrics.jsonl")) if name in row]


def completions(posts):
    return [body for route, body in posts if route == "/v1/completions" and body["temperature"]]


def is_probe(request):
    return request["n"] == 8


@pytest.mark.parametrize("job", ["rloo", "grpo", "ppo"])
def test_the_correction_equals_a_hand_calculation(align, policy, job):
    """The tiny model's log-probabilities are near −6, so these give weights on both sides of the cap."""
    log_q = [[-4.5 - 0.7 * place for place in range(len(ids))] for ids in scripted.RESPONSES]
    keys = [*weights.sgd(learning_rate=0.1, max_steps=1), "batch_size=1", "kl_coef=0", "sampling.n=4", UNCHECKED]
    keys += ["sampling.temperature=0.7", "sampling.importance_cap=1.5"]
    keys += ["epochs=1", "gae_lambda=1", "whiten_advantages=false"] if job == "ppo" else []
    with waiting_engine.running(lambda _: zip(scripted.RESPONSES, log_q, strict=True)) as (url, posts):
        result = align(job, *keys, f"sampling.url={url}", reward="len(r)")

    model, ((request,), tokenizer) = (
        AutoModelForCausalLM.from_pretrained(policy),
        (completions(posts), tiny.tokenizer()),
    )
    ids, attention, predicts = scripted.padded([request["prompt"]])
    log_pi = scripted.logprobs(model, ids, attention, 0.7)
    q = torch.zeros_like(log_pi).masked_scatter(predicts.bool(), torch.tensor([x for row in log_q for x in row]))
    w = (log_pi.detach() - q).exp().clamp(max=1.5) * predicts
    r = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(scripted.RESPONSES, True)])
    by_response = {
        "rloo": (r - (r.sum() - r) / 3) / 4,
        "grpo": (r - r.mean()) / (r.std() + 1e-4) / predicts.sum(1) / 4,
        "ppo": r / predicts.sum(),  # The critic starts at 0, so each token's advantage is the reward.
    }
    (by_response[job] * (w * log_pi).sum(1)).sum().backward()
    expected = {name: weight.detach() + 0.1 * weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(weights.saved(result.folder / "model/model.safetensors"), expected, atol=1e-5, rtol=0)

    w, gap = w[predicts.bool()], (log_pi.detach() - q).abs()[predicts.bool()]
    assert 0 < (capped := float((w == 1.5).float().mean())) < 1
    logged = [metrics(result.folder, name)[0] for name in ("importance_weight", "importance_capped", "logprob_gap")]
    assert logged == pytest.approx([float(w.mean()), capped, float(gap.mean())], abs=1e-4)


def test_ids_go_in_with_nothing_that_changes_the_distribution(rloo, policy):
    with waiting_engine.running() as (url, posts):
        rloo(f"sampling.url={url}", UNCHECKED, "trainer.max_steps=1", "stop_tokens=[z]", "sampling.temperature=0.7")
    tokenizer, requests = AutoTokenizer.from_pretrained(policy), completions(posts)
    assert all(tokenizer.decode(request["prompt"]).endswith("<|im_start|>assistant\n") for request in requests)
    expected = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "max_tokens": 6}
    assert requests[0].items() >= (expected | {"stop_token_ids": [2, tokenizer.convert_tokens_to_ids("z")]}).items()
    assert len({request["seed"] for request in requests}) == 4


def test_overlap_samples_the_next_step_during_this_one_and_one_step_stale_at_most(rloo, monkeypatch):
    steps, asked_before_update, report = 4, [], OnPolicy._report

    def waiting_for_the_next(self, engine, *arguments):
        wanted, deadline = 4 * min(engine.state.global_step + 2, steps), time.monotonic() + 60
        while len(asked := [r for r in completions(posts) if not is_probe(r)]) < wanted and time.monotonic() < deadline:
            time.sleep(0.01)
        asked_before_update.append(len(asked))
        report(self, engine, *arguments)

    monkeypatch.setattr(OnPolicy, "_report", waiting_for_the_next)
    with waiting_engine.running() as (url, posts):
        keys = [f"sampling.url={url}", UNCHECKED, f"trainer.max_steps={steps}", "lora=default"]
        result = rloo(*keys, "sampling.overlap=true")
    assert asked_before_update == [8, 12, 16, 16]

    def weights_of(requests):  # An adapter's name has the number of steps that it was trained for.
        return [int(request["model"].split("-")[2]) for request in requests]

    assert weights_of(r for r in completions(posts) if not is_probe(r)) == [0] * 8 + [1] * 4 + [2] * 4
    assert weights_of(filter(is_probe, completions(posts))) == [1, 2, 3]
    assert len(metrics(result.folder, "logprob_gap")) == steps


def test_a_judge_is_asked_while_other_prompts_are_still_sampled(rloo):
    judged, order = threading.Event(), iter(range(99))

    def sample(request):
        """The prompt that comes first is held back until the judge has been asked about another."""
        assert next(order) or judged.wait(60)
        return [([70 + sum(request["prompt"]) % 20] * 6, [-5.0] * 6)] * request["n"]

    def judge(request):
        judged.set()
        return f"[[{1 + sum(request['messages'][0]['content'].encode()) % 10}]]"

    with waiting_engine.running(sample) as (url, _), chat_server(judge) as (judge_url, asked):
        keys = ["reward=judge", "reward.judge.model=m", f"reward.judge.url={judge_url}", "trainer.max_steps=1"]
        result = rloo(*keys, f"sampling.url={url}", UNCHECKED, "sampling.vllm.restarts=0", reward=None)
    rows = tiny.read_rows(result.folder / "rollouts.jsonl")
    for row in rows:  # Each has the score of its own prompt, although they arrived in another order.
        (request,) = [request for request in asked if f"Is item {row['id']} " in str(request)]
        assert f"[[{row['reward']:g}]]" == judge(request)
    assert len({row["reward"] for row in rows}) > 1


def test_a_server_that_fails_for_good_leaves_a_checkpoint_to_go_on_from(rloo, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "a-secret")
    replies = iter([None] * 8)

    def sample(request):
        return next(replies, 500) or waiting_engine.full_length(request)

    keys = [UNCHECKED, "trainer.max_steps=4", "out=run"]
    with (
        waiting_engine.running(sample) as (url, _),
        pytest.raises(RunError, match=r"(?s)HTTP 500.*Step 2 is saved") as e,
    ):
        rloo(*keys, f"sampling.url={url}")
    assert "a-secret" not in str(e.value) + caplog.text and caplog.text.count("Trying again") == 2
    with waiting_engine.running() as (url, posts):
        rloo(*keys, f"sampling.url={url}")
        assert len(completions(posts)) == 8
        weights.assert_same("run", rloo(*keys, f"sampling.url={url}", out="whole").folder, atol=0)


@pytest.mark.parametrize(
    ("responses", "message"),
    [([([70], [-5.0])] * 4, "after 1 tokens, without a stop token"), ([([2], [-5.0])], "1 responses in place of 4")],
)
def test_a_reply_that_is_not_what_was_asked_for_stops_the_run(rloo, responses, message):
    with waiting_engine.running(lambda _: responses) as (url, _), pytest.raises(RunError, match=message):
        rloo(f"sampling.url={url}", UNCHECKED, "sampling.vllm.restarts=0")


@pytest.mark.parametrize(
    ("server", "key", "cause", "advice"),
    [
        ({"lacking": ["/collective_rpc"]}, "seed=0", "no route /collective_rpc", "VLLM_SERVER_DEV_MODE=1 vllm serve"),
        ({"lacking": ["/v1/load_lora_adapter"]}, "lora=default", "no route /v1/load", "RUNTIME_LORA_UPDATING=1"),
        ({}, "lora.rank=20", "no adapters of rank 20", "--enable-lora --max-lora-rank 32"),
        (
            {"settings": {"model_config": {"dtype": "torch.float32", "logprobs_mode": "raw_logprobs"}}},
            "sampling.temperature=0.7",
            "does not give the log-probabilities",
            "--logprobs-mode processed_logprobs",
        ),
        ({}, "sampling.model=other", "lists policy, and no other", "sampling.model"),
    ],
)
def test_a_server_that_cannot_do_the_job_is_refused_before_weights_load(rloo, server, key, cause, advice):
    with (
        waiting_engine.running(**server) as (url, _),
        tiny.embedded_tokens() as passes,
        pytest.raises(UserError) as error,
    ):
        rloo(f"sampling.url={url}", key)
    assert cause in str(error.value) and advice in str(error.value) and not passes


def test_an_engine_that_loads_adapters_and_ignores_them_is_noticed_before_the_first_step(rloo):
    with (
        waiting_engine.running(applies_adapters=False) as (url, posts),
        pytest.raises(RunError, match="does not apply"),
    ):
        rloo(f"sampling.url={url}", UNCHECKED, "lora=default")
    assert not completions(posts)


def test_a_job_that_stops_asks_its_judge_no_further(rloo):
    """The gap stops this one, at the first step, while the second step's rollouts are with the judge."""
    stopped = threading.Event()

    def judge(request):
        assert len(asked) <= 16 or stopped.wait(60)
        return "[[5]]"

    with waiting_engine.running() as (url, _), chat_server(judge) as (judge_url, asked):
        keys = ["reward=judge", "reward.judge.model=m", f"reward.judge.url={judge_url}", "reward.judge.concurrency=1"]
        with pytest.raises(RunError, match="does not sample the policy"):
            rloo(*keys, f"sampling.url={url}", "sampling.overlap=true", reward=None)
        stopped.set()
        for thread in [thread for thread in threading.enumerate() if thread.name == "prefloop rewards"]:
            thread.join(60)
    assert 16 <= len(asked) < 32


def test_another_kind_of_server_or_none_is_refused(rloo):
    with (
        chat_server(str, {"policy": "llamacpp"}) as (url, _),
        pytest.raises(UserError, match=r"(?s)no vLLM.*vllm serve"),
    ):
        rloo(f"sampling.url={url}")
    with pytest.raises(UserError, match=r"(?s)does not answer.*vllm serve"):
        rloo(f"sampling.url={url}", "sampling.vllm.wait=0")


@pytest.mark.parametrize(
    ("job", "keys", "message"),
    [
        ("ppo", "sampling.overlap=true", "sampling.overlap: has no effect"),
        ("genrm", "sampling.vllm.python=env", "sampling.vllm.python: has no effect"),
        ("ppo", "sampling.url=http://localhost:1 sampling.vllm.gpus=[1]", "sampling.vllm.gpus: has no effect"),
        ("ppo", "sampling.url=http://localhost:1 sampling.engine=vllm", "one or the other"),
        ("ppo", "sampling.model=policy", "needs `url`"),
        ("grpo", "sampling.engine=vllm trainer.use_vllm=true", "trainer.use_vllm: .* says the same"),
        ("grpo", "sampling.engine=vllm sampling.vllm.args.host=0.0.0.0", "host is set by the job"),
        ("grpo", "monitor.data=x monitor.sampling.engine=vllm", "samples as the steps do"),
        ("pairs", "sampling.vllm.memory=0.5", "sampling.vllm.memory: has no effect"),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(job, keys, message):
    reward = [] if job == "genrm" else ["reward=math"]
    with pytest.raises(UserError, match=message):
        load_recipe(job, "model=m", "data=d", *reward, *keys.split())


def test_a_missing_vllm_is_named_with_how_to_install_it(rloo, monkeypatch):
    with pytest.raises(UserError, match=r"sampling.vllm.python: .* has no vLLM.*pip install vllm"):
        rloo("sampling.engine=vllm", f"sampling.vllm.python={killing.COMMAND.with_name('python')}")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"sampling.vllm.python: is required.*pip install vllm"):
        rloo("trainer.use_vllm=true")


def test_trls_keys_start_an_engine_that_is_sized_from_the_job(rloo, monkeypatch):
    environment = waiting_engine.environment("env")
    (environment / "bin/vllm").symlink_to(environment / "bin/python")
    monkeypatch.setenv("PATH", f"{environment}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("VLLM_API_KEY", "for another server")
    trl = weights.trainer_keys(use_vllm=True, vllm_mode="colocate", vllm_model_impl="transformers", max_steps=2)
    keys = ["lora.rank=12", "trust_remote_code=true", "rope_scaling={rope_type: yarn, factor: 2}"]
    rloo(*trl, *keys, UNCHECKED, "sampling.vllm.args.kv_cache_dtype=fp8", "sampling.vllm.args.enforce_eager=null")
    (engine,) = waiting_engine.started()
    longest = max(len(request["prompt"]) for request in completions(engine["posts"]))
    expected = {"host": "127.0.0.1", "max-model-len": str(longest + 6), "max-num-seqs": "16", "max-lora-rank": "16"}
    expected |= {"trust-remote-code": True, "model-impl": "transformers", "kv-cache-dtype": "fp8"}
    assert engine["flags"].items() >= expected.items() and "enforce-eager" not in engine["flags"]
    assert '"rope_type": "yarn"' in engine["flags"]["hf-overrides"] and "VLLM_API_KEY" not in engine["variables"]
    assert not psutil.pid_exists(engine["pid"])


def test_trls_keys_for_a_server_send_it_merged_weights(align):
    with waiting_engine.running(lacking=["/v1/load_lora_adapter"]) as (url, posts):
        port = url.split(":")[2].removesuffix("/v1")
        trl = weights.trainer_keys(use_vllm=True, vllm_mode="server", vllm_server_port=port, vllm_group_port=1)
        align("grpo", *trl, "lora=default", "trainer.max_steps=1", UNCHECKED)
    assert [route for route, _ in posts[1:4]] == ["/collective_rpc", "/reset_prefix_cache", "/v1/completions"]


def test_sigterm_that_ends_the_engine_too_saves_without_starting_it_again(rloo, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    collect = OnPolicy.collect

    def preempted(self, engine, forward):
        if engine.state.global_step == 2:
            process = psutil.Process(waiting_engine.started()[0]["pid"])
            process.terminate()
            killing.assert_gone([process], 30)
            os.kill(os.getpid(), signal.SIGTERM)
        return collect(self, engine, forward)

    monkeypatch.setattr(OnPolicy, "collect", preempted)
    keys = ["sampling.engine=vllm", f"sampling.vllm.python={waiting_engine.environment('env')}", UNCHECKED]
    with pytest.raises(KeyboardInterrupt):
        rloo(*keys, "trainer.max_steps=4", out="run")
    assert Path("run/checkpoints/checkpoint-2/complete").exists() and caplog.text.count("Starting vLLM") == 1


def test_a_slurm_job_asks_for_the_engines_gpus_too(rloo):
    keys = ["launch=slurm", "launch.submit=false", "launch.nodes=2", "launch.processes=6", "sampling.engine=vllm"]
    script = rloo(*keys, "sampling.vllm.gpus=[6,7]").summary["slurm"]["script"]
    assert "#SBATCH --gpus-per-node=8\n" in script and "#SBATCH --cpus-per-task=64\n" in script
