"""A chat template that writes the date gets that of the run's first start, wherever the run uses one."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest
import tiny
import torch
import trl

from prefloop.core.context import changed_context
from prefloop.core.files import write_json
from prefloop.core.run_folder import RunFolder
from prefloop.data.records import Group
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.models.chat.template import ChatConfig, ChatTemplate
from prefloop.rewards.interface import NothingScored

LLAMA_3_2 = (Path(trl.__file__).with_name("chat_templates") / "llama3_2.jinja").read_text(encoding="utf-8")
JOBS = {
    "policy and reward model": "pairs model={policy} sampling.n=2 sampling.max_new_tokens=4 allow_cut_off=true "
    "reward=model reward.path={scorer}",
    "implicit reward": "score reward=implicit reward.path={policy} reward.reference={policy}",
    "judge": "score reward=judge reward.judge.model={policy} reward.judge.max_new_tokens=2",
    "generative reward": "score reward=genrm reward.judge.model={policy} reward.judge.max_new_tokens=2",
}


@pytest.fixture(scope="module")
def dated_models(tmp_path_factory):
    tokenizer = tiny.tokenizer(LLAMA_3_2)
    return {
        "policy": tiny.save(tmp_path_factory.mktemp("policy"), with_tokenizer=tokenizer, max_position_embeddings=8192),
        "scorer": tiny.save(tmp_path_factory.mktemp("scorer"), with_tokenizer=tokenizer, scorer=True),
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_run_resumed_years_later_shows_its_models_the_first_date(dated_models, name):
    job, *keys = JOBS[name].format(**dated_models).split()
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Why?", "chosen": "So.", "rejected": "No."}])
    config, folder = load_recipe(job, *keys, f"data={data}", "out=out"), RunFolder(Path("out"))
    folder.path.mkdir()
    folder.start(job, config.identity())
    write_json(folder.path / "run.json", folder.record() | {"started": "2020-02-03T12:00:00+00:00"})
    tokenizer, dates = tiny.tokenizer(LLAMA_3_2), set()

    def note_dates(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            dates.update(re.findall(r"Today Date: (\d+ \w+ \d{4})", tokenizer.decode(inputs[0].flatten())))

    # A random model writes no verdict as a generative reward, but it has read its prompts by then.
    with torch.nn.modules.module.register_module_forward_pre_hook(note_dates), suppress(NothingScored):
        run_job(config)
    assert dates == {"03 Feb 2020"}


def test_a_date_that_is_passed_comes_before_the_runs(policy):
    config = ChatConfig(chat_template="{{ strftime_now('%Y') }}" + tiny.CHATML)
    group = Group(0, [{"role": "user", "content": "Why?"}])
    with changed_context(started=datetime(2020, 2, 3)):
        chats = [ChatTemplate(policy, config), ChatTemplate(policy, config, now=datetime(2001, 1, 1))]
    assert [chat.prompt_text(group)[:4] for chat in chats] == ["2020", "2001"]
