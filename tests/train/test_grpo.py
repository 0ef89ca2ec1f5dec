"""`grpo` beside TRL's `GRPOTrainer`. What it shares with `ppo` and `rloo` is in test_on_policy.py."""

from pathlib import Path
from statistics import fmean

import pytest
import scripted
import tiny
import torch
import trl
import weights
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.errors import UserError
from prefloop.models.loading import reference as references

IN_TRLS_WORDS = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
}


def metrics(result):
    return tiny.read_rows(result.folder / "metrics.jsonl")


@pytest.mark.parametrize(("epochs", "kl_coef"), [(1, 0), (2, 0.1)])
@pytest.mark.parametrize("loss", IN_TRLS_WORDS)
def test_a_step_equals_that_of_trls_trainer(align, policy, tmp_path, monkeypatch, loss, epochs, kl_coef):
    """In a second update on the same rollouts the ratios are no longer 1, so the clipping counts too."""
    asked, reference = scripted.dictate(monkeypatch), tiny.save(tmp_path / "reference", seed=1)
    keys = [*weights.sgd(learning_rate=0.1, max_steps=1), "sampling.n=4", "sampling.temperature=0.7", "batch_size=3"]
    keys += [f"kl_coef={kl_coef}", f"reference={reference}"] if kl_coef else []
    ours = align("grpo", *keys, reward="len(r)", loss=loss, epochs=epochs, micro_batch_tokens=70)

    def rollouts(prompts, trainer):
        responses = [scripted.RESPONSES[row % 4] for row in range(len(prompts))]
        return {"prompt_ids": [asked[int(prompt)] for prompt in prompts], "completion_ids": responses, "logprobs": None}

    settings = weights.UNIT_SGD | IN_TRLS_WORDS[loss] | {"learning_rate": 0.1, "use_cpu": True, "bf16": False}
    settings |= {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 6}
    settings |= {"temperature": 0.7, "beta": kl_coef, "num_iterations": epochs, "max_steps": epochs, "logging_steps": 1}
    with pytest.warns(UserWarning, match="rollout_func"):
        theirs = trl.GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(policy),
            lambda completions, **_: [float(len(text)) for text in completions],
            trl.GRPOConfig("trl", save_strategy="no", **settings),
            Dataset.from_dict({"prompt": ["0", "1", "2"]}),
            processing_class=AutoTokenizer.from_pretrained(policy),
            rollout_func=rollouts,
        )
    if kl_coef:
        theirs.ref_model.load_state_dict(weights.saved(reference))
    theirs.train()

    assert weights.largest_change(weights.saved(policy), weights.saved(ours.folder)) > 1e-2
    torch.testing.assert_close(weights.saved(ours.folder), dict(theirs.model.state_dict()), atol=2e-5, rtol=0)
    (logged,) = metrics(ours)
    assert logged["loss"] == pytest.approx(fmean(row["loss"] for row in theirs.state.log_history[:epochs]), abs=1e-5)
    assert (logged["clip_fraction"] > 0) == (epochs > 1)


def test_by_default_no_reference_is_loaded_and_no_kl_is_reported(align, monkeypatch):
    monkeypatch.setattr(references, "load_like", lambda *_: pytest.fail("A reference was loaded."))
    result = align("grpo", "trainer.max_steps=2")
    assert not any("kl" in row for row in [*metrics(result), *tiny.read_rows(result.folder / "rollouts.jsonl")])
    assert result.summary["last_quarter"].keys() == {"reward", "tokens"}
    assert all(row["entropy"] > 1 for row in metrics(result))


def test_each_part_of_a_mix_is_logged(align, monkeypatch):
    tokenizer = tiny.tokenizer()
    scripted.dictate(monkeypatch, [[*tokenizer.encode(text), scripted.END] for text in ("4", "5", "six", "4")])
    data = tiny.write_rows(Path("sums.jsonl"), [{"prompt": "2 + 2?", "answer": "4"}])
    keys = ["reward=mix", "reward.parts.right=exact", "reward.parts.digit=format", "reward.parts.digit.pattern=[0-9]"]
    result = align("grpo", *keys, "reward.weights.digit=0.5", "sampling.n=4", reward=None, data=data)
    (logged,) = metrics(result)
    assert [logged[name] for name in ("reward/right", "reward/digit", "reward")] == [0.5, 0.75, 0.875]
    parts = result.summary["last_quarter"]["parts"]
    assert {name: estimate["value"] for name, estimate in parts.items()} == {"right": 0.5, "digit": 0.75}


def test_settings_without_an_effect_are_refused(align, policy):
    for key, message in {
        f"reference={policy}": "reference: has no effect at kl_coef=0",
        "mini_batches=5": "mini_batches: is more than",
        "sampling.n=1": "sampling.n",
        "kl_target=1": "`kl_coef`, which must be above 0",
    }.items():
        with pytest.raises(UserError, match=message):
            align("grpo", key)
