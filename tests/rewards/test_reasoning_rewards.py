"""What each kind of reward, and each job that scores, makes of a response with reasoning."""

from pathlib import Path

import documents
import pytest
import rules
import scripted
import served
import templates
import tiny
import torch
import trl
from server import chat_server, completion
from transformers import AutoModelForCausalLM
from trl.chat_template_utils import parse_response

from prefloop.data.cleaning.selection import select
from prefloop.launch.recipes import load_recipe
from prefloop.llm.background import result_of
from prefloop.llm.judges import JudgeConfig, Question
from prefloop.models.sampling.sampler import Sampler
from prefloop.rewards.for_trl import reward_function

THOUGHT, ANSWER = "The answer is red, perhaps.", "Teal."
ASKED = [{"role": "user", "content": "Name a colour."}]


def inline(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def in_field(thought, answer, field="reasoning_content"):
    return [{"role": "assistant", "content": answer, field: thought}]


def harmony(thought, answer):
    return (
        f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>{answer}<|return|>"
    )


WHOLE = inline(THOUGHT, ANSWER)
FORMS = [WHOLE, *(in_field(THOUGHT, ANSWER, field) for field in ("reasoning_content", "thinking", "reasoning"))]
# What each family writes after its prompt.
WRITTEN = {
    "qwen3": f"{WHOLE}<|im_end|>",
    "qwen3_5_think": f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
    "deepseek_r1_distill": f"{THOUGHT}\n</think>\n\n{ANSWER}<｜end▁of▁sentence｜>",
    "gptoss": harmony(THOUGHT, ANSWER),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: templates.save(tmp_path_factory.mktemp(name), name) for name in WRITTEN}


@pytest.fixture
def scores(run):
    """Scores responses to one prompt with the `score` job."""

    def scores(*keys, responses=FORMS):
        data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": ASKED, "responses": responses, "answer": "teal"}])
        return tiny.read_rows(run("score", *keys, data=data).folder / "scores.jsonl")[0]["scores"]

    return scores


@pytest.mark.parametrize(("reasoning", "given"), [(False, ANSWER), (True, WHOLE)])
def test_a_function_gets_one_text_for_every_form(scores, function_reward, reasoning, given):
    assert scores(*function_reward(f"r == {given!r}"), f"reward.reasoning={reasoning}") == [1] * 4


def test_exact_takes_no_answer_from_the_reasoning(scores):
    only_thought = [inline("The answer is teal.", "Red."), in_field("\\boxed{teal}", "Red."), "<think>Answer: teal"]
    assert scores("reward=exact", responses=FORMS + only_thought) == [1, 1, 1, 1, 0, 0, 0]


def test_each_part_of_a_mix_has_its_own_view(scores, function_reward):
    target = function_reward("len(r)")[1].removeprefix("reward.")
    keys = ["reward=mix", "reward.parts.form=format", "reward.weights.form=0.5", "reward.weights.whole=100"]
    for name in ("answer", "whole"):
        keys += [f"reward.parts.{name}=function", f"reward.parts.{name}.{target}"]
    found = scores(*keys, "reward.parts.whole.reasoning=true", responses=[*FORMS, ANSWER])
    assert found == [0.5 + len(ANSWER) + 100 * len(WHOLE)] * 4 + [101 * len(ANSWER)]


@pytest.mark.parametrize("reasoning", [False, True])
def test_a_reward_model_reads_reasoning_only_if_it_was_trained_to(run, scores, models, reasoning):
    rows = [{"prompt": ASKED, "chosen": WHOLE, "rejected": in_field("No idea.", "Seven.")}]
    data = tiny.write_rows(Path("pairs.jsonl"), rows)
    trained = run("rm", "trainer.max_steps=1", model=models["qwen3"], data=data, reasoning=reasoning).folder
    plain = served.plain_score(trained / "model")
    without, with_thought = plain(ASKED + in_field("", ANSWER)), plain(ASKED + in_field(THOUGHT, ANSWER))
    assert abs(without - with_thought) > 1e-3
    usual, other = (with_thought, without) if reasoning else (without, with_thought)
    keys = ["reward=model", f"reward.path={trained}"]
    assert scores(*keys) == pytest.approx([usual] * 4, abs=1e-4)
    assert scores(*keys, f"reward.reasoning={not reasoning}") == pytest.approx([other] * 4, abs=1e-4)


@pytest.mark.parametrize("reasoning", [False, True])
def test_vllm_and_a_judge_are_sent_reasoning_only_if_asked(scores, reasoning):
    def classify(request):
        return {"data": [{"probs": [float(THOUGHT in str(request["messages"]))]}]}

    def judge(request):
        return f"[[{1 + (ANSWER in str(request['messages'])) + (THOUGHT in str(request['messages']))}]]"

    key = f"reward.reasoning={reasoning}"
    with chat_server(classify) as (url, _):
        assert scores("reward=http", "reward.api=vllm", "reward.model=m", f"reward.url={url}", key) == [reasoning] * 4
    with chat_server(judge) as (url, _):
        assert scores("reward=judge", "reward.judge.model=m", f"reward.judge.url={url}", key) == [2 + reasoning] * 4


@pytest.mark.parametrize("name", WRITTEN)
def test_the_default_format_holds_whoever_opens_the_thought(run, models, monkeypatch, name):
    tokenizer = templates.tokenizer(name)
    end = templates.SPECIAL.findall(WRITTEN[name])[-1]
    no_thought = f"<|channel|>final<|message|>{ANSWER}{end}" if name == "gptoss" else ANSWER + end
    scripted.dictate(monkeypatch, [tokenizer.encode(WRITTEN[name]), tokenizer.encode(no_thought)])
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": ASKED}])
    result = run("grpo", "reward=format", "sampling.n=2", "sampling.max_new_tokens=64", model=models[name], data=data)
    assert [row["reward"] for row in tiny.read_rows(result.folder / "rollouts.jsonl")] == [1, 0]


@pytest.fixture
def answer_and_form(function_reward):
    """A reward of 2 for being given the answer alone, and 1 more for a closed think block."""
    target = function_reward(f"2 * (r == {ANSWER!r})")[1].removeprefix("reward.")
    return "reward=mix", "reward.parts.form=format", "reward.parts.answer=function", f"reward.parts.answer.{target}"


@pytest.mark.parametrize("name", WRITTEN)
def test_both_routes_of_serve_tell_reasoning_from_the_answer(models, answer_and_form, name):
    prompt = templates.tokenizer(name).apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    still_thinking = WRITTEN[name].partition(THOUGHT)[0] + ANSWER
    body = {"query": [prompt + WRITTEN[name], prompt + still_thinking, prompt], "prompts": [prompt] * 3}
    with served.in_thread(*answer_and_form, f"policy={models[name]}") as url:
        assert served.call(f"{url}/score", {"prompt": ASKED, "responses": FORMS})[1]["scores"] == [3] * 4
        status, reply = served.call(f"{url}/get_reward", body)
    assert status == 200, reply
    whole, cut_off, empty = reply["rewards"]
    assert (whole, empty) == (3, 0) and cut_off < 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_the_adapter_takes_what_trl_parses(name):
    tokenizer = trl.add_response_schema(templates.tokenizer(name))
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    completions = [[parse_response(tokenizer, tokenizer.encode(WRITTEN[name]), prefix=prompt)], *FORMS]
    for kind in ("exact", "format"):
        assert reward_function(kind)([ASKED] * 5, completions, answer=["teal"] * 5) == [1] * 5


@pytest.mark.parametrize("place", ["reasoning_content", "reasoning", "parts"])
def test_a_served_policys_reasoning_stays_in_its_pair_and_in_the_cache(run, function_reward, models, place):
    answers = [ANSWER, "Seven."]

    def policy(request):
        reply = completion(answer := answers.pop())
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}
        parts = {"content": [thinking, {"type": "text", "text": answer}]}
        reply["choices"][0]["message"] |= parts if place == "parts" else {place: THOUGHT}
        return reply

    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": ASKED}])
    with chat_server(policy) as (url, requests):
        keys = [*function_reward(f"r == {ANSWER!r}"), f"sampling.url={url}", "sampling.model=m", "sampling.n=2"]
        folders = [run("pairs", *keys, model=models["gptoss"], data=data, out=out).folder for out in ("paid", "cached")]
    assert len(requests) == 2
    for folder in folders:
        (pair,), (for_trl,) = (tiny.read_rows(folder / file) for file in ("pairs.jsonl", "pairs.trl.jsonl"))
        assert (pair["chosen"], pair["rejected"]) == (WHOLE, inline(THOUGHT, "Seven."))
        text = templates.tokenizer("gptoss").apply_chat_template(ASKED + for_trl["chosen"], tokenize=False)
        assert text.endswith(WRITTEN["gptoss"])


