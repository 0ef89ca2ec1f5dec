"""Tokens are computed once, and a kept one is never stale."""

import json
import shutil
import struct
import threading
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
import tiny
import torch
import weights

from prefloop.core.caching import file_hashes
from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.data.turns import as_messages
from prefloop.models.chat import template as chat_module
from prefloop.models.chat.template import ChatConfig, ChatTemplate, Encoder
from prefloop.models.passes import TokenGroup
from prefloop.train.engine import token_cache, tokenised
from prefloop.train.engine.tokenised import tokenise

FOLDER = Path(".cache/tokens-v1")
DATED = "{{ strftime_now('%d %B') }}{{ mood }}{{ tools | tojson }}{{ pad_token }}" + tiny.CHATML
GROUPS = [
    Group(index, [{"role": "user", "content": f"Is item {index // 2} ready?" * 9}], [f"yes {index}", "no"])
    for index in range(12)
]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(tokenised, "CHUNK_CHARACTERS", 2000)


@pytest.fixture
def encoded(monkeypatch):
    """Gains the id of each row that is tokenised for training."""
    stock, seen = Encoder.quietly, []
    monkeypatch.setattr(Encoder, "quietly", lambda self, group: seen.append(group.id) or stock(self, group))
    return seen


def whole(tokens):
    return [torch.cat([tokens.prompt, response]).tolist() for response in tokens.responses]


def assert_right(chat, groups=GROUPS):
    found = tokenise("data", groups, chat.for_scorer)
    assert [(row.id, row.index) for row in found] == [(group.id, index) for index, group in enumerate(groups)]
    for row, group in zip(found, groups, strict=True):
        conversations = [group.prompt + as_messages(response) for response in group.responses]
        assert whole(row.tokens) == chat.tokenizer.apply_chat_template(conversations)["input_ids"]


def test_threads_tokenise_each_row_once_and_a_second_start_none(policy, encoded, monkeypatch):
    monkeypatch.setattr(tokenised, "_threads", lambda: 2)
    both_at_work, stock = threading.Barrier(2, timeout=60), Encoder.quietly

    def meeting(self, group):
        if group.id in (0, 3):  # The first rows of two chunks.
            both_at_work.wait()
        return stock(self, group)

    monkeypatch.setattr(Encoder, "quietly", meeting)
    for _ in range(2):
        assert_right(ChatTemplate(policy))
        assert sorted(encoded) == list(range(12))


def dated(model, day=1, template=DATED, mood="calm", **keys):
    config = ChatConfig(chat_template=template, chat_template_kwargs={"mood": mood})
    return ChatTemplate(model, config, now=datetime(2030, 1, day), **keys)


def other_merges(model):
    file = Path(shutil.copytree(model, "other"), "tokenizer.json")
    settings = json.loads(file.read_text())
    settings["model"]["merges"] = []
    file.write_text(json.dumps(settings))
    return dated("other")


def other_pad_token(model):
    chat = dated(model)
    chat.tokenizer.pad_token = "<|im_start|>"
    return chat


