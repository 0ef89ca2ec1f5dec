"""Run folders that have lost a file or a part of one, and inputs that are edited while a run goes on."""

import json
import shutil
import subprocess
from pathlib import Path

import killing
import pytest
import tiny
import weights

from prefloop.core.errors import JobError, RunError, UserError
from prefloop.core.run_folder import RunFolder

# Kills its own process once two files match the pattern in `kill`. Its code is the same for the run that is not killed.
KILLING_REWARD = """
import os, pathlib
def reward(prompt, responses):
    flag = pathlib.Path("kill")
    if flag.exists() and len(list(pathlib.Path("killed").glob(flag.read_text()))) > 1:
        os.kill(os.getpid(), 9)
    return [len(response) + response.count("e") / 7 for response in responses]
"""
DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": Path.unlink,
}
STEPS = ["batch_size=2", "trainer.max_steps=6", "trainer.save_steps=2", "trainer.learning_rate=1e-2"]
WATCHED = ["monitor.data=held_out.jsonl", "monitor.every=2", "monitor.sampling.max_new_tokens=3"]
REWARDED = ["reward=function", "reward.target=reward.py:reward", "sampling.n=2", "sampling.max_new_tokens=3"]
SECOND_REWARD = ["monitor.second_reward=function", "monitor.second_reward.target=reward.py:reward"]
JOBS = {
    "dpo": [*STEPS, *WATCHED, *SECOND_REWARD, "monitor.best=second_reward"],
    "ppo": [*STEPS, *WATCHED, *REWARDED, "lora=default", "reward_scaling=running"],
    "pairs": [*REWARDED, "allow_cut_off=true"],
}


def results(folder):
    summary = RunFolder(folder).summary()
    return summary, (folder / "pairs.jsonl").read_text() if "length_gap" in summary else None


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_any_damaged_file_of_a_killed_run_gives_the_whole_result_or_its_name(run, policy, job, monkeypatch):
    monkeypatch.setattr("prefloop.eval.pages.plots.as_image", lambda figure, form: b"")
    rows = tiny.preference_rows(70 if job == "pairs" else 8)
    rows = [rows[0], *rows]  # A duplicate, which training leaves out.
    held_out = [{"prompt": f"Why {n}?"} for n in range(3)]
    tiny.write_rows(Path("held_out.jsonl"), held_out)
    Path("reward.py").write_text(KILLING_REWARD)
    keys = [job, *JOBS[job], f"model={policy}", f"data={tiny.write_rows(Path('rows.jsonl'), rows)}"]
    whole = run(*keys, out="whole").folder
    Path("kill").write_text("progress/*.jsonl" if job == "pairs" else "checkpoints/*/complete")
    with killing.started(*keys, "out=killed") as command:
        assert command.wait() == -9
    Path("kill").unlink()
    Path("killed").rename("template")

    files = [file.relative_to("template") for file in sorted(Path("template").rglob("*")) if file.is_file()]
    refused = set()
    for file in files:
        for kind, damage in DAMAGES.items():
            shutil.rmtree("killed", ignore_errors=True)
            damage(shutil.copytree("template", Path("killed")) / file)
            try:
                resumed = run(*keys, out="killed").folder
            except JobError as error:
                assert file.name in str(error) or str(file.parent) in str(error), (file, kind)
                refused.add(str(file))
                continue
            assert results(resumed) == results(whole), (file, kind)
            if job != "pairs":
                weights.assert_same(resumed, whole, atol=0)
    print(f"{job}: {len(files)} files, and a message for {sorted(refused)}")
    assert len(files) >= 5 and "run.json" in refused
    assert not any(name.endswith(("optimizer.pt", "scheduler.pt")) or "progress" in name for name in refused)


@pytest.fixture
def dpo(run, policy, preferences):
    return lambda *more, out="run": run("dpo", *STEPS, *more, model=policy, data=preferences, out=out).folder


