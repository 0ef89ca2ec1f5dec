"""An entailment model as a reward, as LongReward's check of statements, and in `compare` and `judge_check`."""

from collections import Counter
from pathlib import Path

import documents
import pytest
import rules
import tiny
import torch
from server import chat_server
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from prefloop.core.errors import UserError
from prefloop.data.text.segmentation import claims
from prefloop.launch.recipes import load_recipe
from prefloop.rewards.longreward.checker import _passages

LABELS = {0: "contradiction", 1: "ENTAILMENT", 2: "neutral"}
FACTS = documents.facts(0)


def save_checker(folder, labels):
    sizes = {name: size for name, size in tiny.SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", **sizes | {"initializer_range": 0.5}, id2label=labels)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer(chat_template=None).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    return save_checker(tmp_path_factory.mktemp("checker"), LABELS)


@pytest.fixture(scope="module")
def entailment(checker):
    """The probability that a passage entails a statement, by a plain forward pass."""
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(checker),
        AutoTokenizer.from_pretrained(checker),
    )
    return lambda *pair: model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(-1)[0, 1].item()


def grounded(checker, key="reward"):
    return [f"{key}.path={checker}", f"{key}.retriever.search=lexical", f"{key}.retriever.model={checker}"]


def test_claims_leave_out_headings_and_the_marks_of_a_list():
    text = "# Title\nTwo things:\n- It rained.\n2. 他来了。她走了。\n\n---\n"
    assert claims(text) == ["It rained.", "他来了。", "她走了。"]


def test_sentences_are_read_alone_with_their_neighbours_and_all_together():
    assert _passages("abcdefgh", [0, 2, 3]) == ["a", "c", "d", "c d", "a c d"]


def test_grounded_is_the_mean_support_of_the_distinct_sentences(run, checker, entailment):
    responses = [f"Facts:\n- {FACTS[0]}\n- It is blue. It is blue.", "# Nothing", FACTS[1]]
    rows = [{"context": "The door is red.", "query": "What?", "answer": text} for text in responses]
    plain = [{"prompt": "The door is red. What?", "response": FACTS[1]}]
    keys = ["reward=grounded", *grounded(checker), f"data={tiny.write_rows(Path('rows.jsonl'), rows)}"]
    results = run("score", *keys), run("score", *keys, data=tiny.write_rows(Path("plain.jsonl"), plain))
    with_document, without = ([row["scores"][0] for row in tiny.read_rows(r.folder / "scores.jsonl")] for r in results)
    first, blue, second = (entailment("The door is red.", text) for text in (FACTS[0], "It is blue.", FACTS[1]))
    assert with_document == pytest.approx([(first + blue) / 2, 0, second], abs=1e-5) and abs(first - blue) > 0.01
    passages = "The door is red.", "What?", "The door is red. What?"
    assert without == pytest.approx([max(entailment(passage, FACTS[1]) for passage in passages)], abs=1e-5)
    with tiny.embedded_tokens() as passes:
        run("score", *keys, out="again")
    assert not passes


def test_a_statement_has_the_support_of_its_best_passage(run, checker, entailment):
    passages = [FACTS[0], "Pears grow in the old orchard by the market road.", FACTS[2]]
    row = {"context": " ".join(passages), "query": "What?", "answer": "A granite lighthouse had storms in winter."}
    keys = [*grounded(checker), "reward.retriever.top_k=2"]
    result = run("score", "reward=grounded", *keys, data=tiny.write_rows(Path("rows.jsonl"), [row]))
    ((check,),) = (detail["statements"] for detail in tiny.read_rows(result.folder / "scores.jsonl")[0]["details"])
    supports = {passage: entailment(passage, row["answer"]) for passage in [*passages[::2], " ".join(passages[::2])]}
    assert check["evidence"] == [max(supports, key=supports.get)]
    assert check["support"] == pytest.approx(max(supports.values()), abs=1e-5)


