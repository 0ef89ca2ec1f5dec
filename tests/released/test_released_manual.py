"""What the released commit's manual told users to type still works. See record_manual.py."""

import csv
import re
import shlex
import shutil
from pathlib import Path
from pkgutil import resolve_name

import documents
import pytest
import rules
import served
import tiny
import yaml
from server import chat_server

from prefloop.launch import recipes
from prefloop.launch.command import main

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
PYTHON_PAGE = (FIXTURES / "manual/python.md").read_text("utf-8")
README = (FIXTURES / "manual/readme_commands.txt").read_text("utf-8").splitlines()
RECORDED = tiny.read_rows(FIXTURES / "manual/settings.jsonl")
# These defaults now follow the GPU's free memory. On a CPU they are what they were.
FITTED_TO_THE_GPU = ("sampling.cache_tokens", "trainer.activation_checkpointing")


@pytest.fixture(autouse=True)
def _a_tiny_model_under_the_manuals_name(_in_a_scratch_folder, policy):
    shutil.copytree(policy, "Qwen/Qwen3-8B")


def arguments(command):
    return shlex.split(command, comments=True)[1:]


def type_in(command, *more):
    assert main([*arguments(command), *more]) == 0


def flat(settings, prefix=""):
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        if value and isinstance(value, dict | list):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def test_every_recipe_and_command_stands_for_the_same_settings(capsys):
    changed = []
    for row in RECORDED:
        if row["command"] == "prefloop demo":  # Its data and sizes are no promise.
            continue
        type_in(row["command"], "--cfg", "job")
        today = dict(flat(yaml.safe_load(capsys.readouterr().out.replace(f"{recipes.FOLDER}/", "recipes/"))))
        for key, value in flat(row["settings"]):
            if value != {} and today.get(key, "missing") != value and not key.endswith(FITTED_TO_THE_GPU):
                changed.append(f"{row['command']}: {key} was {value}, and is {today.get(key, 'missing')}")
    assert not changed, "\n".join(changed[:20])


def test_every_command_is_accepted():
    shutil.copytree(FIXTURES / "longreward/finished", "runs/pairs")  # Some take their `data` from it.
    commands = [words for row in RECORDED if len(words := arguments(row["command"])) > 1]
    assert len([recipes.load_recipe(*words) for words in commands]) > 50


def test_the_python_names_exist_and_the_examples_run(preferences, capsys):
    names = re.findall(r"`((?:launch|train|eval|rewards|models|data)\.\w+\.[\w.]+)`", PYTHON_PAGE)
    assert [callable(resolve_name(f"prefloop.{name}")) for name in names] == [True] * 29
    shutil.copy(preferences, "preferences.jsonl")
    printed = []
    for example in re.findall(r"```python\n(.*?)```", PYTHON_PAGE, re.DOTALL):
        exec(example, {})
        printed.append(capsys.readouterr().out)
    assert [text[:9] for text in printed] == ["runs/dpo ", "{'value':", "[tensor(["]


@pytest.mark.slow
def test_the_readme_goes_from_a_spreadsheet_to_a_served_reward_model():
    inspect, small_rm, rm, bench, serve = README[:5]
    pairs = [[row[side][0]["content"] for side in ("prompt", "chosen", "rejected")] for row in tiny.preference_rows(40)]
    with Path("votes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Question", "Better", "Worse"], *pairs])
    items = [row | {"language": "deu_Latn", "subset": "mt-bench-easy"} for row in tiny.preference_rows()]

    for command in (inspect, small_rm, rm):
        type_in(command)
    type_in(bench, f"data={tiny.write_rows(Path('items.jsonl'), items)}")
    with served.in_thread(*arguments(serve)[1:]) as url:
        status, reply = served.call(f"{url}/score", {"prompt": "Ready?", "responses": ["yes", "no"]})
    assert status == 200 and len(set(reply["scores"])) == 2


def writer_and_judge(request):
    content = request["messages"][0]["content"]
    if content.startswith("<document>"):
        return "What happened to the lighthouse?" if "Write one question" in content else " ".join(documents.facts(0))
    if content.startswith("Rate how helpful"):  # A tiny model's samples differ in nothing that a judge could rate.
        return f"[[{request['seed'] % 11}]]"
    return "[[2]]" if content.startswith("Compare") else rules.judge(request)


@pytest.mark.slow
def test_the_readme_goes_from_reports_to_a_comparison_and_to_a_cluster(capsys):
    for number, folder in enumerate(["reports"] * 3 + ["held_out"] * 2):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{number}.txt").write_text(documents.row(number)["context"])

    with chat_server(writer_and_judge) as (url, _):
        commands = [command.replace("http://localhost:8000/v1", url) for command in README[5:]]
        questions, pairs, dpo, held_out, compare, dry_run, submit = commands
        type_in(questions)
        type_in(pairs, "sampling.max_new_tokens=5", "allow_cut_off=true")  # Random weights do not end an answer.
        type_in(dpo)
        type_in(held_out)
        type_in(compare, "sampling.max_new_tokens=5")
    type_in(dry_run)
    capsys.readouterr()
    type_in(submit, "launch.submit=false")
    assert {"#SBATCH --partition=gpu", "#SBATCH --nodes=2", "#SBATCH --mem=0"} < set(
        capsys.readouterr().out.split("\n")
    )
