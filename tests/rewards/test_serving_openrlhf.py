"""/get_reward on requests that are built as OpenRLHF builds them: the query from tokens, the prompt as it was."""

import sys
import unicodedata
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pytest
import served
import templates
import tiny
from hypothesis import given
from hypothesis import strategies as st
from served import call
from tokenizers import normalizers

from prefloop.rewards.serving.queries import SHORTEST_OVERLAP, _overlaps

SYSTEM = {"role": "system", "content": "Be brief. The deadline is 2020-02-03, or 03 Feb 2020."}
DATED = [name for name in templates.NAMES if "strftime_now" in templates.source(name)]
DATED_FAMILIES = ["gptoss", "llama3_2", "mistral_medium_3_5_v2", "muse_glimmer", "muse_spark"]


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.fixture
def serving(monkeypatch):
    """Starts a server, and yields a function from a request to what its reward was given, or else to the refusal."""
    seen = []
    monkeypatch.setitem(sys.modules, "seen_by_the_reward", seen)
    source = "def reward(prompt, responses):\n    sys.modules['seen_by_the_reward'].append((prompt, *responses))\n"
    Path("recording.py").write_text(f"import sys\n{source}    return [1]\n")

    @contextmanager
    def serving(*keys):
        def given_to_reward(query, prompt):
            status, reply = call(f"{url}/get_reward", {"query": [query], "prompts": [prompt], "labels": [""]})
            return seen.pop() if status == 200 else (status, reply["error"])

        with served.in_thread("reward=function", "reward.target=recording.py:reward", *keys) as url:
            yield given_to_reward

    return serving


def request(tokenizer, prompt, response, kept_tokens=None):
    prompt_ids, response_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, response))
    return tokenizer.decode(prompt_ids[-(kept_tokens or 0) :] + response_ids, skip_special_tokens=False), prompt


def policy_with(normalizer):
    tokenizer = templates.tokenizer("qwen2_5")
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer, tiny.save(Path("policy"), with_tokenizer=tokenizer, vocab_size=len(tokenizer))


def test_a_prompt_that_was_cut_at_any_token_is_scored_whole(serving):
    tokenizer, folder = policy_with(normalizers.NFC())
    messages = turns("Cafe\u0301 你好?", "Yes.", "Again?", "Yes.", "Again?", "Yes.", "Again?")
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    header = len(tokenizer.encode("<|im_start|>assistant\n"))
    requests = [
        request(tokenizer, prompt, "Yes.<|im_end|>", kept) for kept in range(header, len(tokenizer.encode(prompt)) + 1)
    ]
    assert any(query.startswith("\ufffd") for query, _ in requests)  # Some cuts fall within a character.
    with serving(f"policy={folder}") as given_to_reward:
        for query, _ in requests:
            assert given_to_reward(query, prompt) == (messages, "Yes."), query


def test_a_prompt_is_found_however_the_policys_tokenizer_normalises_it(serving):
    tokenizer, folder = policy_with(normalizers.Sequence([normalizers.NFKC(), normalizers.Replace("  ", " ")]))
    messages = turns("Is the ﬁrst  cafe\u0301 open？")
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with serving(f"policy={folder}") as given_to_reward:
        for kept in (None, 30):
            assert given_to_reward(*request(tokenizer, prompt, "Yes.<|im_end|>", kept)) == (messages, "Yes.")


def test_plain_text_is_split_exactly_or_refused(serving):
    prompt = "Translate 한국어 and Vie\u0302\u0323t, and say what they mean:"
    composed = unicodedata.normalize("NFC", prompt)
    with serving() as given_to_reward:
        for start in (prompt, composed, prompt[12:], composed[12:], "<pad><s>" + prompt):
            for response in (" e\u0301", "\u0301 joins the colon", f" You said: {prompt} Well.", ""):
                assert given_to_reward(start + response, prompt) == (turns(prompt), response)
        for query, unclear in [("la " * 20, "Sing: " + "la " * 30), ("a" * 900_000, "b" + "a" * 10**6)]:
            status, error = given_to_reward(query, unclear)
            assert status == 422 and "several places" in error
        for query in ("ean: A few characters may agree by chance.", prompt[:-3] + " The prompt's end is missing."):
            status, error = given_to_reward(query, prompt)
            assert status == 422 and "neither the prompt nor its end" in error


@given(st.text("ab", max_size=8), st.text("ab", min_size=1, max_size=12), st.integers(0, 4), st.text("ab", max_size=8))
def test_the_search_for_overlaps_finds_those_that_trying_every_length_finds(start, unit, repeats, response):
    prompt, query = start + unit * 4, unit * repeats + response
    lengths = range(min(len(prompt), len(query)), SHORTEST_OVERLAP - 1, -1)
    assert list(_overlaps(prompt, query)) == [length for length in lengths if prompt[-length:] == query[:length]]


@pytest.mark.parametrize(
    "name", [name if name in DATED_FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in DATED]
)
def test_a_prompt_that_was_templated_on_another_day_is_read_back(serving, name):
    tokenizer = templates.tokenizer(name)
    with serving(f"policy={templates.save(Path('policy'), name)}") as given_to_reward:
        for day in (datetime.now(), datetime(2031, 1, 1), datetime(2024, 5, 19)):
            for messages in (turns("Is it 2021-04-05, or 05 Apr 2021?"), [SYSTEM, *turns("Hi")]):
                with patch("transformers.utils.chat_template_utils.datetime", **{"now.return_value": day}):
                    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                assert given_to_reward(prompt, prompt) == (messages, "")
                if name in DATED_FAMILIES and len(messages) == 1:
                    assert str(day.year) in prompt


def test_empty_lists_get_empty_lists(function_reward):
    with served.in_thread(*function_reward("1")) as url:
        reply = call(f"{url}/get_reward", {"query": [], "prompts": [], "labels": []})
    assert reply == (200, {"rewards": [], "scores": [], "extra_logs": {"truncated": []}})
