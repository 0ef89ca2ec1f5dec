"""Jobs that do not train, on several ranks or with a model on several devices, and how rows are dealt."""

import json
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import documents
import pytest
import rules
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from server import chat_server

from prefloop.core import ranks
from prefloop.core.errors import BudgetError, UserError
from prefloop.core.files import digest
from prefloop.core.run_folder import RunFolder
from prefloop.models.batching import deal_passes
from prefloop.models.loading import weights as loading
from prefloop.models.passes import TokenGroup


def rounded(file):
    """A row's figures differ in their last digits with the rows that share its pass."""
    lines = [text] if (text := file.read_text()) and file.suffix == ".json" else text.splitlines()
    return [json.loads(line, parse_float=lambda number: pytest.approx(float(number), abs=1e-4)) for line in lines]


def assert_same_output(actual, expected):
    names = sorted(file.name for file in expected.glob("*.json*") if file.name not in ("run.json", "usage.jsonl"))
    assert len(names) > 1
    for name in names:
        text = (actual / name).read_text()
        assert list(map(json.loads, [text] if name.endswith(".json") else text.splitlines())) == rounded(
            expected / name
        )


@pytest.fixture
def jobs(policy, scorer, preferences):
    common = [f"data={preferences}", "reward=model", f"reward.path={scorer}"]
    sampled = [*common, f"model={policy}", "sampling.max_new_tokens=5"]
    return {
        "score": common,
        "bench": common,
        "pairs": [*sampled, "sampling.n=3", "allow_cut_off=true"],
        "compare": [*sampled, f"policies.other={tiny.save('other', seed=1)}"],
    }


@pytest.mark.parametrize("job", ["score", "bench", "pairs", "compare"])
def test_two_ranks_share_the_tokens_and_give_one_processs_output(run, on_two_ranks, jobs, job):
    with tiny.embedded_tokens() as passes:
        one = run(job, *jobs[job], out="one")
    two = on_two_ranks(job, *jobs[job], out="two", probe="tokens")
    assert_same_output(two.folder, one.folder)
    assert all(0.35 < sum(rank_tokens) / sum(passes) < 0.65 for rank_tokens in two.summary["seen"])
    assert (two.folder / "report.html").is_file()


def test_a_long_document_is_one_ranks_whole_share(on_two_ranks, scorer):
    rows = [{"prompt": "with a class " * 100, "chosen": "yes", "rejected": "no"}, *tiny.preference_rows(5)]
    data = tiny.write_rows(Path("rows.jsonl"), [row | {"prompt": str(row["prompt"])} for row in rows])
    seen = on_two_ranks("score", "reward=model", f"reward.path={scorer}", data=data, probe="tokens").summary["seen"]
    assert all(0.3 < sum(rank_tokens) / sum(map(sum, seen)) < 0.7 for rank_tokens in seen)


@pytest.mark.slow
def test_work_that_ranks_saved_is_taken_up_by_one_process_and_the_budget_is_the_jobs(run, on_two_ranks, monkeypatch):
    inputs = [f"{key}={value}" for key, value in documents.write(6).items()]
    with chat_server(rules.judge) as (url, requests):
        keys = [*inputs, *documents.reward_keys(url), "reward.judge.concurrency=2"]
        whole = run("pairs", *keys, out="whole")
        (usage,) = tiny.read_rows(whole.folder / "usage.jsonl")
        budget = (usage["prompt_tokens"] + usage["completion_tokens"]) * 3 // 4
        monkeypatch.setenv("PREFLOOP_CACHE", "another")
        requests.clear()
        with pytest.raises(BudgetError):
            on_two_ranks("pairs", *keys, f"reward.judge.token_budget={budget}", out="paused")
        spent = tiny.read_rows(Path("paused/usage.jsonl"))
        assert (len(spent), sum(row["calls"] for row in spent)) == (2, len(requests))
        assert budget / 2 < sum(row["prompt_tokens"] + row["completion_tokens"] for row in spent) <= budget
        assert_same_output(run("pairs", *keys, out="paused").folder, whole.folder)
        assert len(requests) == usage["calls"]


@pytest.mark.slow
def test_waiting_for_a_judge_trips_no_time_out(run, policy, scorer, preferences):
    waits = [25]

    def judge(request):
        time.sleep(waits.pop() if waits else 0)
        return "[[7]]"

    with chat_server(judge) as (url, _):
        keys = ["reward=mix", "reward.parts.a=judge", f"reward.parts.a.judge.url={url}", "reward.parts.a.judge.model=j"]
        keys += ["reward.parts.b=model", f"reward.parts.b.path={scorer}", "sampling.max_new_tokens=4", "batch_size=1"]
        keys += ["trainer.ddp_timeout=12", "trainer.max_steps=2", "launch.processes=2", "deepspeed=zero3"]
        summary = run("rloo", *keys, model=policy, data=preferences).summary
    assert (summary["steps"], summary["failures"], waits) == (2, 0, [])


def test_progress_of_the_first_format_is_taken_up():
    Path("progress").mkdir()
    Path(f"progress/{digest('scoring')}.jsonl").write_text('["A","B"]\n["C"]\n["D')
    done = RunFolder(Path()).resumable("scoring", "abcde", lambda rest: ([letter] for letter in rest))
    assert list(done) == ["A", "B", "C", "d", "e"]


