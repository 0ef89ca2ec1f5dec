import pytest
import scripted
import tiny
import torch
import trl
import weights
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.core.errors import UserError


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_equals_that_of_trls_own_trainer(rloo, policy, tmp_path, monkeypatch, budget):
    asked, reference = scripted.dictate(monkeypatch), tiny.save(tmp_path / "reference", seed=1)
    keys = (*weights.sgd(learning_rate=0.1, max_steps=1), "sampling.temperature=0.7", "kl_coef=0.1", "batch_size=3")
    result = rloo(*keys, reward="len(r)", reference=reference, micro_batch_tokens=budget)

    class Stock(trl.RLOOTrainer):
        def _generate(self, prompts):
            ids = [scripted.RESPONSES[row % 4] for row in range(len(prompts))]
            return [asked[int(prompt)] for prompt in prompts], ids, tokenizer.batch_decode(ids, True)

    tokenizer = AutoTokenizer.from_pretrained(policy)
    settings = weights.UNIT_SGD | {"learning_rate": 0.1, "max_steps": 1, "use_cpu": True, "bf16": False}
    stock = Stock(
        AutoModelForCausalLM.from_pretrained(policy),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.RLOOConfig("trl", per_device_train_batch_size=12, num_generations=4, temperature=0.7, beta=0.1, **settings),
        Dataset.from_dict({"prompt": ["0", "1", "2"]}),
        processing_class=tokenizer,
    )
    stock.ref_model.load_state_dict(weights.saved(reference))
    stock.train()
    assert weights.largest_change(weights.saved(policy), weights.saved(result.folder)) > 1e-2
    torch.testing.assert_close(weights.saved(result.folder), dict(stock.model.state_dict()), atol=2e-5, rtol=0)


def test_a_response_without_others_is_refused(rloo):
    with pytest.raises(UserError, match=r"sampling\.n"):
        rloo("sampling.n=1")
