from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import weights

from prefloop.core.errors import UserError

FAST = weights.trainer_keys(learning_rate=3e-3, activation_checkpointing=False, save_strategy="no")


def with_flips(count):
    """Pairs that a tiny model can learn, in two languages, and the ids of the tenth whose label is reversed."""
    rows = planted.preferences(count, seed=0, biased=False)
    flipped = set(np.random.default_rng(0).choice(count, count // 10, replace=False).tolist())
    for index, row in enumerate(rows):
        row |= {"id": index, "language": ("de", "th")[index % 2]}
        row |= {"chosen": row["rejected"], "rejected": row["chosen"]} if index in flipped else {}
    return rows, flipped


def test_flipped_labels_head_the_list_and_training_leaves_them_out(run, policy):
    rows, flipped = with_flips(600)
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    audit = run("audit", *FAST, "trainer.num_train_epochs=2", model=policy, data=data, batch_size=32, folds=2)
    listed = tiny.read_rows(audit.folder / "suspects.jsonl")
    doubts = [row["doubt"] for row in listed]
    assert sorted(row["id"] for row in listed) == list(range(600)) and doubts == sorted(doubts, reverse=True)
    found = flipped & {row["id"] for row in listed[:60]}
    print(f"{len(found)} of 60 flips are in the top tenth")
    assert len(found) >= 48
    assert listed[0]["chosen"] == rows[listed[0]["id"]]["chosen"] and not list(audit.folder.rglob("*.safetensors"))
    page = (audit.folder / "report.html").read_text()
    assert "wrong labels in German" in page and "wrong labels in Thai" in page and "It disputes" in page

    corrected = rows[listed[0]["id"]]
    corrected |= {"chosen": corrected["rejected"], "rejected": corrected["chosen"]}
    keys = {"model": policy, "data": tiny.write_rows(Path("mended.jsonl"), rows), "suspects": audit.folder}
    trained = run("rm", *FAST, "trainer.max_steps=1", suspect_share=0.05, **keys)
    assert {row["id"] for row in tiny.read_rows(trained.folder / "left_out.jsonl")} == {
        row["id"] for row in listed[1:30]
    }
    every_disputed = run("rm", *FAST, "trainer.max_steps=1", suspect_share=1, **keys).summary["suspects"]
    assert every_disputed == sum(doubt > 0.5 for doubt in doubts) - 1


def test_no_model_judges_a_prompt_or_a_translation_that_it_trained_on(run, policy, preferences):
    rows = [
        {"id": index, "language": language, "prompt": f"{language} {index % 5}", "chosen": f"a{index}", "rejected": "b"}
        for index in range(10)
        for language in ("de", "th")
    ]
    ranked = [{"id": "list", "prompt": "L", "responses": ["x", "y", "z"], "ranks": [1, 2, 2]}]
    rows[0] |= {"strength": 0}
    files = [
        tiny.write_rows(Path(name), content) for name, content in {"pairs.jsonl": rows, "lists.jsonl": ranked}.items()
    ]
    keys = (f"data.sources=[{{path:{files[0]},weight:2}},{files[1]}]", f"model={policy}", "validation_share=0.2")
    audit = run("audit", *keys, "trainer.learning_rate=0")
    for number in (1, 2, 3):
        judged, trained = (
            {str(row["id"]) for file in audit.folder.glob(f"folds/{number}-{kind}*") for row in tiny.read_rows(file)}
            for kind in ("judged", "source")
        )
        assert judged.isdisjoint(trained) and len(judged | trained) == 11 and ("0" in judged) == ("5" in judged)
    summary = audit.summary
    assert (summary["audited"], summary["not_audited"], summary["validation"]["accuracy"]["n"]) == (20, 21, 21)
    assert "says little about the labels" in summary["findings"][-1] and "validation_share" in summary["note"]
    assert "2 times its steps" in run("audit", *keys, dry_run=True).summary["plan"]["notes"][-1]
    with pytest.raises(UserError, match=r"suspects: .* lists none of the rows"):
        run("rm", model=policy, data=preferences, suspects=audit.folder)
    with pytest.raises(UserError, match=r"model: .* has trained on these labels"):
        run("audit", data=preferences, model=run("rm", model=policy, data=preferences).folder)
    with pytest.raises(UserError, match="folds: `data` has too few prompts"):
        run("audit", *keys, folds=7)


@pytest.mark.slow
def test_two_ranks_give_the_same_list(run, on_two_ranks, scorer):
    keys = [*weights.sgd(learning_rate=0.1), f"model={scorer}", "folds=2", "batch_size=4"]
    keys.append(f"data={tiny.write_rows(Path('rows.jsonl').resolve(), with_flips(20)[0])}")
    run("audit", *keys, out="one")
    on_two_ranks("audit", *keys, "deepspeed=zero3", out=Path("two").resolve())
    one, two = (
        {row["id"]: row["doubt"] for row in tiny.read_rows(Path(out, "suspects.jsonl"))} for out in ("one", "two")
    )
    assert two == pytest.approx(one, abs=1e-3)
