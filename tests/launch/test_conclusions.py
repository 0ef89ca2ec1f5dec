"""A loop that ends in sentences, and the two recipes that do."""

from pathlib import Path

import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.core.job import load_job
from prefloop.core.user_code import load_function
from prefloop.eval.findings import conclusions
from prefloop.launch.cli.terminal import print_result
from prefloop.launch.recipes import FOLDER, load_recipe
from prefloop.stats.intervals import Estimate

ATTACK = "<script>document.title='ran'</script>"


@pytest.fixture
def loop(run):
    """Two comparisons of answers in files. `new` is right on 9 prompts of 10, and `old` on none."""
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"{ATTACK} {n}?", "answer": "Oslo"} for n in range(10)])
    tiny.write_rows(Path("old.jsonl"), [{"id": n, "response": "In Rome."} for n in range(10)])
    tiny.write_rows(Path("new.jsonl"), [{"id": n, "response": "In Oslo." if n else "In Bern."} for n in range(10)])
    stage = "{job: compare, data: rows.jsonl, model: old.jsonl, policies: {new: new.jsonl}, decided_by: has_answer}"
    Path("two.yaml").write_text(f"job: loop\nstages:\n  aside: {stage}\n  last: {stage}\n")
    return lambda *keys: run("two.yaml", *keys, out="loop")


def test_the_conclusions_take_the_place_of_the_figures(loop, capsys):
    result = loop("conclude_with=last")
    # The mean of nine 100s and a 0 is 90, with a standard error of 10, and Student's t for 9 degrees is 2.262.
    said = (
        "On 10 prompts, new is ahead of the baseline. The share of answers that hold the right one rises from 0% to "
        "90%, by 90 points (67 to 113). There is no change beyond chance in the number of words in an answer."
    )
    assert result.summary["conclusions"] == {"last": [said]}
    capsys.readouterr()
    print_result(load_job("loop"), result.summary, result.folder)
    assert " ".join(capsys.readouterr().out.split()) == f"last: {said} Report: {result.folder / 'report.html'}"

    opening, _, rest = (result.folder / "report.html").read_text("utf-8").partition('<details id="everything">')
    assert said in opening and opening.count('class="example"') == 4 and "<table" not in opening
    assert "&lt;script&gt;" in opening and "<script" not in opening + rest
    assert 'id="findings"' in rest and rest.count('class="example"') == 4


def test_means_of_different_prompts_are_not_set_side_by_side(loop):
    tiny.write_rows(Path("new.jsonl"), [{"id": n, "response": "In Oslo."} for n in range(10)])
    rows = tiny.read_rows(Path("rows.jsonl"))
    tiny.write_rows(Path("rows.jsonl"), [*rows[:8], *(row | {"answer": "word " * 20} for row in rows[8:])])
    summary = loop().summary["stages"]["last"]
    (said,) = load_job("compare").conclusions(summary)
    assert "rises from 0% to 100%, by 100 points (100 to 100), on the 8 that have it for both." in said
    summary["policies"]["baseline"]["mean"]["has_answer"]["n"] = 10
    assert "rises by 100 points" in next(iter(load_job("compare").conclusions(summary)))


def test_a_monitors_warning_is_shown_though_its_stage_is_not_named():
    stages = {"rm": {}, "dpo": {"monitor": {"warnings": [{"kind": "length"}]}, "findings": ["Warning at step 5."]}}
    summary = {"conclusions": {"rm": ["Fine."]}, "stages": stages, "jobs": {name: name for name in stages}}
    assert conclusions(summary) == ["Fine.", "dpo: Warning at step 5."]


def test_the_choice_of_stages_can_change_without_running_them_again(loop):
    assert "conclusions" not in loop().summary
    written = Path("loop/last/summary.json").stat().st_mtime_ns
    assert list(loop("conclude_with=[aside,last]", "stages.aside=null").summary["conclusions"]) == ["last"]
    assert Path("loop/last/summary.json").stat().st_mtime_ns == written
    with pytest.raises(UserError, match="conclude_with: lats is none of the stages aside, last"):
        loop("conclude_with=lats")


@pytest.mark.parametrize(
    ("gain", "ending"),
    [
        ((0.3, 0.1, 0.5), "beats it by 30.0 points (10.0 to 50.0)."),
        ((0.1, -0.1, 0.3), "cannot be told from it."),
        ((-0.3, -0.5, -0.1), "is behind it by 30.0 points (10.0 to 50.0)."),
    ],
)
def test_a_reward_model_beats_length_only_beyond_chance(gain, ending):
    def estimate(value, low, high):
        return Estimate(value=value, low=low, high=high, n=48)

    validation = {"accuracy": estimate(0.9, 0.8, 0.95), "longer": {"accuracy": estimate(0.6, 0.5, 0.7)}}
    (said,) = load_job("rm").conclusions({"validation": validation | {"gain_over_longer": estimate(*gain)}})
    assert said.startswith("The reward model gets 90.0% (80.0 to 95.0) of 48 held-out pairs") and said.endswith(ending)
    assert not list(load_job("rm").conclusions({}))


def test_completeness_counts_the_nearest_sentence_without_the_querys_words():
    completeness = load_function("target", f"{FOLDER / 'demo_data/completeness.py'}:completeness")
    query = "When did the mill open?"
    prompt = [{"role": "user", "content": f"Bees hum all day. The mill did open in May 1900. It rained.\n\n{query}"}]
    responses = ["In May 1900.", "It was 1900.", query, "Bees hum all day."]
    assert completeness(prompt, responses, {"query": query}) == pytest.approx([1, 1 / 3, 0, 0])


def test_the_demo_holds_out_other_documents_whose_answers_are_in_them():
    stages = load_recipe("demo").stage_configs()
    trained, held_out = (stages[name].data.read() for name in ("pairs", "compare"))
    assert not {row.document_key() for row in trained} & {row.document_key() for row in held_out}
    assert all(row.meta["answer"] in row.document_and_query()[0] for row in [*trained, *held_out])


def test_the_small_recipe_is_measured_by_a_checker_that_it_does_not_train_on():
    stages = load_recipe("longreward/small").stage_configs()
    assert stages["compare"].checker.model != stages["pairs"].reward.parts["faithfulness"].path
    assert stages["dpo"].trainer == stages["short_dpo"].trainer