@pytest.mark.filterwarnings("ignore:The following device_map keys")
@pytest.mark.parametrize("job", ["pairs", "compare"])
def test_a_model_whose_layers_are_in_several_places_gives_the_same_output(run, jobs, job, monkeypatch):
    """Without GPUs, one layer is on disk. The same hooks of accelerate bring a layer and its inputs together."""
    one = run(job, *jobs[job], out="one")
    places = {"model.layers.1": "disk"} | dict.fromkeys(["model.layers.0", "model.embed_tokens", "model.norm"], "cpu")
    places |= dict.fromkeys(["model.rotary_emb", "lm_head", "score"], "cpu")
    monkeypatch.setattr(loading, "spreading", lambda: {"device_map": places, "offload_folder": "offloaded"})
    assert_same_output(run(job, *jobs[job], out="spread").folder, one.folder)
    assert loading.load_policy("other").model.layers[1].mlp.up_proj.weight.is_meta


def test_more_devices_or_processes_than_can_be_used_are_refused(run, jobs, policy, preferences):
    with pytest.raises(UserError, match=r"launch\.devices: 99 for each process is more than"):
        run("serve", *jobs["score"][1:], "launch.devices=99")
    with pytest.raises(UserError, match="training spreads a model by deepspeed=zero3"):
        run("dpo", "launch.devices=2", model=policy, data=preferences)
    stages = {"dpo": {"job": "dpo", "data": preferences}}
    Path("own.yaml").write_text(json.dumps({"job": "loop", "model": policy, "stages": stages}))
    assert run("own.yaml", "launch.devices=99").summary["stages"]["dpo"]["steps"] == 1  # No stage here uses them.
    with pytest.raises(UserError, match="runs in one process"):
        run("inspect", "launch.processes=2", data=preferences)


def groups_of(lengths):
    return [TokenGroup(torch.empty(length - 1), [torch.empty(1)]) for length in lengths]


def tokens_by_rank(one_pass, lengths):
    return [sum(lengths[index] for index in share) for share in one_pass]


def test_no_rank_waits_for_a_long_document():
    lengths = [4000] * 16 + [64_000, 30_000, 29_000]
    passes = deal_passes(groups_of(lengths), 3, 4096, shared=True)
    assert sum(max(tokens_by_rank(one_pass, lengths)) for one_pass in passes) == 64_000


@given(st.lists(st.integers(2, 9000), min_size=1, max_size=40), st.integers(1, 8), st.booleans())
def test_each_group_is_dealt_once_to_a_pass_that_is_no_larger_than_it_must_be(lengths, count, shared):
    passes = deal_passes(groups_of(lengths), count, 4096, shared)
    assert sorted(chain.from_iterable(chain.from_iterable(passes))) == list(range(len(lengths)))
    for one_pass in passes:
        largest = max(lengths[index] for index in chain.from_iterable(one_pass))
        assert len(one_pass) == count and max(tokens_by_rank(one_pass, lengths)) <= max(4096, largest)
    assert all(all(one_pass) for one_pass in passes[:-1])


@given(st.lists(st.integers(0, 9000), max_size=40), st.integers(1, 8))
def test_each_item_is_dealt_once_and_no_rank_idles_while_another_has_two(costs, count):
    shares = ranks.deal(costs, count)
    assert sorted(index for share in shares for index in share) == list(range(len(costs)))
    assert all(share == sorted(share) for share in shares)
    assert sum(map(bool, shares)) == min(count, len(costs))
    within_one_item_of_even = (sum(costs) + len(costs)) / count + max(costs, default=0) + 1
    assert all(sum(costs[index] for index in share) <= within_one_item_of_even for share in shares)


@pytest.mark.parametrize(
    ("costs", "shares"),
    [
        ([100, 100, 100, 90, 90, 90], [[0, 1, 2], [3, 4, 5]]),  # Two documents with three questions each.
        ([10, 64_000, 30, 20], [[0, 1], [2, 3]]),
        ([50, 100, 50], [[1], [0, 2]]),  # Any two stretches would take 150.
    ],
)
def test_neighbours_stay_together_unless_a_rank_would_wait_for_it(costs, shares):
    assert ranks.deal(costs, 2) == shares


@pytest.mark.parametrize(("rank", "first"), [("0", True), ("1", False)])
def test_a_rank_knows_whether_it_is_the_first_before_it_has_connected(monkeypatch, rank, first):
    for name, value in {"RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert ranks.is_first() == first


SHARE_OUT = """
import json, sys
import torch.distributed as dist
from prefloop.core import ranks
from prefloop.core.errors import BudgetError

rank, calls = int(sys.argv[1]), []
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
ranks.connect(dist.group.WORLD)

def work(share):
    calls.append(share)
    return [f"{index} by {rank}" for index in share]

def pausing(share):
    if rank == 1:
        raise BudgetError("paused", key="token_budget")
    return work(share)

seen = [ranks.share_out([50, 100, 50], work), ranks.share_out([1], work), ranks.from_first(rank)]
try:
    ranks.share_out([1, 1], pausing)
except BudgetError as error:
    print(json.dumps([*seen, str(error), calls]))
dist.destroy_process_group()
"""


def test_every_rank_gets_all_results_in_order_and_a_pause_on_one_reaches_all():
    started = [subprocess.Popen([sys.executable, "-c", SHARE_OUT, rank], stdout=subprocess.PIPE) for rank in "01"]
    first, second = (json.loads(process.communicate()[0].splitlines()[-1]) for process in started)
    on_both = [["0 by 1", "1 by 0", "2 by 1"], ["0 by 0"], 0, "token_budget: paused"]
    assert first == [*on_both, [[1], [0], [0]]]
    assert second == [*on_both, [[0, 2], []]]
