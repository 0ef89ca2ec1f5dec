"""vLLM for models that do not train: policies, judges, reward models and retrievers."""

import os
from pathlib import Path

import documents
import pytest
import real_vllm
import tiny

from prefloop.core.errors import UserError
from prefloop.llm.background import result_of
from prefloop.rewards.longreward.retrieval import Retriever, RetrieverConfig

pytestmark = pytest.mark.vllm

# SmolLM2 is too weak to end with a verdict by itself.
FORCED_VERDICT = r"""reward.judge.extra.structured_outputs.regex='[A-Za-z ]{0,12}\[\[[1-9]\]\]'"""


def column(result, file, name):
    return [row[name] for row in tiny.read_rows(result.folder / file)]


def test_pairs_starts_the_policy_and_then_the_judge(run, model, caplog):
    caplog.set_level("INFO")
    data = tiny.write_rows(Path("rows.jsonl"), tiny.preference_rows(3))
    keys = [f"model={model}", f"data={data}", "sampling.n=4", "sampling.max_new_tokens=8", "allow_cut_off=true"]
    keys += ["reward=judge", f"reward.judge.model={tiny.SMOLLM}", "reward.judge.max_new_tokens=24", FORCED_VERDICT]
    keys += real_vllm.started_by_the_job("reward.judge")
    result = run("pairs", *keys, *real_vllm.started_by_the_job(), out="first")
    print({key: result.summary[key] for key in ("responses", "failures", "pairs")})
    assert (result.summary["responses"], result.summary["failures"]) == (12, 0) and result.summary["pairs"]
    assert all(len(ids) == 8 or ids[-1] == 2 for ids in column(result, "scored.jsonl", "sampled_ids"))
    assert caplog.text.count("Starting vLLM") == 2 and not real_vllm.engines_of(os.getpid())

    again = run("pairs", *keys, samples=result.folder / "scored.jsonl", out="again")  # Every reply is in the cache.
    assert column(again, "scored.jsonl", "score") == column(result, "scored.jsonl", "score")
    assert caplog.text.count("Starting vLLM") == 2


def test_translate_starts_its_translator_and_accounts_for_every_row(run, model):
    """SmolLM2 can hardly translate, so this shows the checks at work on a real model's mistakes."""
    questions = ["How many legs does a spider have in all?", "In which year did the first people land on the moon?"]
    rows = [{"prompt": question, "chosen": "8", "rejected": "1969"} for question in [*questions, "4 + 4"]]
    keys = [f"translator.model={tiny.SMOLLM}", "translator.max_new_tokens=48", "languages=th", "keep_source=false"]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    result = run("translate", *keys, *real_vllm.started_by_the_job("translator"), data=data)
    assert column(result, "records.jsonl", "id") == [2] and column(result, "set_aside.jsonl", "id") == [0, 1]
    assert all(column(result, "set_aside.jsonl", "translation")) and not real_vllm.engines_of(os.getpid())


def test_compare_gets_the_greedy_answers_that_it_would_sample_itself(run, model, preferences, function_reward):
    training = ["lora.rank=4", "trainer.max_steps=2", "trainer.learning_rate=3e-2"]
    adapter = run("dpo", *training, model=model, data=preferences).folder
    keys = [f"model={model}", f"policies.dpo={adapter}", f"data={preferences}", *function_reward("len(r)")]
    keys += ["sampling.max_new_tokens=8"]
    served, here = (
        run("compare", *keys, *real_vllm.started_by_the_job(), out="served"),
        run("compare", *keys, out="here"),
    )
    answers = column(here, "items.jsonl", "response")
    assert column(served, "items.jsonl", "response") == answers and len(set(answers)) > 8


def test_an_exported_reward_model_scores_there_as_it_does_here(run, model, preferences):
    trained = run(
        "rm", "lora=default", "trainer.max_steps=4", "trainer.learning_rate=1e-2", model=model, data=preferences
    )
    exported = run("export", "dtype=float32", model=trained.folder).folder / "model"
    rows = [*tiny.preference_rows(), {"prompt": "Wie geht’s? 你好", "chosen": "Gut.\n\n", "rejected": " 很好"}]
    data, too_long = (
        tiny.write_rows(Path("rows.jsonl"), rows),
        [{"prompt": "Q", "response": "x " * n} for n in (1, 3000)],
    )
    here = run("score", "reward=model", f"reward.path={trained.folder}", data=data)
    with real_vllm.serving(exported, log="server.log") as url:
        keys = ["reward=http", "reward.api=vllm", f"reward.url={url}", "reward.model=served"]
        there = run("score", *keys, data=data)
        refused = run("score", *keys, data=tiny.write_rows(Path("long.jsonl"), too_long))
        with pytest.raises(UserError, match=r"set reward\.api=vllm"):
            run("score", "reward=http", f"reward.url={url}", data=data)
    actual, expected = (
        [x for row in column(result, "scores.jsonl", "scores") for x in row] for result in (there, here)
    )
    print(f"largest difference {max(abs(a - b) for a, b in zip(actual, expected, strict=True)):.1e}")
    assert actual == pytest.approx(expected, abs=1e-3) and max(expected) - min(expected) > 0.1
    assert column(refused, "scores.jsonl", "scores")[1] == [None]


def test_a_served_retriever_finds_the_evidence_that_one_in_this_process_finds():
    def evidence(**keys):
        retriever = Retriever(RetrieverConfig(search="dense", chunk_tokens=16, top_k=2, **keys))
        document = retriever.document(documents.row(0)["context"])
        return result_of(retriever.embed(statements, "query")), result_of(document.nearest(statements))

    statements = ["Der Leuchtturm ist aus Granit.", "灯塔成了博物馆。", "Pears grow there."]
    with real_vllm.serving(tiny.MINILM, log="server.log") as url:
        vectors, found = evidence(url=url, model="served")
    expected_vectors, expected = evidence()
    print(f"largest difference {abs(vectors - expected_vectors).max():.1e}")
    assert vectors == pytest.approx(expected_vectors, abs=1e-3) and list(map(list, found)) == list(map(list, expected))