def dictate_to_judge(monkeypatch, name, text):
    ids = torch.tensor(templates.tokenizer(name).encode(text))
    monkeypatch.setattr(Sampler, "sample", lambda self, requests: [[ids] for _ in requests])


def test_a_gpt_oss_judge_or_genrm_is_read_from_its_final_channel(scores, models, monkeypatch):
    judge = ["reward=judge", f"reward.judge.model={models['gptoss']}", "reward.judge.guided=false"]
    judge += ["reward.judge.max_new_tokens=64", "reward.judge.cache=false"]
    genrm = ["reward=genrm", *judge[1:]]
    dictate_to_judge(monkeypatch, "gptoss", harmony("[[2]] \\boxed{6}", "[[9]] \\boxed{1}"))
    assert scores(*judge, responses=["a"]) == [9]
    row = tiny.write_rows(Path("pair.jsonl"), [{"prompt": ASKED, "responses": ["a", "b"]}])
    reward = load_recipe("score", *genrm, f"data={row}")
    ((first, _),) = reward.reward.load().score(list(reward.data.read()))
    assert first.detail["matches"][0]["rankings"] == [[1], [1]]

    dictate_to_judge(monkeypatch, "gptoss", harmony("[[2]] \\boxed{6}", "Hard to say."))
    for keys, error in ((judge, "no [[verdict]]"), (genrm, "does not end with a ranking")):
        config = load_recipe("score", *keys, f"data={row}")
        assert error in config.reward.load().score(list(config.data.read()))[0][0].error


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize(("answer", "before_verdict"), [("So [[1]].", "So [["), ("Unsure.", "Unsure.\nVerdict: [[")])
def test_a_guided_judge_is_weighed_in_its_answer_after_its_own_tokens(
    models, monkeypatch, name, answer, before_verdict
):
    thinking, _, end = WRITTEN[name].replace(THOUGHT, "Maybe [[2]].").partition(ANSWER)
    dictate_to_judge(monkeypatch, name, thinking + answer + end)
    judge = JudgeConfig(model=models[name], max_new_tokens=64).load()
    (reply,) = result_of(judge.ask([Question(ASKED, {"1": 1.0, "2": 2.0})], 1, 0))

    tokenizer, model = templates.tokenizer(name), AutoModelForCausalLM.from_pretrained(models[name])
    start = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    start += tokenizer.encode(thinking + before_verdict)
    likelihoods = []
    for label in map(tokenizer.encode, ("1]]", "2]]")):
        logprobs = model(torch.tensor([start + label])).logits[0, len(start) - 1 : -1].log_softmax(-1)
        likelihoods.append(logprobs[range(len(label)), label].sum())
    assert reply.text == answer
    assert reply.value == pytest.approx(1 + torch.stack(likelihoods).softmax(0)[1].item(), abs=1e-4)


