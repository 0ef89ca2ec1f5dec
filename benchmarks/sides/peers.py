"""The peer's side of each case: TRL's trainers, transformers' `generate`, and a plain batched forward."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from ..measure import Meter
from .settings import ALPHA, BETA, RANK, TRAINER, score_figures, step_figures, with_seeded_weights


def step(
    meter: Meter, job: str, model: str, data: str, sampling: dict[str, Any] | None = None, **options: Any
) -> dict[str, float]:
    """One optimiser step of TRL's trainer. `options` are the `attention` kernel, and fields of TRL's config."""
    network = _load(model, scorer=job == "rm")
    network.set_attn_implementation(options.pop("attention", "sdpa"))
    figures = _sample(meter, network, **sampling) if sampling else {}
    rows = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    trainer = trl_trainer(meter, job, network, AutoTokenizer.from_pretrained(model), rows, use_cpu=True, **options)
    with meter:
        trainer.train()
    return figures | step_figures(trainer)


def trl_trainer(meter: Meter, job: str, model: Any, tokenizer: Any, rows: list[dict[str, Any]], **options: Any) -> Any:
    class MeteredDPOTrainer(DPOTrainer):
        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            with meter:  # TRL does this in its constructor.
                return super()._precompute_ref_logps(*args, **kwargs)

    batch = options.pop("per_device_train_batch_size", len(rows))
    fields = TRAINER | {"bf16": False, "logging_steps": 1, "max_length": None, "output_dir": str(meter.folder)}
    fields |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": len(rows) // batch} | options
    task = "SEQ_CLS" if job == "rm" else "CAUSAL_LM"
    trainer = (RewardTrainer if job == "rm" else MeteredDPOTrainer)(
        model,
        args=RewardConfig(**fields) if job == "rm" else DPOConfig(beta=BETA, **fields),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type=task),
    )
    with_seeded_weights(trainer.model)
    return trainer


def sample(meter: Meter, model: str, sampling: dict[str, Any]) -> dict[str, float]:
    return _sample(meter, _load(model, scorer=False), **sampling)


def _sample(
    meter: Meter, model: Any, prompts: list[list[int]], n: int, tokens: int, file: str, **options: Any
) -> dict[str, float]:
    """Time `generate`, leading it to the tokens that prefloop drew so that the probabilities can be compared."""
    samples, losses = torch.tensor(json.loads(Path(file).read_bytes())), []

    def follow(so_far: Tensor, logits: Tensor) -> Tensor:
        wanted = samples[:, so_far.shape[1] - len(prompts[0])]
        losses.append(torch.nn.functional.cross_entropy(logits, wanted))
        return torch.full_like(logits, -torch.inf).scatter(1, wanted[:, None], 0)

    options |= {"do_sample": True, "top_k": 0, "num_return_sequences": n, "max_new_tokens": tokens}
    ids = torch.tensor(prompts)
    with meter:
        model.generate(
            ids, attention_mask=torch.ones_like(ids), eos_token_id=None, logits_processor=[follow], **options
        )
    return {"loss of the samples": float(sum(losses)) / tokens}


@torch.no_grad()
def score(meter: Meter, model: str, prompt: list[int], responses: list[list[int]], batch: int) -> dict[str, float]:
    network = with_seeded_weights(_load(model, scorer=True))
    network.config.pad_token_id = 0
    rows = torch.tensor([prompt + response for response in responses])
    with meter:
        scores = torch.cat([network(part, use_cache=False).logits[:, 0] for part in rows.split(batch)])
    return score_figures(scores)


def _load(model: str, scorer: bool) -> Any:
    if scorer:
        return AutoModelForSequenceClassification.from_pretrained(model, dtype=torch.float32, num_labels=1)
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
