"""The key that an error carries, and the traceback behind its message."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from prefloop.core.errors import UserError
from prefloop.launch.command import main
from prefloop.launch.recipes import load_recipe

MIX = "reward=mix reward.parts.a=model reward.parts.a.path=m"
DEBIASED = "reward=debiased reward.prefer.length=1 reward.base=mix reward.base.parts.a=model"


@pytest.mark.parametrize(
    ("arguments", "key", "message"),
    [
        ("dpo beta=-1", "beta", "Input should be greater than 0"),
        ("dpo job=dop", "job", "must be one of doctor, "),
        ("dpo out=${nothing}", "out", "Interpolation key"),
        ("style launch.processes=2", "launch", "this job runs in one process"),
        ("pairs", "reward", "is required, unless"),
        ("pairs reward=judge", "reward.judge", "is required"),
        ("pairs reward=judge reward.judge.url=http://127.0.0.1/v1", "reward.judge.model", "is required"),
        (f"pairs {MIX} reward.parts.a.pth=m", "reward.parts.a.pth", "is not a known key. Did you mean"),
        (f"pairs {DEBIASED}", "reward.base.parts.a.path", "is required"),
        ("dpo monitor.data=d monitor.second_reward=model", "monitor.second_reward.path", "is required"),
        ("dpo monitor.data=d monitor.second_reward=mix monitor.second_reward.parts.a=model",
         "monitor.second_reward.parts.a.path", "is required"),
        (f"ppo {MIX} critic=model critic.model=m", "critic.model", "is not a known key"),
    ],
)  # fmt: skip
def test_a_wrong_key_is_named_as_it_is_typed(arguments, key, message):
    with pytest.raises(UserError) as caught:
        load_recipe(*arguments.split(), "model=m", "data=d")
    assert caught.value.key == key
    assert str(caught.value).startswith(f"{key}: {message}")


def test_several_mistakes_have_a_line_each_and_the_first_ones_key():
    with pytest.raises(UserError) as caught:
        load_recipe("demo", "stages.dpo.seed=-1", "stages.dpo.betta=1")
    assert caught.value.key == "stages.dpo.seed"
    assert str(caught.value).splitlines() == [
        "stages.dpo.seed: Input should be greater than or equal to 0",
        "stages.dpo.betta: is not a known key. Did you mean stages.dpo.beta?",
    ]


def test_a_missing_file_has_its_whole_key(run, preferences):
    reward = ["reward=mix", "reward.parts.a=function", "reward.parts.a.target=nowhere.py:f"]
    stage = [f"stages.rate.{key}" for key in ("job=score", f"data={preferences}", *reward)]
    Path("mine.yaml").write_text("job: loop\n")
    with pytest.raises(UserError) as caught:
        run("mine.yaml", *stage)
    assert caught.value.key == "stages.rate.reward.parts.a.target"
    assert caught.value.message == "nowhere.py: no such file"


def test_only_a_recipe_that_merely_lacks_keys_is_printed(capsys):
    assert main(["pairs", "data=d", "--cfg", "job"]) == 0
    assert main(["score", "data=d", "reward=http", "--cfg", "job"]) == 0
    assert main(["dpo", "beta=-1", "--cfg", "job"]) == 2
    assert main(["score", "data=d", "reward='is required'", "--cfg", "job"]) == 2
    assert "prefloop: model: is required\n" in capsys.readouterr().err


@pytest.fixture
def failing(preferences, monkeypatch):
    """A command whose reward raises."""
    monkeypatch.delenv("PREFLOOP_TRACEBACK", raising=False)
    Path("broken.py").write_text("def reward(prompt, responses):\n    return len(responses) / 0\n")
    return ["score", f"data={preferences}", "reward=function", "reward.target=broken.py:reward"]


@pytest.mark.parametrize(
    ("flags", "variable", "shown"),
    [([], None, False), ([], "0", False), (["--traceback"], None, True), ([], "1", True)],
)
def test_the_switch_shows_the_cause_before_the_same_message(failing, capsys, monkeypatch, flags, variable, shown):
    if variable:
        monkeypatch.setenv("PREFLOOP_TRACEBACK", variable)
    assert main([*failing, *flags]) == 2
    errors = capsys.readouterr().err
    assert ("return len(responses) / 0" in errors, "Traceback" in errors) == (shown, shown)
    assert errors.splitlines()[-1].startswith("prefloop: reward")
    assert os.environ.get("PREFLOOP_TRACEBACK") == variable


def test_the_switch_reaches_a_slurm_task_that_inherits_no_variable(failing, capsys, monkeypatch):
    assert main([*failing, "launch=slurm", "launch.submit=false", "--traceback"]) == 0
    stand_in = 'srun() { printf "%s\\0" "${@:5}"; }\n'  # Prints the task's module and its arguments.
    printed = subprocess.check_output(["bash", "-c", stand_in + capsys.readouterr().out], text=True)
    monkeypatch.setattr(sys, "argv", printed.split("\0")[:-1])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module(sys.argv[0], run_name="__main__")
    assert "return len(responses) / 0" in capsys.readouterr().err
