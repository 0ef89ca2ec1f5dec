"""`inspect model=…` and the row that a training job logs."""

import io
import logging
import re
import shutil
import unicodedata
from contextlib import redirect_stdout

import pytest
import templates
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefloop.core.errors import UserError
from prefloop.core.files import read_jsonl
from prefloop.eval.inspection import JOB
from prefloop.launch.cli.terminal import print_result
from prefloop.launch.recipes import load_recipe
from prefloop.models.chat.display import Display, as_lines
from prefloop.models.passes import TokenGroup

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]}
PLAIN = {"prompt": "Red fruit?", "chosen": "Cherry.", "rejected": "Leek."}
THINKING = PLAIN | {"chosen": [{"role": "assistant", "content": "Cherry.", "reasoning_content": "Not a leek."}]}
WITH_TOOLS = PLAIN | {
    "chosen": [CALL, {"role": "tool", "content": "14:05"}, {"role": "assistant", "content": "At two."}],
    "tools": TOOLS,
}
HOSTILE = "\x1b[2J\r\x9b\u202e<script>document.title='ran'</script>\n  trained > no"


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def text_of(part, trained=None):
    stretches = [stretch for stretch in part["stretches"] if trained in (None, stretch["trained"])]
    return "".join(piece["text"] for stretch in stretches for piece in stretch["pieces"])


def trained_texts(row):
    return [text_of(part, trained=True) for part in row["parts"][1:]]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return templates.save(tmp_path_factory.mktemp("qwen"), "qwen3", max_position_embeddings=2048)


@pytest.fixture
def inspected(run, tmp_path):
    def inspected(rows, **keys):
        result = run("inspect", data=tiny.write_rows(tmp_path / "rows.jsonl", rows), **keys)
        return result, read_jsonl(result.folder / "shown_rows.jsonl")

    return inspected


def test_rows_that_differ_are_shown_with_only_the_assistants_tokens_marked(inspected, qwen):
    long, turns = PLAIN | {"prompt": "x" * 900}, PLAIN | {"prompt": chat(*"abcde")["messages"]}
    _, shown = inspected([PLAIN, PLAIN, long, WITH_TOOLS, THINKING, turns, THINKING], model=qwen)
    reasons = {"the first": 0, "with reasoning": 4, "with tools": 3, "with the most turns": 5, "the longest": 2}
    assert {row["why"]: row["id"] for row in shown} == reasons
    assert text_of(shown[1]["parts"][0]) == "<|im_start|>user\nRed fruit?<|im_end|>\n<|im_start|>assistant\n"
    assert trained_texts(shown[1])[0] == "<think>\nNot a leek.\n</think>\n\nCherry.<|im_end|>\n"
    trained = "".join(trained_texts(shown[2]))
    assert "<tool_call>" in trained and "At two." in trained and "14:05" not in trained
    assert "14:05" in "".join(map(text_of, shown[2]["parts"]))


