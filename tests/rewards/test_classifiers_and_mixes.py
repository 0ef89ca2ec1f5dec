import multiprocessing
from statistics import pstdev

import pytest
import served
import tiny
import torch
import trl
from datasets import Dataset
from server import chat_server
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

from prefloop.core.errors import UserError
from prefloop.rewards.for_trl import reward_function

ROWS = [{"prompt": "a b c", "responses": ["b", "c a a b c", ""]}, {"prompt": "c", "responses": ["a a", "b b b b"]}]
LABELS = {0: "Bad", 1: "Fine", 2: "Good"}


@pytest.fixture
def scores(run, tmp_path):
    def scores(*keys, rows=ROWS):
        result = run("score", *keys, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
        return [score for row in tiny.read_rows(result.folder / "scores.jsonl") for score in row["scores"]]

    return scores


def classifier(folder, architecture, **settings):
    config = tiny.model(architecture).config
    config.update({"id2label": LABELS} | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = BertTokenizer({w: i for i, w in enumerate(words)}) if architecture == "bert" else tiny.tokenizer()
    tokenizer.save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("architecture", "form", "problem"),
    [("bert", "pair", None), ("bert", "response", "multi_label_classification"), ("llama", "chat", None)],
)
def test_a_classifiers_label_is_scored_by_its_log_odds(scores, architecture, form, problem):
    model, tokenizer = classifier("classifier", architecture, problem_type=problem)
    expected = []
    for prompt, response in ((row["prompt"], response) for row in ROWS for response in row["responses"]):
        if form == "chat":
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        else:
            inputs = tokenizer(*[[prompt], [response]][form == "response" :], return_tensors="pt")
        logits = model(**inputs).logits[0].detach()
        expected.append(float(torch.logit((logits.sigmoid() if problem else logits.softmax(0))[2])))
    keys = ["reward=model", "reward.path=classifier", f"reward.input={form}"]
    assert scores(*keys, "reward.label=good") == pytest.approx(expected, abs=1e-4)
    for wrong in ([], ["reward.label=great"]):
        with pytest.raises(UserError, match="one of Bad, Fine, Good"):
            scores(*keys, *wrong)


@pytest.fixture
def mix(tmp_path):
    source = "def length(p, responses): return [len(r) for r in responses]\n"
    source += "def a(p, responses): return [r.count('a') if r else None for r in responses]\n"
    (tmp_path / "parts.py").write_text(source)
    parts = [key for n in ("length", "a") for key in (f"{n}=function", f"{n}.target=parts.py:{n}")]
    return ["reward=mix", *(f"reward.parts.{key}" for key in parts), "reward.weights.length=-0.5"]


def test_a_mix_is_a_weighted_sum_and_fails_where_a_part_does(scores, mix):
    assert scores(*mix) == [-0.5, -2.5, None, 0.5, -3.5]
    assert scores(*mix, "reward.weights.a=0") == [-0.5, -4.5, 0, -1.5, -3.5]
    assert scores(*mix, "reward.normalise=group") == [-0.5, 0.5, None, 1.5, -1.5]
    sd = pstdev([1, 9, 0, 3, 7])
    expected = [-0.5 * (length - 4) / sd + (a - 1) for length, a in ((1, 0), (9, 2), (3, 2), (7, 0))]
    actual = scores(*mix, "reward.normalise=data", "reward.data=rows.jsonl", "reward.data.limit=2")
    assert actual[:2] + actual[3:] == pytest.approx(expected)


def test_a_judge_in_a_mix_has_its_usage_recorded_and_forecast(run, mix, preferences):
    with chat_server(lambda request: "[[7]]") as (url, _):
        mix += ["reward.parts.llm=judge", "reward.parts.llm.judge.model=m", f"reward.parts.llm.judge.url={url}"]
        forecast = run("score", *mix, data=preferences, dry_run=True).summary["forecast"]
        folder = run("score", *mix, data=preferences).folder
    assert (
        forecast["reward.parts.llm.judge"]["calls"]["value"] == tiny.read_rows(folder / "usage.jsonl")[0]["calls"] == 16
    )
    assert tiny.read_rows(folder / "scores.jsonl")[0]["scores"] == [7 - 1.5, 7 - 1]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("reward.weights.lenght=1", "weights.lenght names none of the parts"),
        ("reward.normalise=data", "`data` is required"),
        ("reward.parts.a.targte=x", "reward.parts.a.targte: is not a known key"),
        ("reward.parts.a.target=parts.py:b", "reward.parts.a.target: parts.py has no function b"),
    ],
)
def test_a_mistake_in_a_mix_is_named_by_its_key(scores, mix, key, message):
    with pytest.raises(UserError, match=message):
        scores(*mix, key)


def test_an_error_two_rewards_deep_carries_the_whole_key(scores, mix, policy):
    inner = [key.replace("reward", "reward.base", 1) for key in mix]
    keys = ["reward=debiased", "reward.prefer.length=1", *inner]
    with pytest.raises(UserError) as raised:
        scores(*keys, "reward.base.parts.a.target=parts.py:b")
    assert (raised.value.key, raised.value.message) == ("reward.base.parts.a.target", "parts.py has no function b")
    with pytest.raises(UserError, match="is not a trained reward model") as raised:  # An error that names no key.
        scores(*keys, "reward.base.parts.rm=model", f"reward.base.parts.rm.path={policy}")
    assert raised.value.key == "reward.base.parts.rm"


def test_a_reward_that_compares_sees_a_prompts_completions_on_all_ranks(mix, tmp_path):
    parts = {"length": {"kind": "function", "target": "parts.py:length"}}
    function, context = reward_function("mix", parts=parts, normalise="group"), multiprocessing.get_context("fork")
    results = context.Queue()

    def rank(number):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=number, world_size=2)
        results.put((number, function(["Q", "Q"], ["a" * (1 + 6 * number)] * 2)))
        torch.distributed.barrier()

    for process in (ranks := [context.Process(target=rank, args=(number,), daemon=True) for number in range(2)]):
        process.start()
    assert dict(results.get(timeout=60) for _ in ranks) == {0: [-1, -1], 1: [1, 1]}


def test_trls_own_trainer_takes_any_reward(policy, scorer, function_reward, tmp_path):
    target = function_reward("meta['bonus']")[1].partition("=")[2]
    parts = {"rm": {"kind": "model", "path": scorer}, "bonus": {"kind": "function", "target": target}}
    rows = [{"prompt": row["prompt"], "bonus": index} for index, row in enumerate(tiny.preference_rows(2))]
    plain, expected = served.plain_score(scorer), []

    def witness(prompts, completions, bonus, **_):
        expected.extend(plain(p + c) + b for p, c, b in zip(prompts, completions, bonus, strict=True))
        return [0.0] * len(prompts)

    settings = {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 6, "max_steps": 1}
    args = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", **settings)
    trainer = trl.GRPOTrainer(policy, [reward_function("mix", parts=parts), witness], args, Dataset.from_list(rows))
    trainer.train()
    assert list(trainer._logs["rewards"]["prefloop_mix"]) == pytest.approx(expected, abs=1e-4)
    assert len(expected) == 6