CHANGES = {
    "tokenizer": lambda model: other_merges(model).for_scorer,
    "special token": lambda model: other_pad_token(model).for_scorer,
    "template": lambda model: dated(model, template=f"Hello{DATED}").for_scorer,
    "variable": lambda model: dated(model, mood="wild").for_scorer,
    "date": lambda model: dated(model, day=2).for_scorer,
    "limit": lambda model: dated(model, max_length=100).for_scorer,
    "kind": lambda model: dated(model).for_prompts(10),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kept_tokens_are_not_used_after_a_change(policy, change):
    before, encode = tokenise("data", GROUPS, dated(policy).for_scorer), CHANGES[change](policy)
    after = [whole(row.tokens) for row in tokenise("data", GROUPS, encode)]
    assert after == [whole(encode(group)) for group in GROUPS] != [whole(row.tokens) for row in before]


def test_room_for_new_tokens_the_libraries_and_the_code_are_part_of_the_key(policy, monkeypatch):
    chat = ChatTemplate(policy)
    encoders = [chat.for_prompts(10), chat.for_prompts(11), chat.for_policy, chat.for_scorer]
    keys = [encoder.fingerprint() for encoder in [*encoders, replace(chat.for_scorer, code=(tokenise,))]]
    monkeypatch.setattr(chat_module, "LIBRARIES", ("torch",))
    assert len({*keys, chat.for_scorer.fingerprint()}) == 6


def test_an_edited_row_and_the_order_of_a_tools_keys_are_seen(policy, encoded):
    for last in ({"responses": ["so", "no"]}, {"tools": [{"a": 1, "b": 2}]}, {"tools": [{"b": 2, "a": 1}]}):
        groups, encode = [*GROUPS[:-1], replace(GROUPS[-1], **last)], dated(policy).for_scorer
        assert whole(tokenise("data", groups, encode)[-1].tokens) == whole(encode(groups[-1]))
    assert (encoded.count(0), encoded.count(11)) == (1, 3)


def test_the_date_counts_only_for_a_template_that_writes_it(policy, encoded):
    for day in (1, 2):
        assert_right(dated(policy, day, tiny.CHATML))
    assert len(encoded) == 12


def test_nothing_is_kept_of_a_template_that_reads_the_clock_in_an_unknown_way(policy):
    assert_right(dated(policy, template="{% set form = '%Y' %}{{ strftime_now(form) }}" + tiny.CHATML))
    assert not FOLDER.exists()


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped"])
def test_a_damaged_file_is_tokenised_again_and_mended(policy, encoded, damage):
    assert_right(chat := ChatTemplate(policy))
    file, other = sorted(FOLDER.iterdir())[:2]
    good = file.read_bytes()
    flipped = good[:-4] + bytes([good[-4] ^ 1]) + good[-3:]
    file.write_bytes({"cut": good[:-8], "empty": b"", "flipped": flipped, "swapped": other.read_bytes()}[damage])
    assert_right(chat)
    assert (len(encoded), file.read_bytes()) == (12 + 3, good)


def test_a_cache_that_cannot_be_written_costs_one_warning(policy, monkeypatch, caplog):
    monkeypatch.setattr(tokenised, "_threads", lambda: 1)
    Path(".cache").write_text("a file")
    assert_right(ChatTemplate(policy))
    assert caplog.text.count("PREFLOOP_CACHE") == 1


def test_rows_beyond_the_folders_size_do_not_push_out_the_first(policy, encoded, monkeypatch):
    monkeypatch.setattr(tokenised, "_threads", lambda: 1)
    monkeypatch.setattr(token_cache, "FOLDER_BYTES", 4000)
    for _ in range(2):
        assert_right(ChatTemplate(policy))
    assert 0 < sum(file.stat().st_size for file in FOLDER.iterdir()) <= 4000
    assert (encoded.count(0), encoded.count(11)) == (1, 2)


def test_the_first_bad_row_is_named_and_earlier_chunks_are_kept(policy, encoded):
    refusing = "{% if 'item 4' in messages[0].content %}{{ raise_exception('no') }}{% endif %}" + tiny.CHATML
    for _ in range(2):
        with pytest.raises(UserError, match="row 8: the chat template"):
            tokenise("data", GROUPS, dated(policy, template=refusing).for_scorer)
    assert encoded.count(0) == 1


def test_the_format_of_version_1():
    prompt = torch.tensor([7, 8])
    masked = TokenGroup(
        prompt, [torch.tensor([5]), torch.tensor([6, 4])], False, [None, torch.tensor([False, True])], [2]
    )
    groups = [masked, TokenGroup(prompt, [], truncated=True)]
    chunk = struct.pack("<16i", *[0, 2, 1, 2, 1, 2, 2, 7, 8, 5, -7, 4], *[1, 0, 0, -1])
    assert token_cache.pack(groups) == chunk
    first, second = (rest.after(ids) for ids, rest in token_cache.unpacked(chunk))
    assert [ids.tolist() for ids in (first.prompt, *first.responses, second.prompt)] == [[7, 8], [5], [6, 4], [7, 8]]
    assert (first.masks[0], first.masks[1].tolist(), first.branch_counts) == (None, [False, True], [2])
    assert (first.truncated, second.truncated, second.responses) == (False, True, [])


@pytest.mark.parametrize("job", ["rm", "dpo", "sft"])
def test_a_resumed_run_tokenises_nothing_and_warns_and_counts_alike(run, policy, preferences, encoded, caplog, job):
    keys = [f"model={policy}", f"data={preferences}", "max_length=44", "batch_size=4", "trainer.save_steps=1"]
    first = run(job, *keys, out="first")
    assert sorted(encoded) == list(range(8))
    weights.interrupt(shutil.copytree("first", "second"), after=1)
    second = run(job, *keys, out="second")
    weights.assert_same("second", "first")
    assert len(encoded) == 8
    assert 0 < second.summary["truncated"] == first.summary["truncated"] < 8
    warning, again = (record.message for record in caplog.records if "is past the 44 tokens" in record.message)
    assert warning == again


def test_a_dry_run_keeps_neither_tokens_nor_hashes(run, policy, preferences, monkeypatch):
    monkeypatch.setattr(file_hashes, "LARGE_BYTES", 0)
    monkeypatch.setattr(file_hashes, "SETTLING_SECONDS", 0)
    model = shutil.copytree(policy, "model")
    assert run("rm", model=model, data=preferences, dry_run=True).summary["plan"]["groups"] == 8
    assert list(Path().iterdir()) == [Path("model")]
