"""One GRPO step on one prompt, from sampling to the update: prefloop's `grpo`, and TRL's `GRPOTrainer`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from prefloop.core.run_folder import RunFolder
from prefloop.models.loading.weights import load_trainable
from prefloop.models.sampling.generation import SamplingConfig
from prefloop.models.sampling.rollouts import OwnSampler
from prefloop.train.engine.trainer import Engine
from prefloop.train.grpo import Grpo, GrpoConfig
from prefloop.train.rl.on_policy import Task

from ..measure import Meter
from .settings import ALPHA, RANK, TRAINER, step_figures, with_seeded_weights

REWARD = "def characters(prompt, responses):\n    return [len(response) for response in responses]\n"
PLAIN_TOKEN = 100


def ours(meter: Meter, model: str, data: str, n: int, tokens: int, file: str) -> dict[str, float]:
    """The rollouts go to `file`, for the peer to follow."""
    (meter.folder / "reward.py").write_text(REWARD)
    keys = {
        "model": model,
        "data": data,
        "lora": {"rank": RANK, "alpha": ALPHA},
        "trainer": TRAINER | {"use_cpu": True},
    }
    keys |= {"reward": {"kind": "function", "target": f"{meter.folder}/reward.py:characters"}}
    config, run = (
        GrpoConfig.model_validate(keys | {"sampling": {"n": n, "max_new_tokens": tokens}}),
        RunFolder(meter.folder),
    )
    task = Task.of(config, run)
    policy = with_seeded_weights(load_trainable(task.chat, config.lora, bf16=False))
    engine = Engine(policy, task.args, config, task.chat, run, Grpo(config, task))

    class FullLength(OwnSampler):
        """Samples past the end of the turn, and puts a plain token in its place, where TRL would cut the rollout."""

        def sample(self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig) -> list[Any]:
            (rollouts,) = super().sample(prompts, seeds, sampling)
            ids = torch.stack(rollouts)
            ids[torch.isin(ids, torch.tensor(list(task.chat.stop_ids)))] = PLAIN_TOKEN
            Path(file).write_text(json.dumps(ids.tolist()))
            return [list(ids)]

    engine.source = FullLength(policy, stop_ids=())
    with meter:
        engine.trainer.train()
    return _figures(engine.trainer)


def peer(meter: Meter, model: str, data: str, n: int, tokens: int, file: str, rows_a_pass: int) -> dict[str, float]:
    """`generate` does all its work, and is led to the tokens that prefloop drew."""
    rollouts, tokenizer = torch.tensor(json.loads(Path(file).read_bytes())), AutoTokenizer.from_pretrained(model)
    steps = iter(rollouts.T)

    def follow(so_far: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter(1, next(steps)[:, None], 0)

    def characters(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        return [len(tokenizer.decode(ids, True, clean_up_tokenization_spaces=False)) for ids in completion_ids]

    fields = TRAINER | {"use_cpu": True, "bf16": False, "logging_steps": 1, "loss_type": "grpo"}
    fields |= {"per_device_train_batch_size": rows_a_pass, "gradient_accumulation_steps": n // rows_a_pass}
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        characters,
        GRPOConfig(str(meter.folder), num_generations=n, max_completion_length=tokens, **fields),
        Dataset.from_list([json.loads(Path(data).read_bytes())]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    policy = with_seeded_weights(trainer.model)
    policy.generate = partial(policy.generate, logits_processor=[follow])
    with meter:
        trainer.train()
    return _figures(trainer)


def _figures(trainer: Any) -> dict[str, float]:
    """The loss is 0 but for rounding, since the advantages sum to 0, so the reward stands in its place."""
    return {"reward": trainer.state.log_history[0]["reward"], "gradient norm": step_figures(trainer)["gradient norm"]}
