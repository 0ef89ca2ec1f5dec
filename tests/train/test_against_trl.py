"""TRL's trainers as the oracle: one unit SGD step on the same weights and pairs shows the loss and every gradient."""

import pytest
import tiny
import torch
import trl
import weights
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

SETTINGS = weights.UNIT_SGD | {
    "output_dir": "trl",
    "per_device_train_batch_size": 8,
    "max_steps": 1,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
}


def assert_same_step(result, trainer, start):
    trainer.train()
    ours = weights.saved(result.folder)
    assert weights.largest_change(weights.saved(start), ours) > 1e-2
    torch.testing.assert_close(ours, dict(trainer.model.state_dict()), atol=2e-5, rtol=0)
    loss = tiny.read_rows(result.folder / "metrics.jsonl")[0]["loss"]
    assert loss == pytest.approx(trainer.state.log_history[0]["loss"], abs=1e-5)


@pytest.mark.parametrize("ce_weight", [0, 0.1])
def test_dpo_loss_and_gradients(run, policy, preferences, tmp_path, ce_weight):
    # Another reference than the policy, or the loss would be ln 2 whatever the log-probabilities are.
    reference = tiny.save(tmp_path / "reference", seed=1)
    keys = {"model": policy, "reference": reference, "data": preferences, "beta": 0.15, "ce_weight": ce_weight}
    result = run("dpo", *weights.sgd(max_steps=1), batch_size=8, micro_batch_tokens=120, **keys)
    trainer = trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(policy),
        AutoModelForCausalLM.from_pretrained(reference),
        args=trl.DPOConfig(beta=0.15, loss_type=["sigmoid", "sft"], loss_weights=[1, ce_weight], **SETTINGS),
        train_dataset=Dataset.from_list(tiny.preference_rows()),
        processing_class=AutoTokenizer.from_pretrained(policy),
    )
    assert_same_step(result, trainer, policy)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_reward_model_loss_and_gradients(run, preferences, tmp_path, architecture):
    start = tiny.save(tmp_path / "start", architecture, scorer=True)
    result = run("rm", *weights.sgd(max_steps=1), model=start, data=preferences, batch_size=8, micro_batch_tokens=200)
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(start),
        args=trl.RewardConfig(**SETTINGS),
        train_dataset=Dataset.from_list(tiny.preference_rows()),
        processing_class=AutoTokenizer.from_pretrained(start),
    )
    assert_same_step(result, trainer, start)
