"""The `sample` key, and which rows are one item."""

from collections import Counter
from pathlib import Path
from random import Random

import pytest
import tiny

from prefloop.data.records import clusters
from prefloop.data.sources import DataConfig, Source
from prefloop.launch.recipes import load_recipe

SIZES = {"chat": 60, "code": 30, "safety": 10}


def rows(language="en", column="subset", sizes=SIZES):
    subsets = Counter(sizes).elements()
    return [
        {
            "id": n,
            "language": language,
            "prompt": f"{language} {name} {n}",
            "chosen": "1",
            "rejected": "0",
            column: name,
        }
        for n, name in enumerate(subsets)
    ]


def save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    return tiny.write_rows(Path(name), rows)


def read(path, **keys):
    return list(DataConfig.model_validate({"path": path} | keys).read())


@pytest.mark.parametrize("size", [1, 10, 17, 99, 100, 500])
def test_each_subset_has_its_share(size):
    taken = read(save("rows.jsonl", rows()), sample=size)
    counts, size = Counter(group.meta["subset"] for group in taken), min(size, 100)
    assert len(taken) == size and all(abs(counts[name] - size * SIZES[name] / 100) < 1 for name in SIZES)


def test_every_language_has_the_same_items_in_whatever_files_and_order():
    german = [row | {"category": row["source"].title()} for row in Random(0).sample(rows("de", "source"), 100)]
    ids = {group.id for group in read(save("all/en.jsonl", rows()), sample=20)}
    assert {group.id for group in read(save("all/de.jsonl", german), sample=20)} == ids
    for both in ("all", save("both.jsonl", rows() + german)):
        assert Counter(group.id for group in read(both, sample=20)) == dict.fromkeys(ids, 2)


def test_files_that_number_their_rows_alike_hold_different_items():
    for name in "ab":
        save(f"all/{name}.jsonl", [row | {"prompt": name + row["prompt"]} for row in rows()])
    assert len(read("all", sample=20)) == 20 and len(set(clusters(read("all")))) == 200


def test_translations_in_other_files_are_one_item_but_not_across_domains():
    for name, language, domain in [("a", "en", "chat"), ("b", "de", "Chat"), ("c", "go", "code")]:
        save(f"all/{name}.jsonl", rows(language, "domain", {domain: 2}))
    assert clusters(read("all")) == [0, 1, 0, 1, 2, 3]


def test_rows_without_ids_or_subsets_are_drawn_from_the_whole_file_after_the_filters():
    data = save("rows.jsonl", [{"prompt": f"Q{n}", "language": ["en", "de"][n % 2]} for n in range(200)])
    ids = [group.id for group in read(data, sample=40, languages="de")]
    assert len(ids) == 40 and all(n % 2 for n in ids) and {n // 50 for n in ids} == {0, 1, 2, 3}
    assert Source(path=data, sample=40).identity() != Source(path=data, sample=41).identity()


def test_a_couple_of_rewardbench2_stays_together(run, function_reward):
    ties = [
        {"id": f"{side}:{n}", "subset": "Ties", "prompt": f"{side} {n}", "chosen": ["2"], "rejected": ["1"]}
        for side in ("ref", "tied")
        for n in range(20)
    ]
    keys = (*function_reward("int(r)"), "benchmark=rewardbench2", "data.sample=5")
    summary = run("bench", *keys, data=save("ties.jsonl", ties)).summary
    assert (summary["rows"], summary["failures"]) == (10, 0)


def test_a_benchmark_warns_of_a_limit_and_has_every_subset_in_a_sample(run, function_reward, caplog):
    keys = (*function_reward("int(r)"), f"data={save('rows.jsonl', rows())}")
    assert list(run("bench", *keys, "data.sample=20").summary["categories"]) == list(SIZES)
    assert "first rows" not in caplog.text
    assert list(run("bench", *keys, "data.limit=20").summary["categories"]) == ["chat"]
    assert "limit=20 takes a benchmark's first rows" in caplog.text


def test_m_rewardbench_samples_its_languages_and_their_companions():
    config = load_recipe("bench", "benchmark=m_rewardbench", "reward=model", "reward.path=m", "data.sample=200")
    assert [source.sample for source in config.data.sources + config.companions().sources] == [200] * 25


def test_pairs_passes_over_the_samples_of_prompts_that_were_not_drawn(run, function_reward):
    data = save("prompts.jsonl", [{"id": n, "prompt": f"Q{n}"} for n in range(6)])
    samples = save("samples.jsonl", [{"id": n, "response": text} for n in range(6) for text in "12"])
    assert run("pairs", *function_reward("int(r)"), "data.sample=2", data=data, samples=samples).summary["pairs"] == 2


@pytest.mark.parametrize(
    ("written", "overrides", "count"),
    [
        ("sample: 8", ["data.limit=30"], 30),
        ("sample: 8", ["data.limit=null"], 100),
        ("sample: 8", ["~data.limit"], 100),
        ("sample: 8", ["data.sample=5", "data.limit=null"], 5),
        ("limit: 8", ["data.sample=30"], 30),
        ("sample: 8, limit: 30", [], 30),
    ],
)
def test_an_override_of_one_takes_the_place_of_the_recipes_other(written, overrides, count):
    Path("recipe.yaml").write_text(f"job: inspect\ndata: {{path: {save('rows.jsonl', rows())}, {written}}}\n")
    assert len(load_recipe("recipe.yaml", *overrides).data.read()) == count
