import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest
import served
import tiny

from prefloop.core.errors import UserError
from prefloop.data.records import Group, distinct_prompts
from prefloop.data.sources import DataConfig
from prefloop.launch.recipes import load_recipe
from prefloop.rewards.for_trl import reward_function

GSM8K_ANSWER = "She sells 600 + 400 = <<600+400=1000>>1000 eggs on 2 days.\n#### 1,000"


def reward_of(*keys):
    return load_recipe("score", "data=unread.jsonl", *keys).reward


def scores_of(reward, *responses, **columns):
    return reward.score([Group(0, [{"role": "user", "content": "Q"}], responses, meta=columns)])[0]


def values_of(reward, *responses, **columns):
    return [score.value for score in scores_of(reward, *responses, **columns)]


@pytest.fixture(scope="module")
def maths():
    return reward_of("reward=math", "reward.timeout=1.5").load()


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Paris", ["Paris", " paris.\n", "**Paris**", r"\boxed{\text{Paris}}"], ["Paris or Rome", "Not Paris", ""]),
        ("Paris", ["<think>Rome?</think>\nParis", "Rome?</think>Paris"], ["<think>Paris</think>Rome", "<think>Paris"]),
        (
            "B",
            ["Not A.\nAnswer: B", "**Final answer:** B", "**Answer**:\n\nB\nDone", "So the answer is **B**."],
            ["Answer: B\nNo, wait. Answer: C", "Answer: B or C"],
        ),
        ("B", ["A? <answer> B </answer>", "#### Step 1\nAnswer: B"], ["B <answer>A</answer>", "#### B\nMore to come"]),
        (r"\frac{1}{2}", [r"Not \boxed{1}, but $\boxed{\frac{1}{2}}$."], ["0.5", r"\boxed{\frac{1}{2}"]),
        (42, ["42", "42.0", "6 * 7\n#### 42", "The answer is $42$."], ["420", "-42", "042", "4 2"]),
        (42.0, ["42"], ["42.01"]),
        (0, ["0"], [""]),
        (1e-5, ["0.00001"], ["0"]),
        (GSM8K_ANSWER, ["1000", r"\boxed{1,000}"], ["2", "1"]),
        (["New York", "NYC", None], ["new  york", "NYC"], ["York", "None"]),
        ("Zu\u0308rich", ["ZÜRICH"], ["Zurich"]),
        (".", ["."], [""]),
    ],
)
def test_exact_compares_final_answers_alone(answer, right, wrong):
    reward = reward_of("reward=exact").load()
    assert values_of(reward, *right, *wrong, answer=answer) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (0.5, [r"So $\boxed{\frac{2}{4}}$.", "1/2", r"The answer is $\frac12$", "It is 0.5"], ["0.51", "", "No idea"]),
        (r"2\sqrt{3}", [r"\boxed{\sqrt{12}}", r"Answer: 2\sqrt3"], ["2", "3"]),
        (2, ["<answer>2</answer> of 3", "**2**"], [r"2\sqrt{3}", "2 + xy", r"\boxed{2} or \boxed{3}", r"\boxed{2 @}"]),
        (2, ["<think>1 or 3?</think>It is 2."], [r"<think>\boxed{2}</think>It is 3.", r"<think>\boxed{2}"]),
        ("$x^2 - 1$", [r"\boxed{(x-1)(x+1)}"], [r"\boxed{x^2 + 1}"]),
        (r"Halve 6 to get $\boxed{3}$.", ["3"], ["6"]),
        (GSM8K_ANSWER, ["On 2 days she sells 1000 eggs.", "The answer has 2 parts.\n#### $1,000"], ["2", "1"]),
        ("12.5%", [r"\boxed{12.5\%}", "It is 12.5%.", "0.125"], ["13%"]),
        ("1 000 000", ["10^6", "1 000 000"], ["0"]),
        ([3, -3], ["3", "-3"], ["9"]),
    ],
)
def test_math_compares_final_answers_by_their_value(maths, answer, right, wrong):
    assert values_of(maths, *right, *wrong, answer=answer) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize("answer", ["See the proof above", r"\frac{1}{", [r"\frac{1}{", 2]])
def test_an_answer_that_is_no_mathematics_is_a_failure(maths, answer):
    (score,) = scores_of(maths, "1", answer=answer)
    assert (score.value, score.error) == (None, "the row's answer cannot be read as mathematics")


