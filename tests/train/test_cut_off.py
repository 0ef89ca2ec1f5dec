"""Samples that are nearly all cut off are reported at once, with the remedy."""

from pathlib import Path

import pytest
import scripted
import tiny
import torch
from server import chat_server

from prefloop.core.errors import RunError
from prefloop.llm import policies

THINKING = "{% if enable_thinking is not defined or enable_thinking %}Think.{% endif %}" + tiny.CHATML
SWITCH = "chat_template_kwargs.enable_thinking=false"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "samples were cut off" in record.getMessage()]


@pytest.fixture
def pairs(run, function_reward):
    data = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"Item {index}?"} for index in range(40)])
    keys = [*function_reward("sum(map(ord, r))"), f"data={data}", "sampling.n=2", "allow_cut_off=true"]
    return lambda *more: run("pairs", *keys, "sampling.max_new_tokens=2", *more)


@pytest.fixture
def chunks(monkeypatch, caplog):
    """Gains the prompts of each chunk that is sampled in this process, and the warnings that came before it."""
    stock, seen = policies.Policy._sample, []

    def noted(self, chat, sampler, groups):
        seen.append((len(groups), len(warnings(caplog))))
        return stock(self, chat, sampler, groups)

    monkeypatch.setattr(policies.Policy, "_sample", noted)
    return seen


@pytest.mark.parametrize(
    ("template", "keys", "advised"), [(tiny.CHATML, [], False), (THINKING, [], True), (THINKING, [SWITCH], False)]
)
def test_a_local_policy_warns_once_before_its_second_chunk(pairs, chunks, caplog, template, keys, advised):
    result = pairs(f"model={tiny.save(Path('model'), with_tokenizer=tiny.tokenizer(template))}", *keys)
    (warning,) = warnings(caplog)
    cut_off = sum(not row["finished"] for row in tiny.read_rows(result.folder / "scored.jsonl")[:32])
    assert warning.startswith(f"sampling: {cut_off} of the first 32 samples were cut off at 2 tokens")
    assert "raise sampling.max_new_tokens" in warning
    assert (SWITCH in warning) == advised
    assert chunks == [(16, 0), (16, 1), (8, 1)]


@pytest.mark.parametrize(("finishing", "expected"), [(1, ["sampling: 30 of the first 32 samples"]), (8, [])])
def test_a_served_policy_is_judged_by_its_first_prompts(pairs, caplog, finishing, expected):
    def reply(request):
        item = int(request["messages"][0]["content"].split()[1][:-1])
        return str(request["seed"]), "stop" if item < finishing else "length"

    with chat_server(reply) as (url, _):
        pairs(f"sampling.url={url}", "sampling.model=policy")
    assert [warning.partition(" were")[0] for warning in warnings(caplog)] == expected
    assert all(SWITCH in warning for warning in warnings(caplog))


def test_on_a_gpu_a_chunk_holds_512_samples(pairs, policy, chunks, monkeypatch):
    monkeypatch.setattr(policies, "default_device", lambda: torch.device("cuda"))
    pairs(f"model={policy}", "sampling.n=20")
    assert [prompts for prompts, _ in chunks] == [26, 14]


@pytest.mark.parametrize("job", ["ppo", "rloo", "grpo"])
@pytest.mark.parametrize(("responses", "count"), [(scripted.RESPONSES, 0), (scripted.RESPONSES[-1:] * 4, 1)])
def test_an_on_policy_job_warns_at_its_first_step_alone(align, monkeypatch, caplog, job, responses, count):
    scripted.dictate(monkeypatch, responses)
    align(job, "sampling.n=4", "trainer.max_steps=2")
    expected = ["16 of the first 16 samples were cut off at 6 tokens"] * count
    assert [warning.partition(".")[0] for warning in warnings(caplog)] == expected


def test_genrm_warns_at_its_first_step_alone(run, policy, preferences, caplog):
    keys = ["sampling.max_new_tokens=2", "sampling.n=4", "batch_size=2", "trainer.max_steps=2"]
    with pytest.raises(RunError, match="No reply of 2 steps had a verdict"):
        run("genrm", *keys, model=policy, data=preferences)
    (warning,) = warnings(caplog)
    assert "of the first 8 samples were cut off at 2 tokens" in warning
