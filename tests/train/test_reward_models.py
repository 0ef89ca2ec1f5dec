"""From preferences to a deployed reward model. Expected values come from plain transformers, or by hand."""

import json
import re
from math import exp, log
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import served
import tiny
import torch
import weights
from markdown_it import MarkdownIt
from tokenizers import processors
from transformers import AutoModelForCausalLM

from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.train.engine.trainer import Engine
from prefloop.train.preference.validation import Validation

SIDES = ("chosen", "rejected")


def conversation(prompt, response):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def nll(difference):
    return log(1 + exp(-difference))


@pytest.mark.parametrize("lora", ["none", "default"])
@pytest.mark.parametrize("backbone", ["llama", "pad is the end", "bert"])
def test_one_score_from_validation_score_serve_and_the_exported_folder(run, preferences, tmp_path, backbone, lora):
    template = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")  # A conversation's last token is the EOS.
    tokenizer = tiny.tokenizer(template, pad_token="<|im_end|>") if backbone == "pad is the end" else None
    settings = {"pad_token_id": 2} if tokenizer else {}
    start = tiny.save(
        tmp_path / "start", backbone if backbone == "bert" else "llama", with_tokenizer=tokenizer, **settings
    )
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=3)
    folder = run("rm", *keys, model=start, data=preferences, eval_data=preferences, lora=lora).folder
    reward, rows = ["reward=model", f"reward.path={folder}"], tiny.preference_rows()
    exported = run("export", model=folder).folder / "model"
    plain = served.plain_score(exported)
    expected = np.array([[plain(row["prompt"] + row[side]) for side in SIDES] for row in rows])
    assert (expected[:, 0] > expected[:, 1] + 0.01).all() and not (exported / "adapter_config.json").exists()
    with served.in_thread(*reward) as url:
        sources = [served.call(f"{url}/score", rows)[1], tiny.read_rows(folder / "validation_scores.jsonl")]
    for keys in (reward, [*reward, "reward.micro_batch_tokens=1", "out=alone"], [*reward, f"reward.path={exported}"]):
        sources.append(tiny.read_rows(run("score", *keys, data=preferences).folder / "scores.jsonl"))
    for source in sources:
        assert np.array([row["scores"] for row in source]) == pytest.approx(expected, abs=1e-4)
    snippet = re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.DOTALL)[1]
    exec(snippet, names := {"folder": exported})
    assert names["score"].item() == plain(names["messages"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_side_and_a_tokenizer_that_adds_a_bos_change_no_score(run, preferences, tmp_path, side):
    tokenizer = tiny.tokenizer("<|pad|>" + tiny.CHATML, bos_token="<|pad|>", padding_side=side)
    adds_bos = processors.TemplateProcessing(single="<|pad|> $A", special_tokens=[("<|pad|>", 0)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    start = tiny.save(tmp_path / "start", "bert", with_tokenizer=tokenizer, scorer=True)
    model, rows = tiny.model("bert", scorer=True), tiny.preference_rows()
    texts = [tokenizer.apply_chat_template(r["prompt"] + r[key], tokenize=False) for r in rows for key in SIDES]
    ids = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    assert ids[0][0, :2].tolist() == [0, 0]
    expected = [model(row[:, 1:]).logits.item() for row in ids]
    folder = run("rm", "trainer.learning_rate=0", model=start, data=preferences, eval_data=preferences).folder
    with served.in_thread("reward=model", f"reward.path={folder}") as url:
        sources = [served.call(f"{url}/score", rows)[1], tiny.read_rows(folder / "validation_scores.jsonl")]
    for source in sources:
        assert [score for row in source for score in row["scores"]] == pytest.approx(expected, abs=1e-5)


def test_an_exported_policy_is_its_base_with_the_adapter(run, policy, preferences):
    folder = run("sft", "trainer.learning_rate=0.05", model=policy, data=preferences, lora="default").folder
    ids = torch.arange(3, 30)[None]
    merged, adapted, base = (
        AutoModelForCausalLM.from_pretrained(path)(ids).logits
        for path in (run("export", model=folder).folder / "model", folder / "model", policy)
    )
    assert (merged - adapted).abs().max() < 1e-4 < 0.1 < (merged - base).abs().max()
    halved = weights.saved(run("export", model=folder, dtype="bfloat16").folder)
    assert {tensor.dtype for tensor in halved.values()} == {torch.bfloat16}


@pytest.mark.parametrize("lora", ["none", "default"])
def test_training_goes_on_from_a_checkpoints_own_head(run, policy, preferences, lora):
    keys = {"data": preferences, "eval_data": preferences, "lora": lora}
    first = run("rm", "trainer.learning_rate=0.01", model=policy, **keys).folder
    second = run("rm", "trainer.learning_rate=0", model=first / "checkpoints/checkpoint-1", seed=1, **keys).folder
    before, after = ([row["scores"] for row in tiny.read_rows(f / "validation_scores.jsonl")] for f in (first, second))
    assert np.array(after) == pytest.approx(np.array(before), abs=1e-5)


def test_each_loss_on_pairs_ties_soft_labels_and_ranked_lists(run, scorer, tmp_path):
    pair = {"context": "Q", "response1": "no", "response2": "yes", "overall_preference": 2}
    pair["individual_preference"] = [{"score": score} for score in (3, 2, 0, -1)]
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [pair, pair | {"context": "T", "overall_preference": 0}])
    lists = tiny.write_rows(tmp_path / "lists.jsonl", [{"prompt": "L", "responses": list("abc"), "ranks": [2, 1, 2]}])
    plain = served.plain_score(scorer)
    (no, yes), (t1, t2), (a, b, c) = (
        [plain(conversation(prompt, r)) for r in responses]
        for prompt, responses in (("Q", ["no", "yes"]), ("T", ["no", "yes"]), ("L", "abc"))
    )

    def tie(d):
        return (nll(d) + nll(-d)) / 2

    d, ranked = yes - no, [nll(b - a), nll(b - c)]
    cases = {
        "loss=scaled": [2 * nll(d), fmean(ranked)],
        "loss=plain": [nll(d), fmean(ranked)],
        "loss=margin": [nll(d - 2), fmean([nll(b - a - 1), nll(b - c - 1)])],
        "use_ties=true": [2 * nll(d), tie(t1 - t2), fmean([*ranked, tie(a - c)])],
        "soft_labels=true": [2 * (0.625 * nll(d) + 0.375 * nll(-d)), fmean(ranked)],
        "centring=0.5": [2 * nll(d) + (yes + no) ** 2 / 2, fmean(ranked) + ((b + a) ** 2 + (b + c) ** 2) / 4],
    }
    for key, expected in cases.items():
        result = run("rm", key, model=scorer, data=f'["{pairs}","{lists}"]')
        (metrics,) = tiny.read_rows(result.folder / "metrics.jsonl")
        assert metrics["loss"] == pytest.approx(fmean(expected), abs=1e-5), key
        assert metrics["margin"] == pytest.approx((d + b - (a + c) / 2) / 2, abs=1e-5)
        assert [result.summary[name] for name in ("rows", "pairs", "lists", "ties")] == [3, 1, 1, 1]
    assert run("dpo", model=tiny.save(tmp_path / "policy"), data=lists).summary["lists"] == 1


def test_a_margin_column_is_the_margin_and_another_loss_says_that_it_is_unused(run, scorer):
    pair = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
    data = tiny.write_rows(Path("margin.jsonl"), [pair | {"margin": 3.0}, pair | {"prompt": "T", "strength": 2}])
    plain = served.plain_score(scorer)
    q, t = (plain(conversation(prompt, "yes")) - plain(conversation(prompt, "no")) for prompt in "QT")
    result = run("rm", "loss=margin", model=scorer, data=data)
    (metrics,) = tiny.read_rows(result.folder / "metrics.jsonl")
    assert metrics["loss"] == pytest.approx((nll(q - 3) + nll(t - 2)) / 2, abs=1e-5)
    assert "note" not in result.summary
    assert "does not use `margin`" in run("rm", model=scorer, data=data).summary["note"]


@pytest.fixture
def dirty(tmp_path):
    rows = tiny.preference_rows(9)
    train = [*rows[:7], rows[0], rows[1] | {"strength": 0}, rows[2] | {"rejected": rows[2]["chosen"]}]
    leak = rows[6] | {"prompt": rows[6]["prompt"][0]["content"].upper()}
    files = {"data": train, "eval_data": [leak, *rows[7:]], "benchmark_data": [{"prompt": rows[5]["prompt"]}]}
    return {key: tiny.write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in files.items()}


@pytest.mark.parametrize("job", ["rm", "dpo"])
def test_duplicates_and_leaks_are_removed_and_every_row_is_accounted_for(run, policy, dirty, job):
    result = run(job, model=policy, **dirty)
    counts = {"rows": 10, "pairs": 5, "ties": 1, "identical": 1, "duplicates": 1, "leaks": 2}
    assert {key: result.summary[key] for key in counts} == counts
    left_out = tiny.read_rows(result.folder / "left_out.jsonl")
    assert [tuple(row.values()) for row in left_out] == [(5, "leaks"), (6, "leaks"), (7, "duplicates")]
    kept = run(job, "remove=[]", model=policy, **dirty).summary
    assert kept["pairs"] == 8 and "flatters" in kept["note"]


def test_a_run_from_before_rows_were_removed_resumes_on_all_of_them(run, scorer, dirty, monkeypatch):
    keys = [*weights.sgd(learning_rate=0.1, save_steps=2), f"model={scorer}", "batch_size=2", f"data={dirty['data']}"]
    whole = run("rm", *keys, "remove=[]", out="old").folder
    expected = weights.saved(whole)
    record = json.loads((whole / "run.json").read_text())
    del record["identity"]["remove"], record["began_with"]
    (whole / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    (whole / "left_out.jsonl").unlink()
    (whole / "checkpoints/checkpoint-4/complete").unlink()
    assert run("rm", *keys, out="old").summary["pairs"] == 8
    torch.testing.assert_close(weights.saved(whole), expected)


def test_validation_by_slice_beside_picking_the_longer_and_its_calibration():
    facts = [
        ("de", "Code", 1, "long", "x"),
        ("de", "code", 2, "x", "long"),
        ("zh", "chat", 1, "字", "x"),
        ("zh", "Code", 1, "xx", "x"),
    ]
    pairs = [
        Group(index, conversation(str(index), "")[:1], responses, strength, language, meta={"domain": domain})
        for index, (language, domain, strength, *responses) in enumerate(facts)
    ]
    margins = np.array([log(3), log(3), 0, -log(19)])
    figures, calibration = Validation(pairs).accuracy(margins), Validation(pairs).calibration(margins)

    def values(estimates):
        return {label: (round(estimate["value"], 3), estimate["n"]) for label, estimate in estimates.items()}

    assert values(figures["languages"]) == {"de": (1, 2), "zh": (0, 2)}
    assert values(figures["domains"]) == {"Code": (0.667, 3), "chat": (0, 1)}
    assert values(figures["strengths"]) == {"1": (0.333, 3), "2": (1, 1)}
    assert values(figures["longer"]["languages"]) == {"de": (0.5, 2), "zh": (0.5, 2)}
    assert figures["gain_over_longer"]["value"] == 0
    bins = {"0.5 to 0.6": (0, 1), "0.7 to 0.8": (1, 2), "0.9 to 1.0": (0, 1)}
    assert values(calibration["accuracy_by_confidence"]) == bins
    assert calibration["overconfidence"]["value"] == pytest.approx((0.75 + 0.75 + 0.5 + 0.95) / 4 - 0.5)
    assert calibration["log_loss"]["value"] == pytest.approx(-log(0.75 * 0.75 * 0.5 * 0.05) / 4)


@pytest.mark.parametrize("keys", [["save_steps=1"], ["eval_strategy=steps", "eval_steps=1"]])
def test_the_best_checkpoint_is_kept_although_training_makes_the_model_worse(run, scorer, preferences, tmp_path, keys):
    rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.preference_rows(24)[8:]]
    opposite = tiny.write_rows(tmp_path / "opposite.jsonl", rows)
    start = run("rm", "trainer.learning_rate=1e-3", "trainer.max_steps=5", model=scorer, data=opposite).folder
    keys = [f"trainer.{key}" for key in (*keys, "learning_rate=2e-3", "max_steps=8")]
    result = run("rm", *keys, model=start, data=preferences, eval_data=opposite)
    history = [row["accuracy"]["value"] for row in tiny.read_rows(result.folder / "validations.jsonl")]
    assert len(history) == 8 and max(history) > history[-1] == result.summary["validation"]["accuracy"]["value"]
    assert result.summary["best_checkpoint"] == f"checkpoints/checkpoint-{1 + history.index(max(history))}"
    best = result.folder / result.summary["best_checkpoint"]
    assert run("bench", "reward=model", f"reward.path={best}", data=opposite).summary["overall"]["value"] == max(
        history
    )


def test_languages_are_drawn_by_their_temperature(run, scorer, tmp_path, monkeypatch):
    rows = [row | {"language": "rare" if i < 2 else "common"} for i, row in enumerate(tiny.preference_rows(20))]
    stock, seen = Engine.accumulate, []
    monkeypatch.setattr(Engine, "accumulate", lambda *args: seen.extend(args[1]) or stock(*args))
    run("rm", model=scorer, data=tiny.write_rows(tmp_path / "rows.jsonl", rows), language_temperature=2)
    assert (sum(pair.id < 2 for pair in seen), len(seen)) == (5, 20)  # √2 to √18 is 1 to 3.


def test_the_card_has_data_languages_and_style_as_text_and_no_local_path(run, scorer, tmp_path):
    language = "<img src=x> | [a](b) *c*"
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"language": language} for row in tiny.preference_rows(10)])
    result = run("rm", model=scorer, data=data, validation_share=0.4)
    card = (result.folder / "model/README.md").read_text()
    page = MarkdownIt("commonmark").enable("table").render(card)
    accuracy = result.summary["validation"]["accuracy"]
    assert f"<td>language &lt;img src=x&gt; | [a](b) *c*</td>\n<td>4</td>\n<td>{accuracy['value']:.3f} (" in page
    assert "<li>rows.jsonl</li>" in page and "4 held out" in page and "<td>length</td>" in page
    assert str(Path(scorer).parent) not in card


def test_soft_labels_need_annotators(run, scorer, preferences):
    with pytest.raises(UserError, match="soft_labels: no row"):
        run("rm", model=scorer, data=preferences, soft_labels=True)
