import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

from prefloop.core.errors import UserError
from prefloop.core.job import MODULES
from prefloop.core.run_folder import RunFolder
from prefloop.launch import recipes
from prefloop.launch.cli import reference
from prefloop.launch.command import main
from prefloop.launch.recipes import load_recipe

ROOT = Path(__file__).parents[2]


@pytest.fixture
def prefloop(capsys):
    def prefloop(*arguments, status=0):
        actual = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert actual == status, output.err
        return output.err if status else output.out

    return prefloop


def test_recipes_are_listed_and_each_has_help_and_shows_its_config(prefloop):
    assert set(re.findall(r"^  (\w+)  ", prefloop(), re.MULTILINE)) == {*MODULES, "demo"}
    assert re.search(r"^  longreward/pairs +LongReward's pairs", prefloop(), re.MULTILINE)
    for name in recipes.built_in():
        assert "seed = 0\n    The seed of everything." in prefloop(name, "--help")
        assert yaml.safe_load(prefloop(name, "--cfg", "job"))["seed"] == 0
    assert "beta = 0.15\n" in prefloop("dpo", "--help")


def test_help_imports_nothing_slow():
    script = "from prefloop.launch.command import main; import sys; main(['demo', '--help']); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "hydra" in imported and not {"torch", "pydantic", "numpy", "scipy", "transformers"} & set(imported)


