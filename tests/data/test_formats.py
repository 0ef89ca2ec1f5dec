"""The row formats, their messages and their other columns. The example rows come from docs/data.md."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from prefloop.core.errors import UserError
from prefloop.data.cleaning.loss_columns import for_imitation, unused_columns
from prefloop.data.labels import comparisons
from prefloop.data.messages import openai_messages
from prefloop.data.readers.recognition import FORMATS, recognise, tidy_columns, to_group
from prefloop.data.records import Group
from prefloop.data.sources import DataConfig
from prefloop.models.chat.template import ChatTemplate

PAGE = (Path(__file__).parents[2] / "docs" / "data.md").read_text("utf-8")
EXAMPLE = re.compile(r"^\*\*(.+?)\.?\*\*[^*]*?```json\n(.+)\n```", re.MULTILINE)
EXAMPLES = {title: json.loads(row) for title, row in EXAMPLE.findall(PAGE)}
RIVER, EBRO, ALPS = "Name a river.", "The Ebro.", "The Alps."
PAIR = {"prompt": RIVER, "chosen": EBRO, "rejected": ALPS}


def user(content, **keys):
    return {"role": "user", "content": content} | keys


def assistant(content, **keys):
    return {"role": "assistant", "content": content} | keys


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(*rows, **keys):
    return list(DataConfig.model_validate({"path": tiny.write_rows(Path("rows.jsonl"), rows)} | keys).read())


def group_of(row):
    return to_group(tidy_columns(row), 0)


ASKED, IN_SPAIN = [user(RIVER)], [user("Name a river.\nIn Spain.")]
DOCUMENT = [user("The Ebro flows east.\n\nName a river.")]
PREFERRED = (ASKED, [EBRO, ALPS], [(0, 1, 1)])
# The prompt, the responses, and each comparison as the better response, the worse one and the strength.
EXPECTED = {
    "Pairs": (ASKED, [EBRO, ALPS], [(0, 1, 2)]),
    "Whole conversations": PREFERRED,
    "Implicit prompts": PREFERRED,
    "HelpSteer3": (ASKED, [EBRO, ALPS], [(0, 1, 2)]),
    "Alpaca pairs": ([user("Hello."), assistant("Hi."), *IN_SPAIN], [EBRO, ALPS], [(0, 1, 1)]),
    "ShareGPT pairs": PREFERRED,
    "Chosen and rejected messages": PREFERRED,
    "OpenAI's preferences": PREFERRED,
    "ms-swift": PREFERRED,
    "Arena votes": PREFERRED,
    "JudgeBench": PREFERRED,
    "Ranked lists": (ASKED, [ALPS, EBRO], [(1, 0, 1)]),
    "UltraFeedback": (ASKED, [ALPS, EBRO], [(1, 0, 1)]),
    "RM-Bench": (ASKED, [EBRO, ALPS, "Madrid."], [(0, 1, 1), (0, 2, 1), (1, 2, 0)]),
    "Prompts": (ASKED, [EBRO], []),
    "Conversations": (ASKED, [EBRO], []),
    "ShareGPT": (ASKED, [EBRO], []),
    "Alpaca": (IN_SPAIN, [EBRO], []),
    "Questions with answers": (ASKED, [], []),
    "Thumbs": (ASKED, [ALPS], []),
    "Two responses": (ASKED, [ALPS, EBRO], []),
    "LongReward prompts": (DOCUMENT, [EBRO], []),
    "LongReward pairs": (DOCUMENT, [EBRO, ALPS], [(0, 1, 1)]),
    "LongReward samples": (DOCUMENT, [ALPS], []),
    "LongBench": (DOCUMENT, [], []),
}


def test_the_manual_has_a_row_for_each_format():
    assert EXAMPLES.keys() == EXPECTED.keys()
    assert set(map(recognise, EXAMPLES.values())) == set(FORMATS)


@pytest.mark.parametrize("title", EXPECTED)
def test_the_manuals_row_gives_what_it_says_in_any_letter_case_and_as_a_record(title):
    tiny.write_rows(Path("sft.jsonl"), [EXAMPLES["LongReward prompts"]])
    for row in (EXAMPLES[title], {f"{name.upper()} ": value for name, value in EXAMPLES[title].items()}):
        (group,) = read(row)
        assert (group.prompt, list(group.responses), comparisons(group)) == EXPECTED[title]
        assert group.liked is (False if title == "Thumbs" else None)
        assert read(group.to_row()) == [group]


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize("title", ["Alpaca pairs", "OpenAI's preferences", "ms-swift", "Alpaca", "Thumbs"])
def test_a_table_gives_the_same_as_json(title, write):
    row = EXAMPLES[title]
    with Path("rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([row, [cell if isinstance(cell, str) else write(cell) for cell in row.values()]])
    (group,) = DataConfig.model_validate("rows.csv").read()
    assert (group.prompt, list(group.responses), comparisons(group)) == EXPECTED[title]
    assert group.liked is (False if title == "Thumbs" else None)


# What commit 574c8ff made of these columns. A finished run's identity is a hash of the result.
@pytest.mark.parametrize(
    ("columns", "tidied"),
    [
        ("Prompt Completion Label", "prompt Completion Label"),
        ("Instruction Input History Chosen Rejected Margin", "Instruction input History chosen rejected Margin"),
        ("Messages Rejected_Response", "messages Rejected_Response"),
        ("Conversations Tools", "messages tools"),
        ("Conversations Chosen Rejected", "prompt chosen rejected"),
        ("Prompt Response_A Response_B", "prompt Response_A Response_B"),
        ("Question Response_A Response_B Winner Model_A", "prompt response_a response_b winner Model_A"),
        ("Question Response_A Response_B Label Pair_ID", "question response_a response_b label pair_id"),
        ("Question Answer Source", "prompt answer source"),
        ("Instruction Completions Models", "instruction completions Models"),
        ("Context Input Answers Dataset _ID", "context input answers dataset _ID"),
        ("IDX Context Query Win_Response Lose_Response", "idx context query win_response lose_response"),
        ("Context Response1 Response2 Overall_Preference", "context response1 response2 overall_preference"),
    ],
)
def test_columns_are_tidied_as_in_the_release(columns, tidied):
    assert list(tidy_columns(dict.fromkeys(columns.split(), "text"))) == tidied.split()


SYSTEM = {"role": "system", "content": "Be brief."}
EARLIER = [user("Name a country."), assistant("Peru.")]


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"instruction": RIVER, "input": "In Spain."}, IN_SPAIN),
        ({"instruction": RIVER, "input": " ", "history": []}, ASKED),
        ({"instruction": RIVER, "input": "", "history": [["Name a country.", "Peru."]]}, [*EARLIER, *ASKED]),
        ({"instruction": RIVER, "history": EARLIER, "system": "Be brief."}, [SYSTEM, *EARLIER, *ASKED]),
        ({"instruction": RIVER, "System Prompt": "Be brief."}, [SYSTEM, *ASKED]),
        ({"prompt": [SYSTEM, *ASKED], "history": EARLIER, "system_prompt": "Be brief."}, [SYSTEM, *EARLIER, *ASKED]),
        ({"prompt": [*EARLIER, *ASKED], "history": [["Name a country.", "Peru."]]}, [*EARLIER, *ASKED]),
    ],
)
def test_input_history_and_system_reach_the_prompt(columns, prompt):
    assert group_of(columns | {"chosen": EBRO, "rejected": ALPS}).prompt == prompt
    assert group_of(columns | {"response": EBRO}).prompt == prompt


def test_a_pair_finds_its_prompt_before_the_start_that_its_responses_share():
    alike = {"chosen": "It is the Ebro.", "rejected": "It is the Alps."}
    assert group_of(alike | {"messages": ASKED}).prompt == ASKED
    alpaca = alike | {"instruction": RIVER, "input": "In Spain."}
    assert read(alpaca, columns={"prompt": "instruction"})[0].prompt == IN_SPAIN
    assert group_of(alpaca | {"chosen": [assistant(EBRO)], "rejected": [assistant(ALPS)]}).prompt == IN_SPAIN


TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TIDE}]
BREST = '{"name": "tide", "arguments": {"port": "Brest"}}'
TOOL_USE = [
    assistant("", tool_calls=[call("tide", port="Brest")]),
    {"role": "tool", "content": '{"high": "14:05 é"}'},
    assistant("At 14:05."),
]


def turns(keys, *pairs):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": turns(
                ("from", "value"),
                *[("human", "Tide?"), ("function_call", BREST)],
                *[("observation", '{"high": "14:05 é"}'), ("gpt", "At 14:05.")],
            ),
            "tools": json.dumps([TIDE]),
        },
        {
            "messages": turns(
                ("role", "content"),
                *[("user", "Tide?"), ("tool_call", BREST)],
                *[("tool_response", {"high": "14:05 é"}), ("assistant", "At 14:05.")],
            ),
            "tools": [json.dumps(TOOLS[0])],
        },
        {
            "messages": [
                user("Tide?"),
                assistant(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'}),
                {"role": "function", "content": '{"high": "14:05 é"}'},
                assistant("At 14:05."),
            ],
            "functions": [TIDE],
        },
        {
            "messages": [user("Tide?"), assistant([{"type": "tool_call", "value": BREST}]), *TOOL_USE[1:]],
            "tools": [TIDE | {"type": "function"}],
        },
    ],
    ids=["sharegpt", "swift", "openai-legacy", "parts"],
)
def test_each_way_to_write_a_tool_call(row):
    group = group_of(row)
    assert (group.prompt, group.responses, group.tools) == ([user("Tide?")], (TOOL_USE,), TOOLS)


def test_openais_tools_and_swifts_other_conversation():
    row = EXAMPLES["OpenAI's preferences"]
    assert group_of(row | {"input": {"messages": ASKED, "tools": TOOLS, "parallel_tool_calls": True}}).tools == TOOLS
    pair = group_of({"messages": [*ASKED, *TOOL_USE], "rejected_messages": [*ASKED, assistant(ALPS)]})
    assert (pair.prompt, pair.responses, pair.strength) == (ASKED, (TOOL_USE, ALPS), 1)


def test_openais_tools_survive_parquet():
    rows = []
    for name, argument in {"tide": "port", "parcel": "code"}.items():
        tool = {"name": name, "parameters": {"type": "object", "properties": {argument: {"type": "string"}}}}
        calling = [assistant("", tool_calls=[call(name, **{argument: "7Q"})])]
        request = {"messages": ASKED, "tools": [{"type": "function", "function": tool}]}
        rows.append({"input": request, "preferred_output": calling, "non_preferred_output": [assistant(ALPS)]})
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    assert list(DataConfig.model_validate("rows.parquet").read()) == read(*rows)


def test_content_parts_with_values_and_loss_weights():
    def conversation(answer):
        question = user([{"type": "text", "value": RIVER}], loss_weight=0.0)
        return [question, assistant([{"type": "text", "value": answer}], loss_weight=1.0)]

    row = {"chosen_messages": conversation(EBRO), "rejected_messages": conversation(ALPS)}
    assert read(row) == [Group(0, ASKED, (EBRO, ALPS), 1)]


CALL_MESSAGE = {"role": "tool_call", "content": BREST}


@pytest.mark.parametrize(
    ("messages", "response"),
    [
        ([assistant(EBRO, thinking="Hm.")], [assistant(EBRO, thinking="Hm.")]),
        ([{"role": "assistant", "reasoning": "Hm."}], [assistant("", reasoning="Hm.")]),
        (
            [assistant([{"type": "thinking", "thinking": "Hm.", "text": None}, {"type": "text", "text": EBRO}])],
            [assistant(EBRO, reasoning_content="Hm.")],
        ),
        (
            [{"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n{BREST}"}],
            [TOOL_USE[0] | {"reasoning_content": "Hm."}],
        ),
        (
            [assistant("Wait."), CALL_MESSAGE, CALL_MESSAGE],
            [assistant("Wait.", tool_calls=[call("tide", port="Brest")] * 2)],
        ),
        (
            [CALL_MESSAGE, {"role": "tool", "content": [{"type": "high"}, 2]}, assistant(EBRO)],
            [TOOL_USE[0], {"role": "tool", "content": '[{"type": "high"}, 2]'}, assistant(EBRO)],
        ),
        ([assistant(EBRO, weight=1, train=True)], EBRO),
        ([assistant([{"type": " TEXT", "value": EBRO}], loss_weight="0.0")], [assistant(EBRO, weight=0)]),
        *(([assistant(EBRO, **{key: False})], [assistant(EBRO, weight=0)]) for key in ("loss", "train", "loss_weight")),
    ],
)
def test_messages_are_brought_to_one_form(messages, response):
    (found,) = group_of({"messages": [user(RIVER, weight=0), *messages]}).responses
    assert json.dumps(found, sort_keys=True) == json.dumps(response, sort_keys=True)


def test_a_weight_that_no_loss_can_take_is_refused_only_for_a_policy(policy):
    chat = ChatTemplate(policy)
    for messages, cause in [
        ([user(RIVER, weight=1), assistant(EBRO)], "of the user whose weight is 1"),
        ([user(RIVER), assistant(EBRO, loss_weight=0.5)], "of the assistant whose weight is 0.5"),
    ]:
        group = group_of({"messages": messages})
        assert chat.for_scorer(group).lengths() == chat.for_scorer(Group(0, ASKED, [EBRO])).lengths()
        with pytest.raises(UserError, match=cause):
            chat.for_policy(group)


def test_a_server_gets_no_weights():
    assert openai_messages([assistant(EBRO, weight=0)]) == [assistant(EBRO)]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "a part of type image_url"),
        ({"role": "tool", "content": [{"type": "input_audio"}]}, "a part of type input_audio"),
        (user(RIVER, images=["a.png"]), "only text is supported"),
        (assistant(EBRO, weight=1, loss=False), "weight and loss disagree"),
        (assistant(EBRO, reasoning={"effort": "low"}), "`reasoning` is not text"),
        (assistant(EBRO, reasoning="A.", thinking="B."), "different texts"),
        (user(RIVER, thinking="Hm."), "only the assistant reasons"),
        (assistant("", function_call={"name": "tide", "arguments": "{port"}), "`arguments` are not JSON"),
    ],
)
def test_a_message_that_would_lose_something_is_refused(message, cause):
    with pytest.raises(UserError, match=f"line 1: messages: .*{cause}"):
        read({"messages": [message, *ASKED]})


@pytest.mark.parametrize(
    ("up", "down"),
    [
        *[(True, False), (1, 0), (1.0, -1.0), ("+1", "-1"), ("TRUE", " False"), ("Up", "down"), ("good", "Bad.")],
        *[("yes", "no"), ("👍", "👎🏽"), ("desirable", "undesirable"), ("thumbs_up", "Thumbs Down"), (":+1:", "−1")],
    ],
)
def test_thumbs_in_any_usual_spelling(up, down):
    for column in ("label", "KTO_tag", "Thumbs", "liked"):
        for row in ({"prompt": RIVER, "completion": ALPS}, {"messages": [*ASKED, assistant(ALPS)]}):
            groups = [group_of(row | {column: value}) for value in (up, down)]
            assert [(group.liked, group.responses) for group in groups] == [(True, (ALPS,)), (False, (ALPS,))]
            assert groups[1].meta[column] == down


def test_what_is_no_thumb():
    answered = {"prompt": RIVER, "response": EBRO}
    assert [group_of(answered | {"rating": value}).liked for value in (1, -1, "down", "Short.")] == [
        None,
        False,
        False,
        None,
    ]
    assert [group_of(answered | {"thumbs_down": value}).liked for value in (True, False)] == [False, None]
    assert group_of({"prompt": "Is it?", "label": "no"}) == Group(0, [user("Is it?")], meta={"label": "no"})
    assert group_of(answered | {"meta": {"label": False}}).liked is False  # As the release's `inspect` wrote it.
    with pytest.raises(ValueError, match="a thumb up in `label` and a thumb down in `thumbs`"):
        group_of(answered | {"label": 1, "thumbs": "down"})


def test_columns_that_a_format_uses_still_reach_a_reward():
    for title, column in {
        "Thumbs": "completion",
        "Two responses": "response_a",
        "ms-swift": "rejected_response",
    }.items():
        assert group_of(EXAMPLES[title]).meta[column] == ALPS
    pair = group_of(PAIR | {"Margin": "１．５"})
    assert (pair.margin, pair.meta) == (1.5, {"Margin": "１．５"})


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *((name, ["river.png"]) for name in ("images", "Image", "videos", "audios")),
        ("documents", [{"id": 7, "text": "The Ebro flows east."}]),
        ("input", "In Spain."),
        ("instruction", "Answer in Spanish."),
        ("history", "We spoke of Peru."),
        ("chat_template_kwargs", {"enable_thinking": False}),
    ],
)
def test_a_column_that_would_not_reach_the_model_is_refused_with_a_remedy_that_works(column, value):
    row = {"prompt": RIVER, "response": EBRO, column: value}
    with pytest.raises(UserError, match=f"line 1: `{column}` would not reach the model") as caught:
        read(row)
    ours, theirs = re.findall(r"rename it: data\.columns\.(\w+)=(\w+)", str(caught.value))[0]
    assert read(row, columns={ours: theirs}) == [Group(0, ASKED, (EBRO,), meta={ours: value})]
    assert read(row, {"prompt": RIVER}, columns={ours: theirs})[1] == Group(1, ASKED)
    for empty in (None, " ", [], "[]", {"enable_thinking": None}):
        assert group_of(row | {column: empty}).prompt == ASKED


def test_a_history_reaches_the_prompt_although_the_question_has_its_words():
    row = {"instruction": "Say yes or no.", "history": [["yes", "no"]], "output": "no"}
    assert group_of(row).prompt == [user("yes"), assistant("no"), user("Say yes or no.")]


def test_text_that_is_in_the_prompt_loses_nothing():
    columns = {"input": "a\nriver", "instruction": "Name", "documents": [{"id": 7, "text": "river"}], "history": RIVER}
    assert group_of(PAIR | columns) == Group(0, ASKED, (EBRO, ALPS), 1, meta=columns)


def imitated(*rows, **keys):
    groups, note = for_imitation(read(*rows, **keys))
    return [(list(group.responses), group.liked) for group in groups], note


def test_sft_learns_an_answer_and_its_reasoning():
    question = EXAMPLES["Questions with answers"]
    assert imitated(question, question | {"answer": 4, "label": "bad"}) == ([([EBRO], None), (["4"], False)], None)
    reasoned = {"prompt": RIVER, "answer": EBRO, "reasoning": "Hm."}
    with pytest.raises(UserError, match=r"`reasoning` would not be learnt.*data\.columns\.reasoning_content=reasoning"):
        imitated(reasoned)
    with_reasoning = [assistant(EBRO, reasoning_content="Hm.")]
    assert imitated(reasoned, columns={"reasoning_content": "reasoning"}) == ([([with_reasoning], None)], None)
    inline = f"<think>Hm.</think>{EBRO}"
    assert imitated(reasoned | {"answer": inline}) == ([([inline], None)], None)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": RIVER, "response": EBRO, "label": 3}, "`label` is 3, which is no thumb"),
        ({"prompt": RIVER, "completion": EBRO, "Label": "toxic"}, "`Label` is 'toxic'"),
        ({"prompt": RIVER, "responses": [EBRO, ALPS], "label": [True, False]}, "no thumb on one response"),
        ({"prompt": RIVER, "answer": [EBRO, "The Tagus."]}, "not one text"),
        (EXAMPLES["Two responses"], "two responses and no `winner`"),
    ],
)
def test_sft_imitates_nothing_whose_label_is_unclear(row, cause):
    with pytest.raises(UserError, match=f"row 0: .*{cause}"):
        imitated(row)


def test_training_names_the_columns_that_it_does_not_use(caplog):
    def unused(*rows, uses_margin=False):
        return re.findall(r"does not use `(\w+)`, which is set in (\d)", unused_columns(read(*rows), uses_margin) or "")

    assert unused(PAIR | {"Weight": 2}, PAIR | {"weight": 1.0}, PAIR | {"weight": 0}) == [("weight", "2")]
    assert "does not use `weight`" in caplog.text
    assert unused(PAIR | {"margin": 3, "label": 0}) == [("label", "1"), ("margin", "1")]
    assert unused(PAIR | {"margin": 3}, PAIR | {"margin": None}, uses_margin=True) == []
    assert unused(PAIR | {"meta": {"margin": 3}}, uses_margin=True) == [("margin", "1")]
    assert unused(EXAMPLES["JudgeBench"]) == []
    assert "`weight`" in imitated(EXAMPLES["Prompts"] | {"weight": 2})[1]
    with pytest.raises(UserError, match="`margin` is 'wide', and must be a number"):
        unused(PAIR | {"margin": "wide"}, uses_margin=True)


def test_two_responses_without_a_winner_are_scored_and_not_trained_on(run, function_reward, scorer):
    row = {"prompt": RIVER, "response_a": "Po", "response_b": "Ebro", "better": "B>A"}
    data = tiny.write_rows(Path("votes.jsonl"), [row])
    (scored,) = tiny.read_rows(run("score", *function_reward("len(r)"), data=data).folder / "scores.jsonl")
    assert scored["scores"] == [2, 4]
    with pytest.raises(UserError, match=r"have no `winner`.*data\.columns\.winner=NAME"):
        run("rm", model=scorer, data=data)
    assert read(row, columns={"winner": "better"})[0].responses == ("Ebro", "Po")