def test_a_response_that_math_verify_cannot_finish_fails_alone_in_any_thread(maths):
    with ThreadPoolExecutor(1) as pool:
        endless, after = pool.submit(scores_of, maths, r"\boxed{9^{9^{9^{9^9}}}}", "7", answer=7).result()
    assert (endless.value, after.value) == (None, 1)
    assert endless.error == "math-verify did not decide within its `timeout` of 1.5 s"
    commands = [child.as_dict(["cmdline"])["cmdline"] or [] for child in psutil.Process().children()]  # Or a zombie.
    assert sum("math_grader" in " ".join(command) for command in commands) == 1


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"Answer: \w+\.", ["Answer: yes.", " Answer: no.\n"], ["Answer: yes. Really", "My Answer: yes."]),
        ("yes|no", ["no"], ["yes sir", "not"]),
        ("[A-D]", ["B"], ["A-D"]),
        ('"[^"]*"', ['"Hi"'], ["Hi"]),
        (r"\d{1,2}, \${2}", ["12, $$"], ["123, $$"]),
        ("(?s)a.+", ["a\nb"], ["a"]),
        ("42", ["42"], ["4"]),
        ("null", ["<think>\na\n</think>\nb"], ["b", "<think>a", "<think><think>a</think>b", "b<think>a</think>"]),
    ],
)
def test_format_matches_the_whole_response_with_the_pattern_as_it_was_typed(pattern, right, wrong):
    reward = reward_of("reward=format", f"reward.pattern={pattern}").load()
    assert values_of(reward, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_a_pattern_that_backtracks_without_end_is_a_failure(monkeypatch):
    monkeypatch.setattr("prefloop.rewards.kinds.format.SECONDS_TO_MATCH", 0.05)
    endless, quick = scores_of(reward_of("reward=format", "reward.pattern=(a|aa)+").load(), "a" * 80 + "b", "aaa")
    assert (endless.value, quick.value) == (None, 1) and "`pattern` took over" in endless.error


def test_a_faulty_pattern_is_refused():
    with pytest.raises(UserError, match=r"^reward\.pattern: is not a regular expression"):
        reward_of("reward=format", "reward.pattern=(a")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"solution": "4"}, "row 1 has no `answer`. Its other columns are solution"),
        ({"answer": None}, "`answer` of row 1 is empty"),
        ({"answer": " "}, "`answer` of row 1 is empty"),
        ({"answer": []}, "`answer` of row 1 is empty"),
        ({"answer": {"value": "4"}}, "`answer` of row 1 must be a text, a number or a list of those"),
    ],
)
def test_a_row_without_an_answer_is_refused_before_any_weights_load(run, policy, columns, message):
    rows = [{"prompt": "Q", "response": "4", "answer": 4}, {"prompt": "R", "response": "4"} | columns]
    # The first part would be refused as it loads, since a policy is no reward model.
    keys = ["reward=mix", "reward.parts.rm=model", f"reward.parts.rm.path={policy}", "reward.parts.right=math"]
    with pytest.raises(UserError) as raised:
        run("score", *keys, data=tiny.write_rows(Path("rows.jsonl"), rows))
    assert (raised.value.key, raised.value.message) == ("reward.parts.right.column", message)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("headings", "answers", "keys"),
    [
        (("prompt", "answer"), [1000, 1000, 2.5], []),
        (("Question", "Answer"), [GSM8K_ANSWER, GSM8K_ANSWER, "5 / 2 = 2.5\n#### 2.5"], []),
        (("prompt", "Right (final)"), [1000, 1000, 2.5], ["reward.column=right (final)"]),
    ],
)
def test_a_file_of_prompts_brings_its_answers_to_the_reward(suffix, headings, answers, keys):
    table, path = pd.DataFrame(dict(zip(headings, (["Q", "Q", "R"], answers), strict=True))), f"rows.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    prompts, kind = distinct_prompts(DataConfig.model_validate(path).read()), reward_of("reward=exact", *keys)
    kind.check(prompts)
    assert [(group.prompt[0]["content"], group.responses) for group in prompts] == [("Q", ()), ("R", ())]
    assert [values_of(kind.load(), "1000", "2.5", **group.meta) for group in prompts] == [[1, 0], [0, 1]]


def test_a_question_is_not_taken_for_the_prompt_beside_a_column_that_may_belong_to_it():
    path = tiny.write_rows(Path("rows.jsonl"), [{"question": "Which?", "choices": ["a", "b"], "answer": 1}])
    with pytest.raises(UserError, match=r"data\.columns\.prompt="):
        DataConfig.model_validate(path).read()


def test_rules_are_parts_of_a_mix_whose_summary_gives_each_parts_mean(run):
    rows = [
        {"prompt": "Q", "responses": ["Answer: 4", "4", "Answer: 5"], "answer": 4},
        {"prompt": "R", "responses": ["Answer: 4"], "answer": 5},
    ]
    parts = ["right=exact", "form=format", r"form.pattern=Answer: \d{1,3}"]
    keys = ["reward=mix", *(f"reward.parts.{part}" for part in parts), "reward.weights.form=0.5"]
    folder = run("score", *keys, data=tiny.write_rows(Path("rows.jsonl"), rows)).folder
    assert [row["scores"] for row in tiny.read_rows(folder / "scores.jsonl")] == [[1.5, 1, 0.5], [0.5]]
    parts = json.loads((folder / "summary.json").read_text())["parts"]
    assert {name: (mean["value"], mean["n"]) for name, mean in parts.items()} == {"right": (0.5, 4), "form": (0.75, 4)}


def test_a_score_gives_its_parts_through_debiased_and_other_rewards_have_none():
    mix = ["reward.base=mix", "reward.base.parts.right=exact", "reward.base.parts.form=format"]
    reward = reward_of("reward=debiased", "reward.prefer.length=-1", *mix, "reward.base.weights.right=3").load()
    assert scores_of(reward, "4", answer=4)[0].parts() == {"right": 1, "form": 0}
    assert scores_of(reward_of("reward=exact").load(), "4", answer=4)[0].parts() == {}


def test_trl_and_openrlhf_bring_their_answers_to_a_rule():
    assert reward_function("exact")(["Q", "Q"], ["4", "5"], answer=[4, 4]) == [1, 0]
    with served.in_thread("reward=exact", "reward.column=label") as url:
        body = {"query": ["Q 4", "Q 5"], "prompts": ["Q", "Q"]}
        assert served.call(f"{url}/get_reward", body | {"labels": ["4", "4"]})[1]["rewards"] == [1, 0]
        assert served.call(f"{url}/get_reward", body) == (422, {"error": "reward.column: row 0 has no `label`"})