def stop_at_step_4(folder):
    """Make a finished run one that was stopped after its checkpoint of step 4, and still has that of step 2."""
    for name in ("model", "checkpoints/checkpoint-6"):
        shutil.rmtree(folder / name)
    (folder / "run.json").write_text(json.dumps(RunFolder(folder).record() | {"status": "interrupted"}))


@pytest.mark.parametrize(("lost", "lists_files"), [("optimizer.pt", True), ("scheduler.pt", False)])
def test_a_checkpoint_that_lacks_a_file_gives_way_to_the_one_before(dpo, caplog, lost, lists_files):
    whole = dpo("trainer.save_total_limit=3", out="whole")
    stop_at_step_4(folder := shutil.copytree(whole, Path("run")))
    checkpoint = folder / "checkpoints/checkpoint-4"
    (checkpoint / lost).unlink()
    if not lists_files:  # As the first release wrote it.
        marker = json.loads((checkpoint / "complete").read_text())
        (checkpoint / "complete").write_text(json.dumps({"sharding": marker["sharding"]}))
    with pytest.raises(UserError, match=f"resume_from: .*{lost} is missing or damaged"):
        dpo(f"resume_from={checkpoint}", out="other")
    with caplog.at_level("INFO", "prefloop"):
        weights.assert_same(dpo(), whole, atol=0)
    assert f"{checkpoint / lost} is missing or damaged" in caplog.text and "checkpoint of step 2" in caplog.text
    assert (folder / "checkpoints/damaged1-checkpoint-4/model.safetensors").is_file()


@pytest.mark.parametrize("name", ["metrics.jsonl", "reference.safetensors", "run.json"])
def test_a_cut_file_is_named_and_the_advice_works(dpo, name):
    stop_at_step_4(folder := shutil.copytree(whole := dpo(out="whole"), Path("run")))
    DAMAGES["cut"](folder / name)
    with pytest.raises(JobError, match=f"run/{name}") as refusal:
        dpo()
    if name != "run.json":
        (advised,) = (word for word in str(refusal.value).split() if word.startswith("resume_from="))
        weights.assert_same(dpo(advised, out="new"), whole, atol=1e-4)


def test_a_deleted_model_is_written_again_or_said_to_be_missing(dpo, caplog):
    whole = shutil.copytree(folder := dpo(), Path("whole"))
    shutil.rmtree(folder / "model")
    weights.assert_same(dpo(), whole, atol=0)
    assert RunFolder(folder).summary() == RunFolder(whole).summary()
    (folder / "report.html").unlink()
    assert (dpo() / "report.html").is_file()
    for file in [*folder.glob("checkpoints/*/optimizer.pt"), folder / "model/model.safetensors"]:
        file.unlink()
    assert not (dpo() / "model/model.safetensors").exists()  # Nothing is trained again unasked.
    assert "But run/model/model.safetensors is missing" in caplog.text


def test_scores_of_lost_samples_are_not_given_to_new_ones():
    def start(samples, stops):
        folder = RunFolder(Path())
        sampled = folder.resumable("sampling", [0, 1], lambda items: [[samples[item] for item in items]])

        def score(texts):
            for text in texts:
                yield [len(text)]
                if stops:
                    raise KeyboardInterrupt

        return list(folder.resumable("scoring", sampled, score))

    with pytest.raises(KeyboardInterrupt):
        start(["a", "bb"], stops=True)
    (lost,) = (file for file in Path("progress").glob("*.jsonl") if "bb" in file.read_text())
    lost.write_bytes(b"\0" * 9 + b"\n")
    assert start(["ccc", "dddd"], stops=False) == [3, 4]


def test_an_export_to_a_full_disk_names_its_folder(run, policy):
    (disk := Path("disk")).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], check=False).returncode:
        pytest.skip("Making a small disk needs root.")
    try:
        with pytest.raises(RunError, match=r"disk/run/model could not be written.*Make room"):
            run("export", model=policy, out=disk / "run")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("job", ["score", "rloo"])
