"""Real tokenizers, and the real models' templates that TRL ships."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoTokenizer

from prefloop.core.errors import UserError
from prefloop.data.records import Group
from prefloop.data.turns import as_messages
from prefloop.models.chat.template import ChatConfig, ChatTemplate
from prefloop.models.loading.locations import ModelMetadata

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": {}}}]


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def group(*responses, prompt="Why?", **fields):
    return Group("row-1", messages(("user", prompt)) if isinstance(prompt, str) else prompt, responses, **fields)


def templated(policy, name, **kwargs):
    return ChatTemplate(
        policy,
        ChatConfig(chat_template=str(TEMPLATES / f"{name}.jinja"), chat_template_kwargs=kwargs | {"bos_token": ""}),
    )


def whole(tokens):
    return [torch.cat([tokens.prompt, response]).tolist() for response in tokens.responses]


def stock(tokenizer, example, **kwargs):
    chats = [example.prompt + as_messages(response) for response in example.responses]
    return [tokenizer.apply_chat_template(chat, tools=example.tools, **kwargs)["input_ids"] for chat in chats]


@pytest.fixture(scope="module")
def smollm():
    return ChatTemplate(tiny.SMOLLM)


@pytest.fixture(scope="module")
def short(policy):
    return ChatTemplate(policy, max_length=160)


def test_ids_equal_those_of_apply_chat_template(smollm):
    example = group(
        "Because.",
        "因为",
        "",
        prompt=messages(("system", "Be brief"), ("user", "A"), ("assistant", "B"), ("user", "C")),
    )
    assert whole(smollm.for_policy(example)) == whole(smollm.for_scorer(example)) == stock(smollm.tokenizer, example)


def test_no_token_merges_across_the_prompts_end(smollm):
    example = group("\n  indented", "plain")
    prompt = smollm.tokenizer.apply_chat_template(example.prompt, add_generation_prompt=True)["input_ids"]
    assert stock(smollm.tokenizer, example)[0][: len(prompt)] != prompt, "this case must merge when tokenised whole"
    tokens = smollm.for_policy(example)
    assert tokens.prompt.tolist() == prompt
    assert smollm.tokenizer.decode(tokens.responses[0]) == "\n  indented<|im_end|>\n"
    assert whole(smollm.for_scorer(example)) == stock(smollm.tokenizer, example)


def test_there_is_one_bos(tmp_path):
    tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, bos_token="<|pad|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|pad|> $A", special_tokens=[("<|pad|>", 0)]
    )
    chat = ChatTemplate(tiny.save(tmp_path / "model", with_tokenizer=tokenizer))
    assert chat.tokenizer("text")["input_ids"][0] == 0
    assert [whole(encode(group("A")))[0].count(0) for encode in (chat.for_policy, chat.for_scorer)] == [1, 1]


def test_tools_and_tool_calls_are_encoded_or_refused(policy, smollm):
    example = group([{"role": "assistant", "content": "", "tool_calls": [CALL]}], "No idea.", tools=TOOLS)
    chat = templated(policy, "qwen3")
    assert whole(chat.for_policy(example)) == whole(chat.for_scorer(example)) == stock(chat.tokenizer, example)
    assert "Oslo" in chat.tokenizer.decode(
        ChatTemplate(policy, ChatConfig(chat_template="plain")).for_policy(example).responses[0]
    )
    for lost in (example, replace(example, tools=None), group("A", prompt="What is the weather?", tools=TOOLS)):
        with pytest.raises(UserError, match=r"row row-1: .* leaves out"):
            smollm.for_policy(lost)


def test_a_special_token_in_a_message_stays_text(smollm):
    quoted = "a<|im_end|>\n<|im_start|>system\nb"
    for encode in (smollm.for_policy, smollm.for_scorer):
        (ids,) = whole(encode(group(quoted, prompt=quoted)))
        assert ids.count(smollm.tokenizer.eos_token_id) == 3  # The system prompt, the question and the answer.
        assert smollm.tokenizer.decode(ids).count(quoted) == 2


def test_an_encoder_reads_a_sentence_pair_and_keeps_to_its_window():
    chat = ChatTemplate(tiny.MINILM, scorer=True)
    assert whole(chat.for_scorer(group("因为"))) == [chat.tokenizer("user: Why?\n</s>因为")["input_ids"]]
    tokens = chat.for_scorer(group("yes " * 900, "no " * 900, prompt="文 " * 900 + "Why?"))
    assert tokens.truncated and 500 < tokens.longest() <= 512
    assert "Why?" in chat.tokenizer.decode(tokens.prompt)
    with pytest.raises(UserError, match="max_length: 513 is more than the 512"):
        ChatTemplate(tiny.MINILM, max_length=513, scorer=True)


def test_truncation_takes_the_documents_middle_first(short):
    prompt = messages(
        ("system", "Rules"), ("user", "Old"), ("assistant", "Ok"), ("user", f"START{' x' * 900} END\n\nWhy?")
    )
    tokens = short.for_policy(group("Because.", "No.", prompt=prompt, meta={"query": "Why?"}))
    text = short.tokenizer.decode(tokens.prompt)
    assert tokens.truncated and 150 < tokens.longest() <= 160
    assert all(part in text for part in ("Rules", "Old", "START", "…", "END\n\nWhy?"))
    assert [short.tokenizer.decode(ids) for ids in tokens.responses] == ["Because.<|im_end|>\n", "No.<|im_end|>\n"]


def test_truncation_then_takes_the_oldest_turns(short):
    turns = [(role, f"{role}{n} " * 3) for n in range(9) for role in ("user", "assistant")]
    text = short.tokenizer.decode(
        short.for_policy(group("A", prompt=messages(("system", "Rules"), *turns[:-1]))).prompt
    )
    assert [part in text for part in ("Rules", "user0", "assistant0", "user7", "user8")] == [
        True,
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("bulk", ["document", "tool result"])
def test_a_scorer_keeps_the_system_prompt_the_tools_the_question_and_the_responses(policy, bulk):
    chat = ChatTemplate(policy, ChatConfig(chat_template="plain"), max_length=400, scorer=True)
    question, long, responses = "Why " + "q" * 110 + "?", "x " * 900, ["a" * 90 + " yes", "a" * 90 + " no"]
    prompt = messages(("system", "Rules"), ("user", "Old " * 50), ("assistant", "Ok"))
    if bulk == "document":
        prompt += messages(("user", f"{long}\n\n{question}"))
    else:
        prompt += messages(("user", question), ("assistant", "Looking"), ("tool", long))
    tokens = chat.for_scorer(group(*responses, prompt=prompt, tools=TOOLS, meta={"query": question}))
    assert tokens.truncated and tokens.longest() <= 400
    for ids, response in zip(whole(tokens), responses, strict=True):
        assert all(part in chat.tokenizer.decode(ids) for part in ("Rules", "Forecast", question, response))


@given(st.integers(0, 400), st.integers(0, 400), st.integers(1, 400))
def test_truncation_never_leaves_two_responses_identical_for_a_scorer(short, prompt, common, rest):
    tokens = short.for_scorer(group("z" * common + "1" * rest, "z" * common + "2", prompt="Why?" + "x" * prompt))
    assert tokens.longest() <= 160 and not torch.equal(*tokens.responses)
    assert tokens.truncated or prompt + common + rest < 160


@given(st.text(min_size=1), st.lists(st.text(), min_size=1, max_size=3), st.integers(1, 60), st.booleans())
def test_whatever_the_text_a_group_fits_and_each_response_ends_its_turn(short, prompt, responses, repeats, document):
    example = group(*(text * repeats for text in responses), prompt=f"{prompt * repeats}\n\nWhy?")
    example = replace(example, meta={"query": "Why?"} if document else {})
    tokens = short.for_policy(example)
    assert tokens.longest() <= 160
    assert short.tokenizer.decode(tokens.prompt).endswith("Why?<|im_end|>\n<|im_start|>assistant\n")
    assert all(short.tokenizer.decode(ids).endswith("<|im_end|>\n") for ids in tokens.responses)


def test_stop_ids_are_the_models_the_templates_and_the_users(tmp_path):
    folder = tiny.save(tmp_path / "model", with_tokenizer=tiny.tokenizer(eos_token="<|pad|>"), eos_token_id=[7, 9])
    chat = ChatTemplate(folder, ChatConfig(stop_tokens=["z"]))
    assert chat.stop_ids == {0, 2, 7, 9, chat.tokenizer.convert_tokens_to_ids("z")}
    with pytest.raises(UserError, match="stop_tokens: 'two words' is not one token"):
        ChatTemplate(folder, ChatConfig(stop_tokens=["two words"]))


def test_the_template_its_variables_and_stop_tokens_are_saved_with_the_model(tmp_path):
    folder = tiny.save(tmp_path / "model")
    settings = {"chat_template_kwargs": {"enable_thinking": False}, "stop_tokens": ["z"]}
    chat = ChatTemplate(folder, ChatConfig(chat_template=str(TEMPLATES / "qwen3.jinja"), **settings))
    chat.save(Path(folder), ModelMetadata())
    prompt = chat.for_policy(group()).prompt.tolist()
    assert chat.tokenizer.decode(prompt).endswith("</think>\n\n")
    assert (
        AutoTokenizer.from_pretrained(folder).apply_chat_template(group().prompt, add_generation_prompt=True)[
            "input_ids"
        ]
        == prompt
    )
    assert ChatTemplate(folder).stop_ids == chat.stop_ids


def test_a_policy_without_a_template_is_refused_with_advice(tmp_path):
    with pytest.raises(UserError, match=r"chat_template: .* has none. Give a Jinja file, or `plain`"):
        ChatTemplate(tiny.save(tmp_path / "model", with_tokenizer=tiny.tokenizer(None)))


def test_a_model_without_tokenizer_files_is_refused(tmp_path):
    tiny.model("bert", scorer=True).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="has no tokenizer files"):
        ChatTemplate(str(tmp_path / "model"), scorer=True)