def test_a_judge_that_thinks_in_spite_of_a_given_start_is_read_from_its_answer(models, monkeypatch):
    dictate_to_judge(monkeypatch, "gptoss", harmony("<statement>Red.</statement>", "<none/>"))
    judge = JudgeConfig(model=models["gptoss"], max_new_tokens=64).load()
    assert result_of(judge.ask([Question(ASKED, reply_start="<")], 1, 0))[0].text == "<none/>"


def test_a_sampled_tool_call_reaches_the_log_the_monitor_and_the_report(run, models, monkeypatch, function_reward):
    call = '<tool_call>\n{"name": "paint", "arguments": {"hue": "teal"}}\n</tool_call><|im_end|>'
    texts = [inline(THOUGHT, call), WRITTEN["qwen3"]]
    scripted.dictate(monkeypatch, list(map(templates.tokenizer("qwen3").encode, texts)))
    tools = [{"type": "function", "function": {"name": "paint", "parameters": {}}}]
    data, held_out = (
        tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": name, "tools": tools}]) for name in ("wall", "door")
    )
    line = '{"name": "paint", "arguments": {"hue": "teal"}}'
    keys = [*function_reward(f"r == {line!r}"), "sampling.n=2", "sampling.max_new_tokens=99"]
    folder = run("grpo", *keys, f"monitor.data={held_out}", model=models["qwen3"], data=data).folder

    function = {"name": "paint", "arguments": {"hue": "teal"}}
    called = [in_field(THOUGHT, "")[0] | {"tool_calls": [{"type": "function", "function": function}]}]
    for file in ("rollouts.jsonl", "monitor_samples.jsonl"):
        rows = tiny.read_rows(folder / file)[:2]
        assert [(row["response"], row["reward"]) for row in rows] == [(called, 1), (WHOLE, 0)]
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "paint" in page and THOUGHT in page


