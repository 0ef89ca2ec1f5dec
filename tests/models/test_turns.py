"""Reasoning, tools and several turns under real templates: what is trained or refused, and how samples read."""

import logging
from dataclasses import replace
from functools import cache

import pytest
import templates
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.data.turns import Turn, as_text
from prefloop.models.chat.template import ChatConfig, ChatTemplate
from prefloop.models.loading.locations import ModelMetadata

REASONED = "<think>\nSix sevens.\n</think>\n\n42"
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide table", "parameters": PARAMETERS}}]
# As in Mistral Nemo's, the system prompt is written only where a user's message is the last.
SYSTEM_WITH_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def group(*responses, before=(), **fields):
    return Group("row-1", [*before, said("user", "Why?")], responses, **fields)


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    @cache
    def folder(name):
        return templates.save(tmp_path_factory.mktemp(name), name)

    @cache
    def make(name, scorer=False, reasoning=None, **variables):
        config = ChatConfig(chat_template_kwargs=variables, stop_tokens=templates.stop_tokens(name))
        return ChatTemplate(folder(name), config, scorer=scorer, reasoning=reasoning)

    return make


def trained(chat, example, encoder="for_policy"):
    return [text for _, text in templates.runs(chat, getattr(chat, encoder)(example))]


@pytest.mark.parametrize(
    ("name", "reasoned", "plain"),
    [
        ("qwen3", f"{REASONED}<|im_end|>\n", "<think>\n\n</think>\n\nNo.<|im_end|>\n"),
        ("qwen3_5_think", "Six sevens.\n</think>\n\n42<|im_end|>\n", "\n</think>\n\nNo.<|im_end|>\n"),
        (
            "deepseek_r1_distill",
            "Six sevens.\n</think>\n\n42<｜end▁of▁sentence｜>",
            "\n</think>\n\nNo.<｜end▁of▁sentence｜>",
        ),
        ("glm5", "Six sevens.</think>42<|user|>", "</think>No.<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Six sevens.<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
            "<|channel|>final<|message|>No.<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_as_the_model_writes_it_however_the_row_has_it(chat_of, name, reasoned, plain):
    in_fields = [[said("assistant", "42", **{field: "Six sevens."})] for field in ("reasoning_content", "thinking")]
    example = group(REASONED, REASONED.removeprefix("<think>\n"), *in_fields, "No.")
    assert trained(chat_of(name), example) == [reasoned] * 4 + [plain]
    assert trained(chat_of(name, reasoning=False), example) == [plain.replace("No.", "42")] * 4 + [plain]


@pytest.mark.parametrize(
    ("name", "variables", "switch"),
    [
        ("qwen3", {"enable_thinking": False}, "enable_thinking"),
        ("qwen3_5_nothink", {}, "enable_thinking"),
        ("gemma4_v9", {}, "enable_thinking"),
        ("deepseekv3_v5", {}, "thinking"),
    ],
)
def test_reasoning_is_refused_where_thinking_is_off(chat_of, name, variables, switch):
    with pytest.raises(UserError, match=f"row row-1: .* Set chat_template_kwargs.{switch}=true.* reasoning=false"):
        chat_of(name, **variables).for_policy(group(REASONED))
    assert trained(chat_of(name, reasoning=False, **variables), group(REASONED))[0].startswith("42<")


def test_a_template_without_reasoning_keeps_a_think_block_as_text_and_refuses_a_field(chat_of):
    chat = chat_of("llama3")
    assert trained(chat, group(REASONED)) == [f"{REASONED}<|eot_id|>"]
    with pytest.raises(UserError, match="has no place for reasoning"):
        chat.for_policy(group([said("assistant", "42", thinking="Hmm.")]))
    earlier = [said("user", "Hi"), said("assistant", "Hello", thinking="Never seen again.")]
    assert trained(chat, group("42", before=earlier)) == ["42<|eot_id|>"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_an_answer_that_quotes_think_tags_stays_whole(chat_of, name):
    chat, quoting = chat_of(name), "Put it between <think> and </think>."
    for response in (quoting, f"<think>\nEasy.\n</think>\n\n{quoting}"):
        tokens = chat.for_policy(group(response))
        assert quoting in chat.tokenizer.decode(tokens.responses[0])
        assert tokens.responses[0].tolist().count(chat.tokenizer.convert_tokens_to_ids("</think>")) == 1


@pytest.mark.parametrize("text", ["Close it with </think> and go on.", "It ends at `</think>`.", "Or (</think>)"])
def test_a_closing_tag_within_a_sentence_ends_no_reasoning(chat_of, text):
    assert as_text(text) == text
    assert trained(chat_of("qwen3"), group(text)) == [f"<think>\n\n</think>\n\n{text}<|im_end|>\n"]


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHATML.replace("m.content", "m.content.split('</thought>')[-1]"),
        tiny.CHATML.replace("{% endfor %}", "{% endfor %}{% if tools %}Now use {{ tools | tojson }}.{% endif %}"),
    ],
    ids=["cuts at a mark of its own", "adds instructions after the last message"],
)
def test_an_answer_is_trained_whole_under_a_template_that(policy, template):
    chat, text = ChatTemplate(policy, ChatConfig(chat_template=template)), "Six sevens.\n</thought>\n\n42"
    assert trained(chat, group(text, tools=TOOLS if "tools" in template else None)) == [f"{text}<|im_end|>\n"]


@pytest.mark.parametrize("end", ["{{ eos_token }}", ""])
def test_a_turn_gets_its_stop_token_from_a_tokenizer_that_finds_it_only_after_a_space(tmp_path, end):
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}")
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.add_special_tokens({"eos_token": AddedToken("</s>", normalized=True, special=True)})
    chat = ChatTemplate(tiny.save(tmp_path, with_tokenizer=tokenizer, vocab_size=len(tokenizer)))
    assert tokenizer.eos_token_id not in chat.encode("So.</s>"), "this tokenizer must spell the token out"
    ids = chat.for_policy(group("So.")).responses[0]
    assert (tokenizer.decode(ids[:-1]), ids[-1]) == ("So.", tokenizer.eos_token_id)


def test_think_tags_that_are_special_tokens_are_written_and_read_as_tokens(tmp_path):
    tokenizer = tiny.tokenizer(extra_special_tokens=["<think>", "</think>"])
    chat = ChatTemplate(tiny.save(tmp_path, with_tokenizer=tokenizer, vocab_size=len(tokenizer)))
    ids = chat.for_implicit_reward(group(REASONED)).responses[0]
    assert ids.tolist() == tokenizer(f"{REASONED}<|im_end|>")["input_ids"]
    assert chat.decode(ids) == (REASONED, True)


TOOL_LOOP = [said("assistant", "", tool_calls=[CALL]), said("tool", "high 14:05; " * 20), said("assistant", "At two.")]


def test_a_tool_result_within_a_response_is_read_and_not_trained(chat_of):
    chat = chat_of("qwen2_5")
    tokens = chat.for_policy(group(TOOL_LOOP, "At noon.", tools=TOOLS))
    whole = chat.tokenizer.apply_chat_template([*group().prompt, *TOOL_LOOP], tools=TOOLS)["input_ids"]
    assert [*tokens.prompt.tolist(), *tokens.responses[0].tolist()] == whole
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>\n'
    assert [text for _, text in templates.runs(chat, tokens)] == [call, "At two.<|im_end|>\n", "At noon.<|im_end|>\n"]
    assert trained(chat, group(TOOL_LOOP, tools=TOOLS), "for_implicit_reward") == [call[:-1], "At two.<|im_end|>"]


def test_turns_that_a_template_rewrites_are_branches_of_one_reply_after_the_shared_start(chat_of):
    chat, document = chat_of("qwen3", enable_thinking=False), "A long document. " * 30
    example = Group(0, [said("user", document)], [TOOL_LOOP, "At noon."], tools=TOOLS)
    tokens = chat.for_policy(example)
    assert (tokens.branch_counts, tokens.reply_count()) == ([2, 1], 2)
    assert document in chat.tokenizer.decode(tokens.prompt)
    settings = {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": True, "tokenize": False}
    prompts = [chat.tokenizer.apply_chat_template([*example.prompt, *TOOL_LOOP[:n]], **settings) for n in (0, 2, 0)]
    assert [before for before, _ in templates.runs(chat, tokens)] == prompts


@pytest.mark.parametrize(("name", "branches"), [("qwen3_5_think", 3), ("gptoss", 3), ("qwen3_8", 1), ("phi3", 1)])
def test_every_turn_is_learnt_with_its_reasoning_also_where_later_prompts_drop_it(chat_of, name, branches):
    chat, turns = chat_of(name), []
    for number in range(3):
        turns += [said("user", f"Q{number}"), said("assistant", f"<think>\nR{number}\n</think>\n\nA{number}")]
    tokens = chat.for_all_turns(Group(0, turns[:-1], [turns[-1:]]))
    runs = templates.runs(chat, tokens)
    assert len(tokens.responses) == branches
    assert [[f"{part}{n}" in text for part in "RA"] for n, (_, text) in enumerate(runs)] == [[True, True]] * 3
    assert ("R0" in runs[2][0], "A0" in runs[2][0]) == (branches == 1, True)
    answers_alone = trained(chat_of(name, reasoning=False), Group(0, turns[:-1], [turns[-1:]]), "for_all_turns")
    assert [[f"{part}{n}" in text for part in "RA"] for n, text in enumerate(answers_alone)] == [[False, True]] * 3


def test_a_long_chat_loses_its_oldest_turns_before_each_turn_is_rendered(policy, monkeypatch):
    chat, rendered = ChatTemplate(policy, max_length=200), []
    stock = chat.tokenizer.apply_chat_template
    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", lambda m, **k: rendered.append(len(m)) or stock(m, **k))
    turns = [said(role, f"{role} {number}") for number in range(300) for role in ("user", "assistant")]
    tokens = chat.for_all_turns(Group(0, turns[:-1], [turns[-1:]]))
    learnt = [text for _, text in templates.runs(chat, tokens)]
    assert tokens.truncated and 150 < tokens.longest() <= 200
    assert learnt == [f"assistant {number}<|im_end|>\n" for number in range(300 - len(learnt), 300)]
    assert sum(rendered) < 6 * len(turns)


def test_a_turn_of_weight_0_and_a_greeting_are_not_learnt(chat_of):
    before = [said("assistant", "Hello"), said("user", "A"), said("assistant", "Wrong", weight=0)]
    before += [said("user", "B"), said("assistant", "Right")]
    assert trained(chat_of("llama3"), group("So.", before=before), "for_all_turns") == [
        "Right<|eot_id|>",
        "So.<|eot_id|>",
    ]


def test_a_system_prompt_that_shows_only_before_the_last_question_serves_a_policy_and_no_scorer(policy):
    chat = ChatTemplate(policy, ChatConfig(chat_template=SYSTEM_WITH_LAST_QUESTION))
    example = group("So.", before=[said("system", "Be brief.")])
    assert templates.runs(chat, chat.for_policy(example)) == [("[INST]Be brief. Why?[/INST]", "So.<|im_end|>")]
    with pytest.raises(UserError, match=r"row row-1: .* leaves out message 1 \(system\). Set chat_template"):
        chat.for_scorer(example)


@pytest.mark.parametrize(
    ("name", "example", "lost"),
    [
        ("gptoss", group([said("assistant", "", tool_calls=[CALL, CALL])], tools=TOOLS), "tool call 2 of message 2"),
        ("llama3_1", group([said("assistant", "One moment.", tool_calls=[CALL])]), r"message 2 \(assistant\)"),
        ("qwen2_5", group("So.", before=[said("developer", "a")]), r"message 1 \(developer\)"),
        ("deepseek_r1_distill", group("So.", before=[said("system", "a")] * 2), r"message 1 \(system\)"),
        ("gemma3", group("So.", tools=TOOLS), "tool 1 of `tools`"),
    ],
)
def test_whatever_a_template_leaves_out_is_named(chat_of, name, example, lost):
    for encode in (chat_of(name).for_policy, chat_of(name).for_scorer):
        with pytest.raises(UserError, match=f"row row-1: .* leaves out {lost}. Set chat_template"):
            encode(example)


def test_gpt_oss_may_forget_what_it_said_beside_a_call_once_it_has_answered(chat_of):
    loop = [TOOL_LOOP[0] | {"content": "One moment."}, *TOOL_LOOP[1:]]
    example = group("So.", before=[said("user", "Tide?"), *loop], tools=TOOLS)
    runs = templates.runs(chat_of("gptoss"), chat_of("gptoss").for_all_turns(example))
    assert "One moment." in runs[0][1] and "One moment." not in runs[2][0]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3"])
def test_a_scorer_reads_reasoning_only_if_asked(chat_of, name):
    example = group(REASONED, [said("assistant", "42", thinking="Six sevens.")], "42")
    plain, asked = chat_of(name, scorer=True), chat_of(name, scorer=True, reasoning=True)
    assert len({tuple(ids.tolist()) for ids in plain.for_scorer(example).responses}) == 1
    texts = [asked.tokenizer.decode(ids) for ids in asked.for_scorer(example).responses]
    assert texts[0] == texts[1] and ["Six sevens." in text for text in texts] == [True, True, False]


def test_a_scorer_whose_template_strips_reasoning_cannot_be_asked_to_read_it(chat_of):
    with pytest.raises(UserError, match="leaves out the response's reasoning"):
        chat_of("deepseek_r1_distill", scorer=True, reasoning=True).for_scorer(group(REASONED))


def test_a_teams_own_token_is_kept_if_named_and_warned_of_if_not(tmp_path, caplog):
    tokenizer = tiny.tokenizer(extra_special_tokens=["<|verdict|>"])
    folder = tiny.save(tmp_path / "model", with_tokenizer=tokenizer, vocab_size=len(tokenizer))
    token, example = tokenizer.convert_tokens_to_ids("<|verdict|>"), group("<|verdict|>yes<|im_start|>")
    with caplog.at_level(logging.WARNING):
        assert token not in ChatTemplate(folder).for_policy(example).responses[0]
    assert "<|verdict|> is spelt out as text" in caplog.text and "keep_tokens" in caplog.text
    ChatTemplate(folder, ChatConfig(keep_tokens=["<|verdict|>"])).save(tmp_path / "model", ModelMetadata())
    saved = ChatTemplate(folder)
    ids = saved.for_implicit_reward(example).responses[0]
    assert ids[0] == token and tokenizer.convert_tokens_to_ids("<|im_start|>") not in ids
    assert saved.decode(ids) == (example.responses[0], True)


THINKERS = ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm5", "nemotron_3_nano", "olmo3_think", "llama3"]
THINKERS += ["gptoss", "gemma4", "gemma4_v10", "mistral_large_4", "inkling", "muse_spark"]


@pytest.mark.parametrize("name", THINKERS)
def test_what_a_model_writes_is_read_back_as_its_turn_and_a_cut_off_thought_is_no_answer(chat_of, name):
    chat = chat_of(name, enable_thinking=True)
    tokens = chat.for_implicit_reward(group(REASONED, "No."))
    assert chat.stop_ids.isdisjoint(tokens.responses[0][:-1].tolist())
    (reasoned, ended), (plain, _) = (chat.decode(ids, tokens.prompt) for ids in tokens.responses)
    assert ended and Turn.of(said("assistant", reasoned)) == Turn("42", "Six sevens.")
    assert Turn.of(said("assistant", plain)) == Turn("No.")
    whole = tokens.responses[0]
    length = next(n for n in range(len(whole)) if chat.tokenizer.decode(whole[:n]).endswith("Six"))
    cut_off, ended = chat.decode(whole[:length], tokens.prompt)
    assert not ended and Turn.of(said("assistant", cut_off)) == Turn("", "Six") and "</think>" not in cut_off


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm5", "gptoss", "gemma4_v10", "llama3_1"])
def test_a_sampled_tool_call_is_read_as_one_also_by_a_model_that_we_saved(chat_of, tmp_path, name):
    thought = {} if name in ("qwen2_5", "llama3_1") else {"reasoning_content": "Look it up."}
    response = [said("assistant", "", **thought, tool_calls=[CALL])]
    folder = templates.save(tmp_path, name)
    chat_of(name, enable_thinking=True).save(tmp_path, ModelMetadata())
    chat = ChatTemplate(folder)
    tokens = chat.for_implicit_reward(group(response, tools=TOOLS))
    assert chat.decode(tokens.responses[0], tokens.prompt, TOOLS) == (response, True)


def test_a_broken_tool_call_stays_in_the_answer_without_the_reasoning(chat_of):
    chat = chat_of("gptoss")
    text = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant to=functions.tide<|channel|>commentary json"
    response, _ = chat.decode(chat.encode(text + '<|message|>{"port": <|call|>'), tools=TOOLS)
    assert '{"port":' in as_text(response) and "Hmm." not in as_text(response)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "mistral_large_4"])
