"""What a newcomer runs into, and the message that says what to do."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from subprocess import PIPE

import pytest
import tiny
import torch
from huggingface_hub import constants

from prefloop.core.errors import RunError, UserError
from prefloop.train.dpo import Dpo


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(403, "GatedRepo", "is gated. Ask for access"), (404, "RepoNotFound", "the hub has no such model")],
)
def test_a_model_that_the_hub_refuses(run, preferences, monkeypatch, status, code, advice):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        with pytest.raises(UserError, match=f"model: lab/model .*{advice}"):
            run("dpo", model="lab/model", data=preferences)
        hub.shutdown()


def test_no_network(run, preferences, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"the hub cannot be reached.*`hf download`"):
        run("dpo", model="lab/model", data=preferences)


def test_a_model_of_which_only_the_config_is_in_the_cache(run, policy, preferences, monkeypatch):
    cached, commit = Path("hub/models--lab--model").resolve(), "a" * 40
    (cached / "snapshots" / commit).mkdir(parents=True)
    shutil.copy(Path(policy, "config.json"), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="is not whole in the cache, and HF_HUB_OFFLINE is set"):
        run("dpo", model="lab/model", data=preferences)


@pytest.mark.parametrize(("keys", "advice"), [([], "a longer window"), (["max_length=64"], "raise max_length")])
def test_a_prompt_beyond_the_window(run, scorer, caplog, keys, advice):
    data = tiny.write_rows(Path("long.jsonl"), [{"prompt": "Why? " * 9000, "response": text} for text in "ab"])
    result = run("score", "reward=model", f"reward.path={scorer}", *(f"reward.{key}" for key in keys), data=data)
    assert result.summary["truncated"] == 2
    assert [advice in line for line in caplog.messages if "keep them whole" in line] == [True]


def test_a_listing_ends_quietly_when_its_reader_does():
    with subprocess.Popen([sys.executable, "-P", "-m", "prefloop.launch"], stdout=PIPE, stderr=PIPE) as command:
        command.stdout.close()
        assert command.stderr.read() == b""


def test_running_out_of_memory(run, policy, preferences, monkeypatch):
    monkeypatch.setattr(Dpo, "step", lambda *_: torch.empty(2**58))
    with pytest.raises(RunError, match=r"(?s)allocate.*lower micro_batch_tokens"):
        run("dpo", model=policy, data=preferences)


def test_a_models_own_code_runs_only_when_it_is_allowed(run, preferences, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    folder = Path(tiny.save("own", scorer=True))
    (folder / "own.py").write_text(
        "from transformers import AutoModel, LlamaConfig, LlamaForSequenceClassification, LlamaModel\n"
        "open('ran', 'w').close()\n"
        "class Settings(LlamaConfig):\n    model_type = 'own'\n"
        "class Scorer(LlamaForSequenceClassification):\n    config_class = Settings\n"
        "class Body(LlamaModel):\n    config_class = Settings\n"
        "AutoModel.register(Settings, Body, exist_ok=True)\n"
    )
    classes = {"AutoConfig": "own.Settings", "AutoModelForSequenceClassification": "own.Scorer"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    keys = ["score", "reward=model", "reward.path=own", f"data={preferences}"]
    with pytest.raises(UserError, match="set trust_remote_code=true"):
        run(*keys)
    assert not Path("ran").exists()
    assert run(*keys, "trust_remote_code=true").summary["failures"] == 0
    assert Path("ran").exists()


def test_a_benchmark_of_ones_own(run, function_reward):
    rows = [
        {"prompt": "A?", "chosen": ["123456", "12"], "rejected": ["123"], "gap": 2},
        {"prompt": "B?", "chosen": ["12345"], "rejected": ["1", "12"], "gap": 2},
    ]
    source = "def grade(chosen, rejected, meta):\n"
    source += "    return sum(score >= max(rejected) + meta['gap'] for score in chosen) / len(chosen)\n"
    Path("own.py").write_text(source + "def wrong(chosen, rejected, meta):\n    return 7\n")
    keys = ["bench", *function_reward("len(r)"), f"data={tiny.write_rows(Path('rows.jsonl'), rows)}"]
    result = run(*keys, "grader=own.py:grade")
    assert [item["correct"] for item in tiny.read_rows(result.folder / "items.jsonl")] == [0.5, 1]
    assert result.summary["overall"]["value"] == 0.75
    with pytest.raises(UserError, match="must return a number from 0 to 1"):
        run(*keys, "grader=own.py:wrong")


@pytest.mark.parametrize("module", ["own_rules", "lib.own_rules"])
def test_each_users_file_gets_the_modules_beside_it(run, preferences, module):
    def score(folder, value):
        file = Path(folder, *module.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"VALUE = {value}\n")
        Path(folder, "r.py").write_text(f"from {module} import VALUE\ndef r(prompt, texts): return [VALUE] * 2\n")
        return run("score", "reward=function", f"reward.target={folder}/r.py:r", data=preferences).summary["score"]

    assert [score(*case)["value"] for case in (("a", 1), ("b", 2), ("a", 30))] == [1, 2, 30]
