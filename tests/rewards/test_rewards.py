from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.errors import RunError, UserError
from prefloop.models.chat.template import ChatTemplate
from prefloop.models.loading.weights import load_scorer


def scores(result):
    return [row["scores"] for row in tiny.read_rows(result.folder / "scores.jsonl")]


def test_a_function_gets_messages_texts_and_meta_and_its_failures_stay_failures(run, function_reward):
    rows = [
        {"id": "b", "prompt": "Q", "responses": ["x", "none", "nan"], "bonus": 10},
        {"id": 1, "prompt": "QQ", "response": "yy", "bonus": 0},
    ]
    expression = "{'none': None, 'nan': float('nan')}.get(r, len(r) + len(prompt[0]['content']) + meta['bonus'])"
    result = run("score", *function_reward(expression), data=tiny.write_rows(Path("rows.jsonl"), rows))
    assert scores(result) == [[12, None, None], [4]]
    assert [row["id"] for row in tiny.read_rows(result.folder / "scores.jsonl")] == ["b", 1]
    assert (result.summary["failures"], result.summary["score"]["value"]) == (2, 8)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(prompt, responses): return [1.0]", "must return a number or None for each of the 2"),
        ("def reward(prompt, responses): return 1.0", "must return a number"),
        ("def reward(prompt, responses):\n    return {}['x']", r"failed on row 0: KeyError: 'x' \(r.py, line 2\)"),
        ("def other(): pass", "has no function reward"),
        ("def reward(", "did not load: SyntaxError"),
    ],
)
def test_a_faulty_function_is_named(run, preferences, source, message):
    Path("r.py").write_text(source)
    with pytest.raises(UserError, match=f"reward.target: .*{message}"):
        run("score", "reward=function", "reward.target=r.py:reward", data=preferences)


def test_a_reward_that_scores_nothing_is_no_finished_run(run, preferences, function_reward):
    with pytest.raises(RunError, match="failed on 16 of 16"):
        run("score", *function_reward("None"), data=preferences)


def test_an_interrupted_run_scores_only_what_is_missing(run):
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Q", "response": str(n)} for n in range(100)])
    Path("r.py").write_text(
        "from pathlib import Path\n"
        "def reward(prompt, responses):\n"
        "    resumed = Path('resumed').exists()\n"
        "    assert resumed or responses != ['70']\n"
        "    return [int(responses[0]) + 1000 * resumed]\n"
    )
    keys = ("reward=function", "reward.target=r.py:reward", f"data={data}", "out=out")
    with pytest.raises(UserError, match="row 70"):
        run("score", *keys)
    with next(Path("out/progress").iterdir()).open("a") as stream:
        stream.write('[[{"value": 1')  # As a kill in the middle of a write leaves it.
    Path("resumed").touch()
    assert scores(run("score", *keys)) == [[n + 1000 * (n >= 64)] for n in range(100)]


@pytest.mark.parametrize("lora", ["none", "default"])
def test_the_implicit_reward_is_the_log_ratio_through_the_end_token(run, policy, preferences, lora):
    trained = run("dpo", "trainer.learning_rate=1e-2", model=policy, data=preferences, lora=lora).folder
    tokenizer = AutoTokenizer.from_pretrained(policy)
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (trained / "model", policy)]

    def log_ratio(prompt, response):
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(prompt + response, return_tensors="pt")["input_ids"][:, :-1]
        assert ids[0, -1] == tokenizer.eos_token_id
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        ours, reference = (model(ids, labels=labels).loss.item() for model in models)
        return (reference - ours) * (ids.shape[1] - start)

    expected = [
        [log_ratio(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in tiny.preference_rows()
    ]
    actual = scores(run("score", "reward=implicit", f"reward.path={trained}", data=preferences))
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), atol=1e-3, rtol=0)
    assert abs(expected[0][0]) > 0.1


def test_the_implicit_reward_needs_the_very_reference(run, policy, preferences, tmp_path):
    with pytest.raises(UserError, match=r"reward\.reference: is required"):
        run("score", "reward=implicit", f"reward.path={policy}", data=preferences)
    trained = run("dpo", model=tiny.save(tmp_path / "start"), data=preferences).folder
    tiny.save(tmp_path / "start", seed=1)
    with pytest.raises(UserError, match="has changed since"):
        run("score", "reward=implicit", f"reward.path={trained}", data=preferences)


def test_a_model_without_a_trained_head_is_no_reward_and_a_reward_model_is_no_policy(run, policy, scorer, preferences):
    with pytest.raises(UserError, match="is not a trained reward model: it has no weights for score"):
        run("score", "reward=model", f"reward.path={policy}", data=preferences)
    with pytest.raises(UserError, match="is a reward model, and a language model is needed"):
        run("dpo", model=scorer, data=preferences)


def test_the_head_runs_in_fp32_in_a_bf16_model(scorer):
    head = load_scorer(ChatTemplate(scorer, scorer=True)).bfloat16().score
    states = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = head(states)
    torch.testing.assert_close(actual, (states.double() @ head.weight.double().T).float())