def test_rewards_too_large_to_compute_with_are_failures(run, policy, preferences, function_reward, job):
    keys = ["sampling.n=2", "sampling.max_new_tokens=2", f"model={policy}"] if job == "rloo" else []
    with pytest.raises(RunError, match=r"the reward is beyond ±1e\+100"):
        run(job, *function_reward("1e160 * (1 + len(r))"), *keys, data=preferences)


def editing(file, text):
    """The stage of a loop that comes first, and whose reward rewrites a file."""
    body = f"    pathlib.Path({file!r}).write_text({text!r})\n    return [0, 1]\n"
    Path("editor.py").write_text(f"import pathlib\ndef edit(prompt, responses):\n{body}")
    tiny.write_rows(Path("first.jsonl"), tiny.preference_rows(1))
    return {"job": "score", "data": "first.jsonl", "reward": {"kind": "function", "target": "editor.py:edit"}}


def loop_after(run, first):
    second = {"job": "score", "data": "rows.jsonl", "reward": {"kind": "function", "target": "reward.py:reward"}}
    Path("loop.yaml").write_text(json.dumps({"job": "loop", "stages": {"first": first, "second": second}}))
    return run("loop.yaml", out="loop")


@pytest.mark.parametrize("edited", ["reward.py", "helper.py", "rows.jsonl"])
def test_an_input_that_is_edited_before_it_is_read_stops_the_run(run, edited):
    Path("helper.py").write_text("VALUE = 1\n")
    Path("reward.py").write_text("import helper\nreward = lambda prompt, responses: [helper.VALUE] * 2\n")
    tiny.write_rows(Path("rows.jsonl"), tiny.preference_rows(2))
    before = Path(edited).read_text()
    first = editing(edited, before.replace("1", "22").replace("] * 2", " + 5] * 2"))
    with pytest.raises(RunError, match=f"{edited} has changed since this run began"):
        loop_after(run, first)
    Path(edited).write_text(before)
    assert loop_after(run, first) and tiny.read_rows(Path("loop/second/scores.jsonl"))[0]["scores"] == [1, 1]


@pytest.mark.parametrize("log", ["train.log", "nohup.out"])
def test_a_log_may_grow_in_the_folder_of_a_data_set(run, log):
    Path("set").mkdir()
    Path("set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n")
    tiny.write_rows(Path("set/rows.jsonl"), tiny.preference_rows(2))
    Path("set", log).touch()
    stages = {"first": editing(f"set/{log}", "A line."), "second": {"job": "inspect", "data": "set"}}
    Path("loop.yaml").write_text(json.dumps({"job": "loop", "stages": stages}))
    assert run("loop.yaml").summary["stages"]["second"]["rows"] == 2


def test_a_reward_that_has_been_loaded_keeps_the_code_that_the_run_began_with(run, policy, preferences):
    """`pairs` loads it to check it, and again after sampling. This one edits itself as it loads."""
    edited = "reward = lambda prompt, responses: [-n for n in range(len(responses))]"
    source = f"import pathlib\npathlib.Path(__file__).write_text({edited!r})\n{edited.replace('-n', '100 + n')}"
    Path("reward.py").write_text(source)
    folder = run("pairs", *JOBS["pairs"], model=policy, data=preferences).folder
    assert Path("reward.py").read_text() == edited
    assert {row["score"] for row in tiny.read_rows(folder / "scored.jsonl")} == {100, 101}


def test_a_wandb_id_is_random_and_kept_for_resuming(run, preferences, function_reward):
    def ids():
        return {folder.name.split("-")[3] for folder in Path("run/wandb").glob("offline-run-*")}

    keys = ["score", *function_reward("1 / __import__('os').path.exists('mended')"), f"data={preferences}"]
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run(*keys, wandb="offline", out="run")
    first = ids()
    Path("mended").touch()
    run(*keys, wandb="offline", out="run")
    assert len(first) == 1 and ids() == first
    shutil.rmtree("run")
    run(*keys, wandb="offline", out="run")
    assert len(ids()) == 1 and ids() != first
