from collections import Counter
from random import Random

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from prefloop.core.errors import UserError
from prefloop.data.cleaning.selection import SelectionConfig, by_temperature, select
from prefloop.launch.recipes import load_recipe


def with_question(row, change):
    return row | {"context": [*row["context"][:-1], {"role": "user", "content": change(row["context"][-1]["content"])}]}


def planted(train, held_out, count):
    """Rows to add to `train`, by the problem that each has."""
    random = Random(0)
    decided = [row for row in train if row["overall_preference"]]
    long = [row for row in decided if len(row["response1"]) > 300]

    def exchanged(row):
        return row | {"response1": row["response2"], "response2": row["response1"]}

    def negated(row):
        return row | {"overall_preference": -row["overall_preference"]}

    def answered_anew(row):
        return row | {"response1": f"One {random.random()}", "response2": "Two"}

    long_questions = [row for row in held_out if len(row["context"][-1]["content"]) > 150]
    return {
        "duplicates": [*random.sample(train, count), *(negated(exchanged(r)) for r in random.sample(decided, count))],
        "near_duplicates": [row | {"response1": row["response1"] + " Bye."} for row in random.sample(long, count)],
        "contradictions": [(negated, exchanged)[n % 2](row) for n, row in enumerate(random.sample(decided, 2 * count))],
        "leaks": [
            answered_anew(with_question(row, lambda q: f" {q.upper()}\n")) for row in random.sample(held_out, count)
        ],
        "near_leaks": [
            answered_anew(with_question(r, lambda q: q + " Thx")) for r in random.sample(long_questions, count)
        ],
    }


def written(count, seed):
    random = Random(seed)

    def text(words):
        return " ".join("".join(random.choices("abcdefghij", k=5)) for _ in range(words))

    return [
        {"context": [{"role": "user", "content": text(30)}], "response1": text(60), "response2": text(20)}
        | {"overall_preference": random.randint(-3, 3)}
        for _ in range(count)
    ]


@pytest.mark.parametrize("source", ["written", "real"])
def test_planted_problems_are_all_found(run, tmp_path, request, source):
    if source == "real":
        folder = request.getfixturevalue("real_data") / "preferences"
        train, held_out = (tiny.read_rows(folder / f"{name}.jsonl") for name in ("train", "validation"))
    else:
        train, held_out = written(600, 0), written(50, 1)
    added = [(problem, row) for problem, rows in planted(train, held_out, 25).items() for row in rows]
    data = tiny.write_rows(tmp_path / "train.jsonl", [*train, *(row for _, row in added)])
    result = run("inspect", data=data, eval_data=tiny.write_rows(tmp_path / "validation.jsonl", held_out))
    found = {(row["problem"], row["row"]) for row in tiny.read_rows(result.folder / "problems.jsonl")}
    assert {(problem, place) for place, (problem, _) in enumerate(added, len(train))} <= found
    assert (result.summary["duplicates"], result.summary["leaks"]) == (50, 25)
    if source == "written":
        assert {problem for problem, place in found if place < len(train)} == {"contradictions"}


def test_a_circle_is_a_contradiction_and_a_chain_is_none(run, tmp_path):
    edges = [("P", "a", "b"), ("P", "b", "c"), ("P", "c", "a"), ("Q", "a", "b"), ("Q", "b", "c"), ("Q", "a", "c")]
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in edges]
    folder = run("inspect", data=tiny.write_rows(tmp_path / "rows.jsonl", rows)).folder
    problems = tiny.read_rows(folder / "problems.jsonl")
    assert [row["row"] for row in problems if row["problem"] == "contradictions"] == [0, 1, 2]


@pytest.fixture
def annotated(tmp_path):
    verdicts = [(-2, [-2, -2, -1]), (1, [2, -1]), (0, [])]
    rows = [
        {"context": "word " * 30 * (1 + index**3), "response1": "a", "response2": "b", "overall_preference": overall}
        | {"individual_preference": [{"score": score} for score in scores]}
        | {"domain": ["stem", "Code", "code"][index], "language": ["english", "python", "python"][index]}
        for index, (overall, scores) in enumerate(verdicts)
    ]
    return tiny.write_rows(tmp_path / "rows.jsonl", rows)


def test_counts_agreement_and_token_lengths(run, annotated, policy):
    summary = run("inspect", data=annotated, model=policy, max_length=400).summary
    assert (summary["domains"], summary["strengths"], summary["ties"]) == ({"Code": 2, "stem": 1}, {"1": 1, "2": 1}, 1)
    agreement = {name: share["value"] for name, share in summary["agreement"].items()}
    assert agreement == pytest.approx({"same_side": 1 / 2, "same_score": 1 / 6, "within_one_point": 1 / 2})
    over = {language: lengths["over_limit"]["value"] for language, lengths in summary["tokens"]["languages"].items()}
    assert over == {"english": 0, "python": 0.5}


