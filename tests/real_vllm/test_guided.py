"""SmolLM2-135M as a guided judge at a real vLLM and a real llama.cpp. By itself it seldom writes a verdict."""

from pathlib import Path

import pytest
import real_llama_cpp
import real_vllm
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.llm.background import result_of
from prefloop.llm.endpoint import Endpoint, EndpointConfig
from prefloop.llm.judges import JudgeConfig, Question
from prefloop.llm.verdicts import scale
from prefloop.rewards.interface import NothingScored
from prefloop.rewards.longreward.faithfulness import SUPPORT

FACTS = ["The lighthouse was built of granite.", "Its keeper tended twenty lamps."]
ROW = {"context": " ".join(FACTS), "query": "What is the lighthouse made of?"}


def need_vllm():
    if not (real_vllm.ENVIRONMENT / "installed").exists():
        pytest.skip("`make test-vllm` installs vLLM for this test.")


@pytest.fixture(
    scope="module",
    params=[pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("llama.cpp", marks=pytest.mark.slow)],
)
def url(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    if request.param == "vllm":
        need_vllm()
    with real_vllm.serving(tiny.SMOLLM, log=log) if request.param == "vllm" else real_llama_cpp.serving(log) as url:
        yield url


def mean_by_forward_passes(messages, start, labels):
    """The mean label, where at each step the tokens that fit no label are ruled out."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(tiny.SMOLLM, dtype="float32")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + start
    vocabulary = [tokenizer.decode([token]) for token in range(len(tokenizer))]

    def mean(written):
        left = [label for label in labels if f"{label}]]".startswith(written)]
        if len(left) == 1:
            return labels[left[0]]
        fitting = [n for n, text in enumerate(vocabulary) if any(f"{x}]]".startswith(written + text) for x in left)]
        with torch.no_grad():
            logits = model(**tokenizer(prompt + written, return_tensors="pt")).logits[0, -1, fitting]
        return sum(p * mean(written + vocabulary[n]) for n, p in zip(fitting, logits.softmax(0).tolist(), strict=True))

    return mean("")


@pytest.mark.parametrize(
    ("labels", "request_"),
    [
        (scale(0, 10), "Rate this answer from 0 to 10: Granite is a rock."),
        (SUPPORT, "Is granite a rock? End with [[Fully supported]], [[Partially supported]] or [[No support]]."),
    ],
    ids=["ratings", "support"],
)
def test_the_mean_is_that_of_plain_forward_passes(url, labels, request_):
    question = Question([{"role": "user", "content": request_}], labels)
    judge = JudgeConfig(url=url, model="served", guided="always", max_new_tokens=6).load()
    (reply,) = result_of(judge.ask([question], 0, 0))
    assert "[[" not in reply.text
    expected = mean_by_forward_passes(question.messages, reply.text.strip() + "\nVerdict: [[", labels)
    print(f"mean {reply.value:.4f}, by forward passes {expected:.4f}, {judge.meter.usage.calls} calls")
    assert reply.value == pytest.approx(expected, abs=0.01 * max(labels.values()))


def test_no_verdict_fails_where_all_do_unguided(run, url, caplog):
    responses = ["Granite.", "It is made of cheese.", "灯塔是用花岗岩建造的。"]
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": ROW["query"], "responses": responses}])
    keys = ["reward=judge", f"reward.judge.url={url}", "reward.judge.model=served", "reward.judge.max_new_tokens=8"]
    for mode in ("pointwise", "pairwise"):
        assert (
            run("score", *keys, "reward.judge.guided=always", f"reward.mode={mode}", data=data).summary["failures"] == 0
        )
    assert "cannot be guided" not in caplog.text
    with pytest.raises(NothingScored):
        run("score", *keys, data=data)


@pytest.mark.parametrize("mode", ["paper", "fast"])
def test_longreward_fails_no_verdict(run, url, mode, caplog):
    """`paper` rates one response in all four dimensions. `fast` has two, so that there are statements to pool."""
    responses = FACTS if mode == "fast" else FACTS[:1]
    data = tiny.write_rows(Path("rows.jsonl"), [ROW | {"answer": response} for response in responses])
    keys = ["reward=longreward", f"reward.mode={mode}", "reward.retriever.search=lexical", f"reward.judge.url={url}"]
    keys += ["reward.judge.model=served", "reward.judge.guided=always", "reward.judge.max_new_tokens=16"]
    if mode == "fast":
        keys += [f"reward.weights.{name}=0" for name in ("helpfulness", "logicality", "completeness")]
    result = run("score", *keys, data=data)
    details = [row["details"][0] for row in tiny.read_rows(result.folder / "scores.jsonl")]
    checks = {check["statement"]: check["support"] for detail in details for check in detail["statements"]}
    print([detail["dimensions"] for detail in details], checks)
    assert result.summary["failures"] == 0 and len(checks) >= len(responses) and "cannot be guided" not in caplog.text


def test_the_server_tells_its_weights(url):
    listing = result_of(Endpoint(EndpointConfig(url=url), "served", "judge").listing())
    assert listing.weights.startswith({"vllm": tiny.SMOLLM, "llamacpp": str(real_llama_cpp.MODEL)}[listing.owner])


@pytest.mark.vllm
def test_the_vllm_that_a_judge_starts_is_guided_and_is_not_started_for_cached_replies(run, caplog):
    need_vllm()
    caplog.set_level("INFO")
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": ROW["query"], "responses": ["Granite.", "Cheese."]}])
    keys = ["reward=judge", f"reward.judge.model={tiny.SMOLLM}", *real_vllm.started_by_the_job("reward.judge")]
    keys += ["reward.judge.guided=always", "reward.judge.max_new_tokens=8"]
    first, again = (run("score", *keys, data=data, out=out).summary for out in ("first", "again"))
    assert first["failures"] == 0 and first == again
    assert caplog.text.count("Starting vLLM") == 1 and "cannot be guided" not in caplog.text