@given(data=st.data())
def test_any_sampled_ids_are_trained_as_they_are(chat_of, name, data):
    chat = chat_of(name)
    ordinary = st.integers(3, len(chat.tokenizer) - 1).filter(lambda token: token not in chat.stop_ids)
    marks = st.integers(tiny.VOCABULARY, len(chat.tokenizer) - 1).filter(lambda token: token not in chat.stop_ids)
    ids = [*data.draw(st.lists(ordinary | marks, max_size=12)), data.draw(st.sampled_from(sorted(chat.stop_ids)))]
    response, _ = chat.decode(torch.tensor(ids), chat.for_sampling(group(), 20).prompt)
    assert chat.for_policy(group(response, sampled_ids=[ids])).responses[0].tolist() == ids


def test_sampled_ids_are_not_used_for_an_edited_response_or_by_another_model(chat_of):
    chat, other = chat_of("qwen2_5"), chat_of("llama3")
    letters = [*(chat.encode(letter).item() for letter in "the"), chat.tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert len(chat.encode("the")) < 3, "these ids must be another spelling than the tokenizer's"
    example = group("the", sampled_ids=[letters])
    assert chat.for_policy(example).responses[0].tolist() == letters
    assert trained(chat, replace(example, responses=["then"])) == ["then<|im_end|>\n"]
    assert trained(other, replace(example, sampled_ids=[[*letters[:-1], 1]])) == ["the<|eot_id|>"]
    assert trained(other, replace(example, sampled_ids=[[10**6]])) == ["the<|eot_id|>"]