def test_a_checker_takes_the_place_of_the_judges_checks(run, checker, entailment):
    with chat_server(rules.judge) as (url, asked):
        keys = documents.reward_keys(url, f"checker.model={checker}")
        forecast = run("pairs", *keys, **documents.write(1), dry_run=True).summary["forecast"]
        result = run("pairs", *keys, **documents.write(1))
    kinds = Counter(map(rules.kind, asked))
    assert "support" not in kinds and kinds["statements"] == 4
    assert forecast["reward.judge"]["calls"]["value"] == len(asked)
    for row in tiny.read_rows(result.folder / "scored.jsonl"):
        supports = [entailment(check["evidence"][0], check["statement"]) for check in row["statements"]]
        assert row["dimensions"]["faithfulness"] == pytest.approx(10 * sum(supports) / len(supports), abs=1e-4)
    assert "support 0." in (result.folder / "report.html").read_text()


def test_compare_measures_support_without_a_judge(run, checker, entailment):
    data = tiny.write_rows(Path("rows.jsonl"), [{"id": 0, "context": "The door is red.", "query": "What?"}])
    files = [tiny.write_rows(Path(f"{n}.jsonl"), [{"id": 0, "response": text}]) for n, text in enumerate(FACTS[:2])]
    keys = [f"checker.model={checker}", "retriever.search=lexical", f"retriever.model={checker}"]
    summary = run("compare", *keys, f"model={files[0]}", f"policies.other={files[1]}", data=data).summary
    before, after = (100 * entailment("The door is red.", text) for text in FACTS[:2])
    assert summary["policies"]["other"]["change"]["supported"]["value"] == pytest.approx(after - before, abs=1e-3)
    silent = tiny.write_rows(Path("silent.jsonl"), [{"id": 0, "response": "# Nothing"}])
    keys += [f"model={files[0]}", f"policies.silent={silent}", "decided_by=supported"]
    lost = run("compare", *keys, data=data).summary["policies"]["silent"]
    assert (lost["win_rate"]["value"], lost["change"]["supported"]["value"]) == (0, pytest.approx(-before, abs=1e-3))


@pytest.mark.slow
def test_judge_check_sets_variants_side_by_side_with_their_cost(run, checker):
    data = tiny.write_rows(Path("rows.jsonl"), map(documents.row, range(8)))
    variants = ["variants.fast.mode=fast", f"variants.nli.checker.model={checker}"]
    variants += ["variants.alone.kind=grounded", f"variants.alone.path={checker}"]
    with chat_server(rules.judge) as (url, asked):
        alone = run("judge_check", *documents.reward_keys(url, "judge.cache=false"), data=data)
        calls = len(asked)
        result = run("judge_check", *documents.reward_keys(url), *variants, data=data)
    found = result.summary["variants"]
    assert result.summary["faults"] == found["reward"]["faults"] == alone.summary["faults"]
    assert list(found["alone"]["faults"]) == ["changed_fact", "invented_source"]
    cost = {name: variant["cost"]["calls"] for name, variant in found.items()}
    assert cost["reward"] > cost["fast"] > cost["nli"] > cost["alone"] == 0
    assert cost["reward"] * 8 * 6 == pytest.approx(calls, rel=0.1)
    assert result.summary["findings"][1].startswith("fast clearly notices changed_fact, invented_source")
    assert "side by side" in (result.folder / "report.html").read_text()


def test_a_label_that_cannot_be_told_and_keys_without_effect_are_refused(run, preferences):
    unnamed = save_checker("unnamed", {0: "LABEL_0", 1: "LABEL_1"})
    with pytest.raises(UserError, match=r"reward\.label: must say which of LABEL_0, LABEL_1 means support"):
        run("score", "reward=grounded", *grounded(unnamed), data=preferences)
    assert (
        run("score", "reward=grounded", *grounded(unnamed), "reward.label=1", data=preferences).summary["failures"] == 0
    )
    for key in ("reward.mode=fast", "reward.weights.faithfulness=0"):
        with pytest.raises(UserError, match=r"reward\.(mode|checker): "):
            load_recipe("score", "data=d", "reward=longreward", "reward.judge.model=m", "reward.checker={}", key)


@pytest.mark.slow
def test_the_default_checker_tells_a_right_statement_from_a_wrong_one_across_languages(run):
    responses = [
        "Der Leuchtturm wurde 1800 gebaut.",
        "灯塔是用花岗岩建造的。",
        "Der Leuchtturm wurde 1950 gebaut.",
        "灯塔是木头做的。",
    ]
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": FACTS[0], "responses": responses}])
    (row,) = tiny.read_rows(run("score", "reward=grounded", data=data).folder / "scores.jsonl")
    assert [score > 0.5 for score in row["scores"]] == [True, True, False, False]