def test_columns_that_only_look_like_labels_do_not_stop_inspect(run, tmp_path):
    rows = [{"prompt": "Q", "responses": ["a", "b"], "scores": ["good", "bad"]}]
    assert run("inspect", data=tiny.write_rows(tmp_path / "a.jsonl", rows)).summary["unlabelled"] == 1
    rows = [written(1, 0)[0] | {"individual_preference": "see the sheet"}]
    assert "leaves out 1 row," in run("inspect", data=tiny.write_rows(tmp_path / "b.jsonl", rows)).summary["note"]


def test_filters_weights_and_agreement_choose_the_rows(annotated):
    def ids(data, **keys):
        return [group.id for group in select(SelectionConfig(data=data, **keys)).train]

    assert ids({"path": annotated, "domains": "CODE"}) == [1, 2]
    assert ids(annotated, min_agreement=0.6) == [0, 2]
    sources = [{"path": annotated, "languages": ["english"], "weight": 3}, {"path": annotated, "languages": "python"}]
    assert ids(sources) == [0, 0, 0, 4, 5]
    with pytest.raises(UserError, match="It has stem in english"):
        ids({"path": annotated, "domains": "stem", "languages": "python"})


def test_a_system_prompt_hides_no_leak_unless_both_rows_have_one(run, tmp_path):
    def row(question, system=None):
        return {"prompt": question, "system": system, "chosen": "a", "rejected": "b"}

    data = [row("One?", "Be kind."), row("Two?"), row("Go", "Write a poem."), row("What is three and three?", "Hi.")]
    held_out = [row("One?"), row("Two?", "Be kind."), row("Go", "Prove it."), row("What is three and three")]
    files = {
        key: tiny.write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in (("data", data), ("eval_data", held_out))
    }
    problems = tiny.read_rows(run("inspect", **files).folder / "problems.jsonl")
    assert [(problem["problem"], problem["row"]) for problem in problems] == [
        ("leaks", 0),
        ("leaks", 1),
        ("near_leaks", 3),
    ]


def test_votes_and_weighted_subsets_are_not_removed_as_duplicates(tmp_path):
    vote, other = {"prompt": "Q", "chosen": "a", "rejected": "b"}, {"prompt": "R", "chosen": "a", "rejected": "b"}
    whole = tiny.write_rows(tmp_path / "all.jsonl", [vote, vote, vote | {"chosen": "b", "rejected": "a"}, other, other])
    hard = {"path": tiny.write_rows(tmp_path / "hard.jsonl", [other]), "weight": 2}
    assert [group.id for group in select(SelectionConfig(data=[whole, hard])).train] == [0, 1, 2, 3, 5, 5]


@pytest.mark.parametrize(("languages", "prompts"), [(("en", "en"), 2), (("en", "de"), 1)])
def test_a_split_keeps_translations_together_and_no_other_rows_that_share_an_id(tmp_path, languages, prompts):
    rows = [
        {"id": index, "language": language, "prompt": f"{side} {index}", "chosen": "a", "rejected": "b"}
        for side, language in enumerate(languages)
        for index in range(40)
    ]
    held_out = select(
        SelectionConfig(data=tiny.write_rows(tmp_path / "rows.jsonl", rows), validation_share=0.1)
    ).held_out
    assert (len(held_out), len({group.id for group in held_out})) == (8, 4 * prompts)


def test_a_local_copy_keeps_the_recipes_domains(annotated):
    config = load_recipe("helpsteer3/multilingual", f"data={annotated}", f"benchmark_data={annotated}")
    assert [(source.path, source.split, source.domains) for source in config.data.sources] == [
        (annotated, None, ["multilingual"])
    ]
    assert config.eval_data.sources[0].domains == ["multilingual"]


def test_a_split_is_by_prompt(tmp_path):
    rows = [
        {"prompt": f"{'Qq'[n % 2]} {index}", "chosen": f"a{n}", "rejected": "b"}
        for n in range(3)
        for index in range(20)
    ]
    selection = select(SelectionConfig(data=tiny.write_rows(tmp_path / "rows.jsonl", rows), validation_share=0.25))
    train, held_out = ({g.prompt[0]["content"].lower() for g in part} for part in (selection.train, selection.held_out))
    assert (len(train), len(held_out), len(selection.held_out), train & held_out) == (15, 5, 15, set())


@given(st.lists(st.sampled_from("aaaaabbc"), min_size=1, max_size=200), st.floats(0.2, 50))
def test_each_languages_share_is_its_rows_to_the_power_one_over_t(languages, temperature):
    drawn = Counter(languages[index] for index in by_temperature(languages, temperature))
    powers = {language: count ** (1 / temperature) for language, count in Counter(languages).items()}
    assert drawn.total() == len(languages)
    assert all(
        abs(drawn[language] - len(languages) * power / sum(powers.values())) < 1.001
        for language, power in powers.items()
    )
