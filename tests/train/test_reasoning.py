"""Tiny models that `sft` taught to reason under real templates, through `pairs`, `dpo` and `grpo`."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import templates
import tiny
import torch

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.models import passes
from prefloop.models.sampling.sampler import Sampler


class Family(NamedTuple):
    architecture: str
    turn: str
    """What the real model writes after its prompt."""
    shows_thought: bool
    """Whether the stock template renders a last turn's reasoning. DeepSeek's strips it."""


FAMILIES = {
    "qwen3_5_think": Family("qwen3_5_text", "{thought}\n</think>\n\n{answer}<|im_end|>", True),
    "deepseek_r1_distill": Family("qwen2", "{thought}\n</think>\n\n{answer}<｜end▁of▁sentence｜>", False),
    "gptoss": Family(
        "gpt_oss",
        "<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>{answer}<|return|>",
        True,
    ),
}
THOUGHT = "Hm."
SCORES = {"red": 0.0, "blue": 1.0, "the": 2.0}
ODDLY_SPELT = "the"  # The model learns to write it letter by letter, although the tokenizer has a shorter way.
PROMPTS = [{"id": name, "prompt": f"{name}?"} for name in "AB"]
SAMPLING = ("sampling.n=8", "sampling.max_new_tokens=40", "sampling.temperature=0.5", "sampling.top_p=1")
REWARD = f"""import json
def reward(prompt, responses):
    with open("seen.jsonl", "a") as seen:
        seen.writelines(json.dumps(response) + "\\n" for response in responses)
    return [{SCORES}.get(response.split()[-1]) for response in responses]
"""


class Thinker(NamedTuple):
    template: str
    model: Path
    prompts: str
    answers: dict[tuple[int, ...], str]
    """The answer in each of the turns that it was taught, by the turn's ids."""


def inline(answer):
    return f"<think>\n{THOUGHT}\n</think>\n\n{answer}"


def turn_ids(tokenizer, family, answer):
    text = family.turn.format(thought=THOUGHT, answer=answer)
    if answer != ODDLY_SPELT:
        return tuple(tokenizer.encode(text))
    before, _, after = text.rpartition(answer)
    ids = (*tokenizer.encode(before), *tokenizer.convert_tokens_to_ids(list(answer)), *tokenizer.encode(after))
    assert tokenizer.decode(ids) == text and list(ids) != tokenizer.encode(text)
    return ids


@pytest.fixture(
    scope="module", params=["qwen3_5_think", "deepseek_r1_distill", pytest.param("gptoss", marks=pytest.mark.slow)]
)
def thinker(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    family, tokenizer = FAMILIES[name], templates.tokenizer(name)
    answers = {turn_ids(tokenizer, family, answer): answer for answer in SCORES}
    rows = []
    for prompt in PROMPTS:
        for ids, answer in answers.items():
            spelling = {"sampled_ids": [ids]} if answer == ODDLY_SPELT else {}
            rows.append({"prompt": prompt["prompt"], "response": inline(answer)} | spelling)
    start = templates.save(folder / "start", name, architecture=family.architecture, initializer_range=0.05)
    keys = [f"model={start}", f"data={tiny.write_rows(folder / 'lessons.jsonl', rows)}", f"out={folder / 'sft'}"]
    keys += ["batch_size=6", "trainer.max_steps=50", "trainer.learning_rate=2e-2", "trainer.save_strategy=no"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFLOOP_CACHE", str(folder / "cache"))
        taught = run_job(load_recipe("sft", *keys))
    return Thinker(name, taught.folder, tiny.write_rows(folder / "prompts.jsonl", PROMPTS), answers)


@pytest.fixture
def sampled(monkeypatch):
    """Gains the ids of the prompt and the response for all that the sampler returns."""
    found, sample = [], Sampler.sample

    def recording(self, requests):
        results = sample(self, requests)
        for request, responses in zip(requests, results, strict=True):
            found.extend((tuple(request.prompt.tolist()), tuple(ids.tolist())) for ids in responses)
        return results

    monkeypatch.setattr(Sampler, "sample", recording)
    return found


@pytest.fixture
def trained(monkeypatch):
    """Gains the ids of the prompt and of the tokens in the loss for each response in a pass with gradients."""
    found, stock = [], passes.trained_ids

    def recording(groups):
        for group in groups if torch.is_grad_enabled() else ():
            found.extend((tuple(group.prompt.tolist()), tuple(ids.tolist())) for ids in stock([group]))
        return stock(groups)

    monkeypatch.setattr(passes, "trained_ids", recording)
    return found


@pytest.fixture
def job(run, thinker):
    """Runs a job on the thinker's prompts, with a reward that writes what it is given to seen.jsonl."""
    Path("recording.py").write_text(REWARD, encoding="utf-8")
    keys = ["reward=function", "reward.target=recording.py:reward", f"data={thinker.prompts}", f"model={thinker.model}"]
    return lambda recipe, *more: run(recipe, *keys, *SAMPLING, *more)


def seen():
    return Counter(tiny.read_rows(Path("seen.jsonl")))


def test_pairs_scores_the_answers_and_dpo_trains_the_sampled_ids(job, run, thinker, sampled, trained):
    pairs = job("pairs", "out=pairs").folder
    assert seen() == Counter(thinker.answers[ids] for _, ids in sampled)

    expected = []
    for prompt in dict.fromkeys(prompt for prompt, _ in sampled):
        ranked = sorted(
            (ids for asked, ids in sampled if asked == prompt), key=lambda ids: SCORES[thinker.answers[ids]]
        )
        expected += [(prompt, ranked[-1]), (prompt, ranked[0])]
    assert ODDLY_SPELT in [thinker.answers[ids] for _, ids in expected]
    run("dpo", "batch_size=2", "trainer.max_steps=1", model=thinker.model, data=pairs)
    assert Counter(trained) == Counter(expected)

    stock, family = templates.tokenizer(thinker.template), FAMILIES[thinker.template]
    for row, (_, ids) in zip(tiny.read_rows(pairs / "pairs.trl.jsonl"), expected[::2], strict=True):
        text = stock.apply_chat_template(row["prompt"] + row["chosen"], tokenize=False)
        if family.shows_thought:
            assert text.rstrip().endswith(family.turn.format(thought=THOUGHT, answer=thinker.answers[ids]))
        else:
            assert row["chosen"][0]["content"] == inline(thinker.answers[ids])

    Path("seen.jsonl").unlink()
    again = job("pairs", f"samples={pairs / 'scored.jsonl'}", "reward.reasoning=true", "out=again").folder
    assert seen() == Counter(inline(thinker.answers[ids]) for _, ids in sampled)
    for file in ("pairs.jsonl", "pairs.trl.jsonl"):
        assert tiny.read_rows(again / file) == tiny.read_rows(pairs / file)


@pytest.mark.parametrize("reasoning", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_grpo_rewards_the_answers_and_trains_the_sampled_ids(job, thinker, sampled, trained, reasoning):
    result = job("grpo", "batch_size=2", "trainer.max_steps=2", f"reward.reasoning={reasoning}")
    answers = [thinker.answers[ids] for _, ids in sampled]
    assert len(answers) == 32 and set(answers) == set(SCORES)
    assert seen() == Counter(map(inline, answers) if reasoning else answers)
    assert Counter(trained) == Counter(sampled)
    logged = tiny.read_rows(result.folder / "rollouts.jsonl")
    assert Counter(row["response"] for row in logged) == Counter(map(inline, answers))