def test_turns_reasoning_and_the_chat_keys_change_what_is_shown(inspected, qwen, policy):
    rows = [chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")]
    first, second = (f"<think>\nR{turn}\n</think>\n\nA{turn}<|im_end|>\n" for turn in (1, 2))
    assert trained_texts(inspected(rows, model=qwen)[1][0]) == [second]
    (row,) = inspected(rows, model=qwen, turns="all")[1]
    assert trained_texts(row) == [first, second] and "branch 2 of 2" in row["parts"][2]["title"]
    assert text_of(row["parts"][2], trained=False).startswith("A1<|im_end|>")
    (row,) = inspected(rows, model=policy, reasoning=False)[1]
    assert trained_texts(row) == ["A2<|im_end|>\n"] and "reasoning is left out" in row["notes"][0]
    assert "<|im_start|>" not in text_of(inspected(rows, model=policy, chat_template="plain")[1][0]["parts"][0])


@pytest.mark.parametrize(
    ("row", "trained", "note"),
    [
        ({"prompt": "Q"}, [], ""),
        ({"prompt": "Q", "answer": ["4", "four"]}, [], ""),
        ({"prompt": "Q", "answer": "4"}, ["4<|im_end|>\n"], ""),
        ({"prompt": "Q", "completion": "No.", "label": False}, [], "disliked"),
        (PLAIN | {"strength": 0}, [], "a tie"),
        (PLAIN | {"prompt": "word " * 99}, ["Cherry.<|im_end|>\n", "Leek.<|im_end|>\n"], "shortened to 99 tokens"),
    ],
)
def test_a_row_is_shown_as_training_takes_it(inspected, policy, row, trained, note):
    result, (shown,) = inspected([row], model=policy, max_length=99)
    assert trained_texts(shown) == trained and note in " ".join(shown["notes"])
    assert result.summary["refused"]["by"] == {"policy": 0, "reward model": 0}


def test_a_reward_model_and_a_bare_backbone_have_nothing_marked(inspected, scorer, tmp_path):
    backbone = tiny.save(tmp_path / "backbone", with_tokenizer=tiny.tokenizer(None))
    for model in (scorer, backbone):
        result, (row,) = inspected([THINKING], model=model)
        assert result.summary["refused"]["by"] == {"reward model": 0} and trained_texts(row) == ["", ""]
        assert "Cherry." in text_of(row["parts"][1]) and "Not a leek" not in str(row)


def test_refused_rows_are_counted_and_shown_and_training_agrees(inspected, run, policy, tmp_path):
    (tmp_path / "bare.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    keys = {"model": policy, "chat_template": "bare.jinja"}
    result, shown = inspected([PLAIN, THINKING, WITH_TOOLS], **keys)
    assert result.summary["refused"] == {"checked": 3, "by": {"policy": 2, "reward model": 1}}
    assert "would refuse 2 for a policy and 1 for a reward model" in result.summary["findings"][0]
    tokens = result.summary["tokens"]
    assert (tokens["unmeasured"], tokens["languages"]["und"]["mean"]["n"]) == (1, 2)
    refused = read_jsonl(result.folder / "refused.jsonl")
    assert [(row["row"], row["by"]) for row in refused] == [(1, "policy"), (2, "policy"), (2, "reward model")]
    for job, row in (("dpo", shown[1]), ("rm", shown[-1])):
        with pytest.raises(UserError, match=re.escape(row["refusal"])):
            run(job, data="rows.jsonl", **keys)


def test_a_policys_lengths_hold_the_reasoning_that_it_learns(inspected, policy):
    rows = [{"prompt": "Q", "response": f"<think>{'r' * 500}</think>A"}]
    over = []
    for keys in ({}, {"reasoning": False}):
        tokens = inspected(rows, model=policy, max_length=200, **keys)[0].summary["tokens"]
        over.append(tokens["languages"]["und"]["over_limit"]["value"])
    assert over == [1, 0]


def test_the_chat_keys_need_a_model_and_leave_older_runs_their_identity(policy, preferences):
    with pytest.raises(UserError, match="`turns` needs `model`"):
        load_recipe("inspect", f"data={preferences}", "turns=all")
    identity = load_recipe("inspect", f"data={preferences}", f"model={policy}").identity()
    assert {key.partition(".")[0] for key in identity} == {"data", "model"}


BYTES = tiny.tokenizer()  # It has one token for each byte of the characters below.


@given(st.text("7é語🙂", min_size=1, max_size=60), st.integers(1, 9))
def test_elision_keeps_characters_whole_and_counts_what_it_leaves_out(text, kept):
    ids = torch.tensor(BYTES.encode(text, add_special_tokens=False))
    (part,) = Display(BYTES, kept).parts(TokenGroup(ids, []), trains=True)
    if gap := re.fullmatch(r"(.*)\[\.\.\. (\d+) tokens left out \.\.\.\](.*)", text_of(part)):
        assert text.startswith(gap[1]) and text.endswith(gap[3])
        assert len((gap[1] + gap[3]).encode()) + int(gap[2]) == len(text.encode())
    else:
        assert text_of(part) == text and len(ids) < 40


def test_a_stretch_keeps_the_space_that_sentencepiece_drops_at_a_start():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    display = Display(PreTrainedTokenizerFast(tokenizer_object=backend), 9)
    parts = display.parts(TokenGroup(torch.tensor([0]), [torch.tensor([1])]), trains=True)
    assert list(as_lines(parts))[-1] == "  trained >  cat"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_rows_text_cannot_act_on_the_terminal_or_imitate_the_mark(inspected, policy, encoding):
    result, _ = inspected([PLAIN | {"id": HOSTILE, "prompt": f"語{HOSTILE}"}], model=policy)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as stream:
        print_result(JOB, result.summary, result.folder)
    printed = stream.buffer.getvalue().decode(encoding)
    assert {character for character in printed if unicodedata.category(character) in ("Cc", "Cf")} == {"\n"}
    assert re.findall(r"^  trained > (.*)", printed, re.MULTILINE) == [r"Cherry.<|im_end|>\n", r"Leek.<|im_end|>\n"]
    assert ("語" if encoding == "utf-8" else r"\u8a9e") + r"\x1b[2J\r\x9b\u202e" in printed


def test_the_page_shows_text_as_text_and_a_token_in_order_beside_arabic(inspected, qwen):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    result, _ = inspected([{"prompt": HOSTILE, "response": "باريس هي العاصمة."}], model=qwen)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.goto((result.folder.resolve() / "report.html").as_uri())
        assert page.locator("script").count() == 0
        assert r"\x1b[2J\r\x9b\u202e<script>" in page.locator(".decoded").first.text_content()
        trained = page.locator(".trained .decoded")
        assert trained.text_content() == "<think>\n\n</think>\n\nباريس هي العاصمة.<|im_end|>\n"
        # The Arabic line starts at the right, so its end of turn is to the right of the other lines' tokens.
        think, *_, end = (token.bounding_box() for token in trained.locator("bdi[dir=ltr]").all())
        assert end["x"] > think["x"] + 300


@pytest.mark.parametrize(
    ("job", "trained"), [("sft", ["Cherry."]), ("dpo", ["Cherry.", "Leek."]), ("rm", []), ("genrm", []), ("grpo", [])]
)
def test_a_training_job_logs_one_row(run, tmp_path, caplog, monkeypatch, function_reward, job, trained):
    def stop(*_, **__):
        raise UserError("no need to train")

    monkeypatch.setattr("prefloop.train.engine.hf_trainer.HfTrainer.train", stop)
    model = tiny.save(tmp_path / "model", max_position_embeddings=8192)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [PLAIN | {"prompt": "Fruit?\x1b\n"}])
    keys = {"genrm": ["warm_start.enabled=false"], "grpo": function_reward("len(r)")}.get(job, [])
    with caplog.at_level(logging.INFO, "prefloop"), pytest.raises(UserError, match="no need"):
        run(job, *keys, model=model, data=rows)
    (logged,) = (message for message in caplog.messages if message.startswith("Row 0, as the model gets it"))
    assert re.findall(r"^  trained > (.*)<\|im_end\|>", logged, re.MULTILINE) == trained
    assert len(logged.splitlines()) == 3 + 2 * {"sft": 1, "dpo": 2, "rm": 2}.get(job, 0)
    assert "\x1b" not in logged and r"<|im_start|>assistant\n" in logged