def test_the_reference_is_that_of_the_configs():
    for file, text in reference.generated().items():
        assert file.read_text("utf-8") == text, "Run `make reference`."


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["dpo", "betta=1"], "beta"),
        (["dpo", "learning_rate=1"], "trainer.learning_rate"),
        (["dpo", "trainer.lerning_rate=1"], "trainer.learning_rate"),
        (["dpo", "data.limt=1"], "data.limit"),
        (["ppo", "reward=model", "reward.pth=m"], "reward.path"),
        (["ppo", "reward=mix", "reward.parts.a=model", "reward.parts.a.pth=m"], "reward.parts.a.path"),
        (["ppo", "samplng.n=2"], "sampling"),
        (["dpo", "per_device_train_batch_size=2"], "batch_size"),
        (["dpo", "warmup_steps=2"], "trainer.warmup_steps"),
        (["dpo", "launch.partition=gpu"], "launch.sbatch.partition"),
        (["longreward/loop"], "stages.NAME.data"),
        (["dpoo"], "dpo"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(prefloop, arguments, meant):
    assert f"Did you mean {meant}?" in prefloop(*arguments, "model=m", "data=d", status=2)


def test_every_recipe_is_valid_but_for_the_keys_that_it_needs():
    for name in recipes.built_in():
        try:
            load_recipe(name)
        except UserError as error:
            assert all(re.search("is required|needs either", line) for line in str(error).splitlines()), (name, error)


def test_every_command_in_the_docs_is_valid():
    text = "\n".join(file.read_text("utf-8") for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    text = text.replace("$RULE", "rule.py:reward")  # The tutorial's variable.
    commands = [shlex.split(line) for line in re.findall(r"^prefloop (.*)", text.replace("\\\n", " "), re.MULTILINE)]
    runnable = [words for words in commands if not any(word[0] == "-" for word in words)]
    assert len(runnable) > 5
    shutil.copytree(ROOT / "tests/fixtures/v1/longreward/finished", "runs/pairs")  # Some take their `data` from it.
    for words in runnable:
        load_recipe(*words)


@pytest.mark.parametrize("name", ["偏好.jsonl", "prefs (1).jsonl", "a,b=c.jsonl", "it's [new].jsonl", "1e3.jsonl"])
def test_any_file_name_is_a_value_and_sub_keys_join_it_in_any_order(prefloop, preferences, name):
    shutil.copy(preferences, name)
    assert "rows 3," in prefloop("inspect", "data.limit=3", f"data={name}")


def test_shorthands():
    keys = (
        "model=m",
        "data=d",
        "lora=default",
        "deepspeed=zero2",
        "launch=local",
        "launch.processes=2",
        "wandb=offline",
    )
    config = load_recipe("dpo", *keys, "trainer.lr_scheduler_kwargs.power=2", "+trainer.warmup_steps=3")
    assert (config.lora.rank, config.deepspeed.kind, config.launch.processes, config.wandb.mode) == (
        16,
        "zero2",
        2,
        "offline",
    )
    assert (config.trainer["warmup_steps"], config.trainer["lr_scheduler_kwargs"]) == (3, {"power": 2})
    assert load_recipe("inspect", "data=d", "data.sources.0.limit=2") == load_recipe("inspect", "data={path:d,limit:2}")
    assert [s.path for s in load_recipe("inspect", "data.sources=[a,{path:b}]").data.sources] == ["a", "b"]


def test_a_shorthand_keeps_the_recipes_other_sub_keys():
    Path("mine.yaml").write_text(
        "defaults: [dpo, _self_]\nmodel: m\ndata: d\nlaunch: {processes: 8, nodes: 2}\nwandb: {project: ours}\n"
        "deepspeed: {config: ours.json, sequence_parallel: 2}\n"
    )
    config = load_recipe("mine.yaml", "launch=slurm", "wandb=offline", "deepspeed=zero2")
    assert (config.deepspeed.config, config.deepspeed.sequence_parallel) == (None, 2)
    assert (config.launch.kind, config.launch.ranks) == ("slurm", 16)
    assert (config.wandb.mode, config.wandb.project) == ("offline", "ours")
    alone = load_recipe("mine.yaml", "launch=local", "deepspeed=none")
    assert (alone.launch.ranks, alone.deepspeed.settings()) == (1, None)


def test_trainer_values_take_their_fields_types():
    trainer = load_recipe("dpo", "model=m", "data=d", "trainer.bf16=no", "trainer.max_steps=1e1").trainer
    assert (trainer["bf16"], repr(trainer["max_steps"])) == (False, "10")


def test_a_recipe_with_the_name_of_the_one_that_it_extends_gets_advice(tmp_path):
    (tmp_path / "dpo.yaml").write_text("defaults: [dpo, _self_]")
    with pytest.raises(UserError, match="Give the file another name"):
        load_recipe(str(tmp_path / "dpo.yaml"))


def test_a_users_recipe_extends_a_built_in_one(tmp_path):
    (tmp_path / "my recipes").mkdir()
    recipe = tmp_path / "my recipes" / "mine.yaml"
    recipe.write_text(
        "defaults: [dpo, _self_]\nmodel: m\ndata: d.jsonl\neval_data: ${data}\ntrainer: {learning_rate: 5e-7}\n"
    )
    config = load_recipe(str(recipe), "data.limit=9", "eval_data.split=test", "out=runs/seed${seed}", "seed=4")
    assert (config.trainer["learning_rate"], config.out) == (5e-7, "runs/seed4")
    assert [(s.path, s.limit, s.split) for s in config.data.sources + config.eval_data.sources] == [
        ("d.jsonl", 9, None),
        ("d.jsonl", 9, "test"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dop", "Did you mean dpo?"),
        ("dpo betta=1", "betta: is not a known key"),
        ("dpo --learning-rate 1e-5", "given as trainer.learning_rate=VALUE"),
        ("dpo --beta=1", "given as beta=VALUE"),
        ("dpo --num_processes 2", "given as launch.processes=VALUE"),
        ("dpo deepspeed=3", "deepspeed: must be none, zero2, zero3"),
        ("dpo deepspeed=ds.json", "set deepspeed.config=FILE"),
        ("dpo data=runs/pairs", "runs/pairs: no such file"),
        ("dpo beta=-1", "beta: Input should be greater than 0"),
        ("dpo beta=1,2", "beta: has several values. Add --multirun"),
        ("dpo beta", "beta: expected key=value"),
        ("dpo model=null", "model: is required"),
        ("dpo model=./nowhere", "model: ./nowhere is no folder"),
        ("dpo data=nothing.jsonl", "nothing.jsonl: no such file"),
        ("dpo data.limt=3", "limt: is not a known key"),
        ("dpo trainer.lerning_rate=1", "trainer.lerning_rate is not a field"),
        ("dpo trainer.learning_rate=fast", "trainer.learning_rate: Input should be a valid number"),
        ("dpo trainer.gradient_accumulation_steps=2", "cannot be set: set `batch_size`"),
        ("dpo trainer.learning_rate=nan", "trainer.learning_rate: Input should be a finite number"),
        ("dpo trainer.lr_scheduler_type=cosine_with_min_lr", "trainer: One of min_lr"),
        ("dpo trainer.eval_on_start=true", "need `eval_data`"),
        ("dpo chat_template={{x}}", "chat_template: it does not write"),
        ("pairs reward.path=x", "reward: is required before its keys"),
        ("dpo trainer.optim=best", "trainer: best is not a valid"),
        ("dpo trainer.hub_token=SECRET", "trainer.hub_token cannot be set"),
        ("dpo max_length=99999", "max_length: 99999 is more than"),
        ("dpo chat_template=missing.jinja", "chat_template: missing.jinja: no such file"),
        ("dpo out=${nothing}", "out: Interpolation key 'nothing' not found"),
        ("pairs reward=best", "reward: Input tag 'best'"),
        ("pairs reward=model", "reward.path: is required"),
        (
            "pairs reward=longreward reward.judge.model=j reward.judge.url=http://u:SECRET@127.0.0.1/v1",
            "judge.url: must hold no",
        ),
    ],
)
def test_a_mistake_exits_with_2_and_names_the_key(prefloop, policy, preferences, arguments, message):
    recipe, *rest = arguments.split()
    error = prefloop(recipe, f"model={policy}", f"data={preferences}", *rest, status=2)
    assert message in error
    assert "SECRET" not in error


def test_multirun_gives_each_combination_a_folder(prefloop, preferences):
    prefloop("inspect", "--multirun", f"data={preferences}", "data.limit=range(1,3)", "seed=1,2", "out=sweep")
    assert [json.loads(Path(f"sweep/{n}/summary.json").read_text())["rows"] for n in range(4)] == [1, 1, 2, 2]


def test_a_run_folder_has_the_common_files_and_its_config_runs_again(run, policy, preferences):
    result = run("dpo", model=policy, data=preferences, lora="default", chat_template=tiny.CHATML)
    assert re.fullmatch(r"runs/dpo-[0-9a-f]{10}", result.folder.as_posix())
    expected = {"config.yaml", "run.json", "summary.json", "report.html", "metrics.jsonl", "checkpoints", "model"}
    assert expected <= {path.name for path in result.folder.iterdir()}
    record = json.loads((result.folder / "run.json").read_text())
    assert (record["format_version"], record["status"]) == (1, "finished")
    assert {"prefloop", "torch", "transformers"} <= record["versions"].keys()
    assert run(str(result.folder / "config.yaml")).folder == result.folder


def test_identity_is_what_affects_the_result(policy, preferences, function_reward, tmp_path):
    def identity(*arguments):
        return load_recipe("ppo", f"model={policy}", f"data={preferences}", *reward, *arguments).identity()

    reward = function_reward("1")
    before = identity()
    moved = (f"model={shutil.copytree(policy, tmp_path / 'moved')}", f"data={shutil.copy(preferences, 'copy.jsonl')}")
    operational = (
        "launch.processes=4",
        "deepspeed=zero2",
        "micro_batch_tokens=9",
        "trainer.logging_steps=5",
        "wandb=offline",
    )
    assert identity(*moved, *operational, "kl_coef=0.05", "trainer.learning_rate=1e-6") == before
    tiny.save(tmp_path / "moved", seed=1)
    for change in (moved[0], "seed=1", "lora=default", "data.limit=7", "sampling.n=1", "trainer.weight_decay=0.1"):
        assert identity(change) != before, change
    function_reward("2")
    assert identity() != before
    Path("reward.py").write_text("import helper\n")
    Path("helper.py").write_text("W = 1\n")
    before = identity()
    Path("helper.py").write_text("W = -1\n")
    assert identity() != before


def test_a_finished_run_is_skipped_and_another_is_refused_with_what_differs(prefloop, preferences):
    prefloop("inspect", f"data={preferences}", "out=out")
    written = Path("out/records.jsonl").stat().st_mtime_ns
    assert "rows 8," in prefloop("inspect", f"data={preferences}", "out=out")
    assert "seed: the default there, 3 now" in prefloop("inspect", f"data={preferences}", "out=out", "seed=3", status=2)
    assert Path("out/records.jsonl").stat().st_mtime_ns == written
    assert "is not a run folder" in prefloop("inspect", f"data={preferences}", "out=.", status=2)


def test_a_run_that_failed_before_any_result_leaves_its_folder_free(prefloop, policy, preferences):
    keys = ("dpo", f"model={policy}", f"data={preferences}", "out=out")
    prefloop(*keys, "max_length=99999", status=2)
    assert re.search(r"(?s)steps 1.*\nModel: .*/out/model\n", prefloop(*keys))


def test_two_jobs_cannot_write_one_folder(prefloop, preferences):
    with RunFolder(Path("out")).locked():
        assert "another job is writing" in prefloop("inspect", f"data={preferences}", "out=out", status=2)


def test_a_newer_format_is_refused(prefloop, preferences):
    prefloop("inspect", f"data={preferences}", "out=out")
    Path("out/run.json").write_text('{"format_version": 2}')
    assert "newer prefloop" in prefloop("inspect", f"data={preferences}", "out=out", status=2)


def test_wandb_is_off_unless_asked_and_works_offline(run, policy, preferences):
    keys = {"model": policy, "data": preferences, "batch_size": 4}
    run("dpo", **keys, out="quiet")
    assert not list(Path().rglob("wandb"))
    result = run("dpo", **keys, out="logged", wandb="offline")
    (log,) = Path("logged/wandb").glob("offline-run-*/*.wandb")
    losses = [row["loss"] for row in tiny.read_rows(result.folder / "metrics.jsonl")]
    assert [str(loss).encode() in log.read_bytes() for loss in losses] == [True, True]
