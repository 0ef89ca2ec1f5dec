"""What holds for every objective, and our few ties to the inside of `transformers.Trainer`."""

import inspect
import logging
import re
import shutil
from pathlib import Path

import pytest
import tiny
import weights
import yaml
from transformers import Trainer, TrainingArguments

from prefloop.core import progress
from prefloop.core.errors import UserError
from prefloop.core.files import digest, read_json, write_json
from prefloop.data.records import distinct_prompts
from prefloop.train.engine.hf_trainer import HfTrainer
from prefloop.train.rl import on_policy

# Each private method that we override: its parameters, and the methods of the Trainer from which we expect its call.
OVERRIDDEN = {
    "_prepare_for_training": ("max_steps train_dataloader resume_from_checkpoint", "_inner_training_loop"),
    "_run_epoch": (None, "_inner_training_loop"),
    "_save_checkpoint": ("model trial", "_maybe_log_save_evaluate"),
    "_load_from_checkpoint": ("resume_from_checkpoint model", "train"),
    "_load_best_model": ("", "_finalize_training"),
}


def test_the_private_overrides_are_these_alone():
    private = {name for name in vars(HfTrainer) if name.startswith("_") and not name.endswith("__")}
    assert {name for name in private if hasattr(Trainer, name)} == OVERRIDDEN.keys()


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_transformers_still_has_and_calls_what_we_override(name):
    parameters, caller = OVERRIDDEN[name]
    theirs = list(inspect.signature(getattr(Trainer, name)).parameters)[1:]
    assert parameters is None or theirs == parameters.split()
    assert f"self.{name}(" in inspect.getsource(getattr(Trainer, caller))


def test_transformers_still_has_the_private_parts_that_we_use():
    assert list(inspect.signature(Trainer._get_learning_rate).parameters) == ["self"]
    assert "self._n_gpu" in inspect.getsource(TrainingArguments.n_gpu.fget)


def test_short_epochs_still_give_a_progress_line(run, policy, preferences, monkeypatch, caplog):
    """The clock moves by 20 s at each step, which is also an epoch."""
    now, take_step = [0], HfTrainer.training_step
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(HfTrainer, "training_step", lambda *args: now.insert(0, now[0] + 20) or take_step(*args))
    with caplog.at_level(logging.INFO, "prefloop"):
        run("sft", "trainer.num_train_epochs=6", model=policy, data=preferences)
    first, second = (line for line in caplog.messages if line.startswith("training:"))
    pace = r"training: 3/6, 13 s each, about 40 s left, loss \d\.\d+, [\d,]+ tokens a second, \d\.\d GiB of memory"
    assert re.fullmatch(pace, first) and second.startswith("training: 5/6")


def test_which_checkpoints_compete_for_the_best_is_part_of_the_identity(run, scorer, preferences):
    keys = ["rm", f"model={scorer}", f"data={preferences}", f"eval_data={preferences}", "remove=[]", "batch_size=2"]
    assert run(*keys, "trainer.save_steps=2").folder == run(*keys, "trainer.save_steps=4").folder
    keys += weights.trainer_keys(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2)
    every_two, every_four = (run(*keys, f"trainer.save_steps={steps}").folder for steps in (2, 4))
    assert every_two != every_four

    # An earlier release left those keys out of the identity, and so out of the folder's name.
    record = read_json(every_two / "run.json")
    former = {
        key: value
        for key, value in record["identity"].items()
        if not key.startswith(("trainer.save_", "trainer.eval_"))
    }
    write_json(every_two / "run.json", record := record | {"identity": former})
    earlier = every_two.rename(f"runs/rm-{digest(['rm', former])[:10]}")
    assert yaml.safe_load((earlier / "config.yaml").read_text())["trainer"]["save_steps"] == 2
    assert run(*keys, "trainer.save_steps=2").folder == earlier and read_json(earlier / "run.json") == record
    assert run(*keys, "trainer.save_steps=4").folder == every_four
    with pytest.raises(UserError, match=r"trainer\.save_steps: 2 there, 4 now"):
        run(*keys, "trainer.save_steps=4", out=earlier)