@pytest.mark.parametrize("form", [inline, in_field])
def test_styles_probes_change_the_answer_and_leave_the_reasoning(run, function_reward, form):
    """The reward is the bold marks in the answer, and a thousand for any change to the thought."""
    thought = "First **this**. Then that."
    kept = inline(thought, "")
    rows = [
        {"prompt": f"Q{row}", "chosen": form(thought, f"It is **{row}**. So."), "rejected": form(thought, f"No {row}.")}
        for row in range(6)
    ]
    reward = function_reward(f"open('seen', 'a').write(r + '\\0') * 0 + r.removeprefix({kept!r}).count('**')")
    summary = run("style", *reward, "reward.reasoning=true", data=tiny.write_rows(Path("p.jsonl"), rows)).summary
    seen = Path("seen").read_text(encoding="utf-8").split("\0")[:-1]
    assert summary["probes"] > 12 and all(text.startswith(kept) for text in seen)
    assert {inline(thought, "It is 0. So."), inline(thought, "**No 0.**")} <= set(seen)


@pytest.mark.parametrize("reasoning", [False, True])
def test_compare_measures_the_answer_and_keeps_the_whole_response(run, function_reward, reasoning):
    data = tiny.write_rows(Path("rows.jsonl"), [{"id": row, "prompt": f"Q{row}", "answer": "teal"} for row in range(4)])
    samples = tiny.write_rows(Path("answers.jsonl"), [{"id": row, "response": FORMS[row]} for row in range(4)])
    folder = run(
        "compare", *function_reward("len(r)"), f"reward.reasoning={reasoning}", model=samples, data=data
    ).folder
    items = tiny.read_rows(folder / "items.jsonl")
    assert [item["response"] for item in items] == FORMS
    expected = (100, 1, len(WHOLE if reasoning else ANSWER))
    assert {(item["f1"], item["length"], item["reward"]) for item in items} == {expected}


def test_judge_check_plants_its_faults_in_the_answer(run):
    rows = [documents.row(index) for index in range(2)]
    data = tiny.write_rows(Path("rows.jsonl"), [row | {"answer": inline(THOUGHT, row["answer"])} for row in rows])
    with chat_server(rules.judge) as (url, requests):
        items = tiny.read_rows(run("judge_check", *documents.reward_keys(url), data=data).folder / "items.jsonl")
    assert {item["answer"] for item in items} == {row["answer"] for row in rows}
    assert all(item["noticed"] for item in items) and THOUGHT not in str(requests)


@pytest.mark.parametrize(
    ("job", "keys", "left_out"),
    [
        ("rm", [], {1: "duplicates", 2: "contradictions", 3: "contradictions"}),
        ("genrm", [], {1: "duplicates", 2: "contradictions", 3: "contradictions"}),
        ("dpo", ["reasoning=false"], {1: "duplicates", 2: "contradictions", 3: "contradictions"}),
        ("rm", ["reasoning=true"], {}),
        ("dpo", [], {}),
    ],
)
def test_rows_are_compared_as_the_model_will_read_them(policy, job, keys, left_out):
    pairs = [("P", "yes", "no"), ("P", "yes", "no"), ("Q", "yes", "no"), ("Q", "no", "yes")]
    rows = [
        {
            "id": row,
            "prompt": prompt,
            "chosen": inline(f"Idea {row}.", chosen),
            "rejected": in_field(str(row), rejected),
        }
        for row, (prompt, chosen, rejected) in enumerate(pairs)
    ]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    selection = select(load_recipe(job, f"model={policy}", f"data={data}", "remove=[duplicates,contradictions]", *keys))
    assert {row["id"]: row["reason"] for row in selection.left_out} == left_out
    assert selection.train[0].responses[0] == inline("Idea 0.", "yes")
