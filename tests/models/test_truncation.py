"""Long chats, and responses with reasoning and tool results. The plain cases are in test_chat.py."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefloop.data.records import Group
from prefloop.models.chat.truncation import GAP, fit
from prefloop.models.passes import TokenGroup

TOKENIZER = tiny.tokenizer()
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def said(role, content, **more):
    return {"role": role, "content": content} | more


def ids(value):
    return torch.tensor(TOKENIZER(json.dumps(value, ensure_ascii=False), verbose=False)["input_ids"])


def encode(group):
    return TokenGroup(ids([[*message.values()] for message in group.prompt]), list(map(ids, group.responses)))


def shortened(*responses, limit=400, scorer=False):
    group, tokens = fit(Group(0, [said("user", "Why?")], responses), encode, TOKENIZER, limit, scorer)
    assert tokens.truncated and limit - 40 < tokens.longest() <= limit
    return group.responses


def one_turn_at_a_time(group, limit):
    while encode(group).longest() > limit:
        first, second, *_ = [index for index, message in enumerate(group.prompt) if message["role"] == "user"]
        rules = [message for message in group.prompt[first:second] if message["role"] == "system"]
        group = replace(group, prompt=group.prompt[:first] + rules + group.prompt[second:])
    return group


TEXTS = st.builds(lambda text, times: text * times, st.sampled_from(["the ", "语", "q"]), st.sampled_from([0, 3, 150]))
MESSAGES = st.builds(said, st.sampled_from(["user", "user", "assistant", "tool", "system"]), TEXTS)


@given(st.lists(MESSAGES, min_size=3, max_size=40), st.floats(0, 1), st.booleans())
def test_the_turns_that_go_are_those_of_dropping_one_at_a_time(messages, share, scorer):
    group = Group(0, [said("user", "Hello"), *messages, said("user", "Why?")], ["So."])
    least = encode(replace(group, prompt=[m for m in messages if m["role"] == "system"] + group.prompt[-1:])).longest()
    limit = least + int(share * (encode(group).longest() - least))
    shorter, tokens = fit(group, encode, TOKENIZER, limit, scorer)
    assert shorter == one_turn_at_a_time(group, limit)
    assert torch.equal(tokens.prompt, encode(shorter).prompt) and tokens.truncated == (shorter != group)


@pytest.mark.parametrize("exchanges", [30, 300, 1200])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.98])
def test_a_long_chat_is_encoded_a_few_times_however_long_it_is(exchanges, share):
    prompt = []
    for n in range(exchanges):
        prompt += [said("user", f"What is {n}?"), said("assistant", "语" * (n % 7) + "It is the value. " * (n % 3))]
    group, encoded = Group(0, [*prompt, said("user", "Why?")], ["So."]), []

    def counting(group):
        encoded.append(encode(group))
        return encoded[-1]

    whole = encode(group).longest()
    assert fit(group, counting, TOKENIZER, int(share * whole))[1].longest() > share * whole - 100
    assert len(encoded) <= 7 and sum(tokens.longest() for tokens in encoded) < 5 * whole


def long(name, words=300):
    return f"{name}-start {'x ' * words}{name}-end"


def has_lost_its_middle(text, name):
    return text.startswith(name[:2]) and GAP in text and text.endswith("nd")


@pytest.mark.parametrize("scorer", [False, True])
def test_a_responses_tool_results_go_first_and_the_longest_first(scorer):
    calling = said("assistant", "", tool_calls=[CALL], reasoning_content="Let me look.")
    response = [calling, said("tool", long("first")), said("tool", "It rains."), said("assistant", "Take a coat.")]
    cut, plain = shortened(response, "No idea.", limit=500, scorer=scorer)
    assert has_lost_its_middle(cut[1]["content"], "first")
    assert ([cut[0], *cut[2:]], plain) == ([calling, *response[2:]], "No idea.")


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_in_a_field_goes_next_and_the_answer_stays(field):
    answer = long("answer", 20)
    ((_, result, last),) = shortened(
        [said("assistant", "Wait."), said("tool", long("result")), said("assistant", answer, **{field: long("idea")})]
    )
    assert len(result["content"]) < 30 and has_lost_its_middle(last[field], "idea") and last["content"] == answer


@pytest.mark.parametrize("scorer", [False, True])
@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_a_think_block_stays_closed_and_its_answer_whole(opening, scorer):
    endings = [f"\n</think>\n\n{long(name, 20)}" for name in ("yes", "no")]
    first, second = (opening + long("idea") + ending for ending in endings)
    text, (message,) = shortened(first, [said("assistant", second, name="b")], scorer=scorer)
    for cut, ending in zip((text, message["content"]), endings, strict=True):
        assert cut.startswith(f"{opening}idea-start") and cut.endswith(f"idea-end{ending}") and GAP in cut


def test_the_end_of_the_answer_goes_last():
    (text,) = shortened(f"<think>{long('idea')}</think>{long('answer')}")
    thoughts, answer = text.split("</think>")
    assert len(thoughts) < 30 and long("answer").startswith(answer) and len(answer) > 200


def test_for_a_scorer_messages_that_differ_at_their_ends_still_do():
    responses = [[said("assistant", f"{long('same')} {end}", thinking="Hm.")] for end in ("yes", "no")]
    assert [message["content"].split()[-1] for (message,) in shortened(*responses, scorer=True)] == ["yes", "no"]