@pytest.mark.parametrize("job", ["ppo", "rloo", "grpo"])
def test_a_step_in_which_every_reward_fails_leaves_the_weights_as_they_are(align, job):
    """Adam's momentum would move them even if the gradient were zero."""
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=8, save_steps=1, save_total_limit=9)
    result = align(job, *keys, "seed=1", reward="None if ' 3 ' in prompt[0]['content'] else len(r)", batch_size=1)
    (failed,) = (row["step"] for row in tiny.read_rows(result.folder / "metrics.jsonl") if "reward" not in row)
    before, at, after = (result.folder / f"checkpoints/checkpoint-{failed + offset}" for offset in (-1, 0, 1))
    weights.assert_same(at, before, atol=0)
    assert weights.largest_change(weights.saved(at), weights.saved(after)) > 1e-4


@pytest.mark.parametrize("job", ["ppo", "rloo", "grpo"])
def test_prompts_are_drawn_by_their_sources_weights(run, policy, function_reward, job):
    often, seldom = (tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": name}]) for name in ("often", "seldom"))
    keys = [f"data.sources=[{{path:{often},weight:5}},{{path:{seldom}}}]", "sampling.n=2", "sampling.max_new_tokens=4"]
    rows = tiny.read_rows(run(job, *keys, *function_reward("len(r)"), model=policy).folder / "rollouts.jsonl")
    assert sorted(row["id"] for row in rows) == [0] * 10 + [1] * 2
    assert len({row["response"] for row in rows}) == 12  # Each draw has its own samples.


def test_a_run_that_began_without_its_sources_weights_says_so(rloo, monkeypatch, caplog):
    keys = [*weights.trainer_keys(max_steps=2, save_steps=1), "data.weight=3"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(on_policy, "weighted_prompts", lambda data: (distinct_prompts(data.read()), range(8)))
        weights.interrupt(rloo(*keys, out="earlier").folder, after=1)
    weights.interrupt(rloo(*keys, out="present").folder, after=1)
    rloo(*keys, out="present")
    assert "sources' weights" not in caplog.text
    rloo(*keys, out="earlier")
    assert "began without its sources' weights" in caplog.text


def test_the_tokens_seen_are_counted_across_a_resume(run, policy, preferences):
    keys = weights.trainer_keys(include_num_input_tokens_seen="all", num_train_epochs=2, save_steps=1)
    whole = run("sft", *keys, model=policy, data=preferences, out="whole").folder
    weights.interrupt(shutil.copytree(whole, "cut"), after=1)
    logged = tiny.read_rows(run("sft", *keys, model=policy, data=preferences, out="cut").folder / "metrics.jsonl")
    chats = [row["prompt"] + row["chosen"] for row in tiny.preference_rows()]
    tokens = sum(len(tiny.tokenizer().apply_chat_template(chat)["input_ids"]) for chat in chats)
    assert [(row["num_tokens"], row["num_input_tokens_seen"]) for row in logged] == [(tokens,) * 2, (2 * tokens,) * 2]


@pytest.mark.parametrize(("warmup", "warns"), [(2, False), (3, True)])
def test_a_warm_up_that_takes_most_of_the_run_is_named(run, policy, preferences, caplog, warmup, warns):
    run("sft", "trainer.max_steps=4", f"trainer.warmup_steps={warmup}", model=policy, data=preferences)
    assert ("Lower trainer.warmup_steps" in caplog.text) == warns


def test_a_dry_run_does_not_count_frozen_embeddings_as_trained(run, scorer, preferences):
    plan = run("rm", "freeze_embeddings=true", "dry_run=true", model=scorer, data=preferences).summary["plan"]
    assert plan["parameters"] - plan["trained"] == tiny.VOCABULARY * tiny.SIZES["hidden_size"]
