"""Reading verdicts, and judges that are real models."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from prefloop.core.errors import UserError
from prefloop.data.turns import as_text
from prefloop.llm.background import result_of
from prefloop.llm.judges import JudgeConfig, Question, Reply
from prefloop.llm.verdicts import answer, inert, last_verdict, scale
from prefloop.rewards.longreward.faithfulness import SUPPORT

FACT = "The lighthouse was built of granite."
ROW = {"context": f"{FACT} Bees pollinate the orchard in May.", "query": "What is the lighthouse made of?"}


def read(labels, text):
    return answer(Question([], labels), Reply(as_text(text), finished=True), last_verdict)


@pytest.mark.parametrize(
    ("labels", "text", "value"),
    [
        (SUPPORT, "[[No support]] or rather [[ fully  Supported ]]", 1),
        (SUPPORT, "[[not fully supported]]", None),
        (SUPPORT, "[[1]]", None),
        (scale(0, 10), "[[7.5]]", 7.5),
        (scale(0, 10), "[[8]], no, [[15]]", None),
        (scale(0, 10), "[[-1]]", None),
        (scale(0, 10), "[[nan]]", None),
        (scale(1, 3), "[[0]]", None),
        (scale(0, 10), "I think [[9]]</think>[[2]]", 2),
        (scale(0, 10), "<think>I think [[9]]", None),
    ],
)
def test_only_the_judges_own_last_verdict_counts(labels, text, value):
    found = read(labels, text)
    assert (found.value, found.error is None) == (value, value is not None)


@given(st.lists(st.sampled_from(["[", "[[", "]]", "10", "٩", " ", "\n", "Fully", "supported", "</think>", "<think>"])))
def test_quoting_any_response_gives_the_judges_verdict_or_none(pieces):
    quoted = inert("".join(pieces))
    assert read(scale(0, 10), f"[[3]] It says: {quoted}").value in (3, None)
    assert read(SUPPORT, f"[[No support]] It says: {quoted}").value in (0, None)
    assert read(scale(0, 10), f"It says: {quoted} [[3]]").value == 3


@pytest.mark.slow
def test_a_real_judge_in_process_scores_all_four_dimensions_and_is_not_asked_twice(run):
    data = tiny.write_rows(Path("rows.jsonl"), [ROW | {"answer": FACT}])
    keys = ("reward=longreward", f"reward.judge.model={tiny.SMOLLM}", "reward.judge.max_new_tokens=16")
    (row,) = tiny.read_rows(run("score", *keys, data=data).folder / "scores.jsonl")
    (detail,) = row["details"]
    assert all(0 < value < 10 for value in detail["dimensions"].values())
    assert row["scores"] == [pytest.approx(sum(detail["dimensions"].values()) / 4)]
    assert "granite" in detail["statements"][0]["statement"]
    with tiny.embedded_tokens() as passes:
        assert tiny.read_rows(run("score", *keys, data=data, out="again").folder / "scores.jsonl") == [row]
    assert passes == []


def test_a_guided_verdict_is_the_mean_of_the_labels_by_their_probability(policy):
    question = Question([{"role": "user", "content": "Rate"}], {"1": 1, "10": 10, "7": 7})
    (reply,) = result_of(JudgeConfig(model=policy, max_new_tokens=5).load().ask([question], 0, 0))
    tokenizer, model = tiny.tokenizer(), tiny.model()
    start = tokenizer.apply_chat_template(question.messages, add_generation_prompt=True, tokenize=False)
    start += reply.text.rstrip() + "\nVerdict: [["
    weights = {}
    for label, value in question.verdicts.items():
        ids = tokenizer(f"{start}{label}]]", return_tensors="pt")["input_ids"]
        weights[value] = (-model(ids, labels=ids).loss.double() * (ids.shape[1] - 1) + 200).exp().item()
    assert reply.value == pytest.approx(sum(v * w for v, w in weights.items()) / sum(weights.values()), abs=1e-2)
    (unguided,) = result_of(JudgeConfig(model=policy, max_new_tokens=5, guided=False).load().ask([question], 0, 0))
    assert answer(question, unguided, last_verdict).value is None


@pytest.fixture
def transformers_serve():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny.SMOLLM, "--dtype", "float32"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.3)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


@pytest.mark.slow
def test_sampler_and_judge_talk_to_transformers_serve(run, transformers_serve):
    keys = [f"data={tiny.write_rows(Path('rows.jsonl'), [ROW | {'answer': FACT}])}", "model=" + tiny.SMOLLM]
    keys += [f"model.url={transformers_serve}", "sampling.max_new_tokens=24"]
    (item,) = tiny.read_rows(run("compare", *keys).folder / "items.jsonl")
    assert "granite" in item["response"] and item["f1"] > 0

    keys = [keys[0], "reward=longreward", f"reward.judge.url={transformers_serve}", "reward.judge.max_new_tokens=48"]
    keys += [f"reward.weights.{name}=0" for name in ("logicality", "faithfulness", "completeness")]
    folder = run("score", *keys, f"reward.judge.model={tiny.SMOLLM}").folder
    (row,) = tiny.read_rows(folder / "scores.jsonl")
    assert f"[[{row['scores'][0]:g}]]" in row["details"][0]["analysis"]["helpfulness"]
    assert tiny.read_rows(folder / "usage.jsonl")[0]["prompt_tokens"] > 400
    with pytest.raises(UserError, match=r"reward\.judge\.model: the server lists .*SmolLM2"):
        run("score", *keys, "reward.judge.model=mistyped")
