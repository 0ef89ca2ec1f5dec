"""Both sides of an SFT step on all of the assistant's turns."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from prefloop.core.run_folder import RunFolder
from prefloop.models.chat.template import ChatTemplate
from prefloop.models.loading.weights import load_trainable
from prefloop.train.engine.trainer import Engine
from prefloop.train.examples import Examples
from prefloop.train.sft import Sft, SftConfig

from ..measure import Meter
from .settings import ALPHA, RANK, TRAINER, step_figures, with_seeded_weights


def ours(meter: Meter, model: str, data: str) -> dict[str, float]:
    """One optimiser step of `sft turns=all` on all of `data`."""
    os.environ["PREFLOOP_CACHE"] = str(meter.folder)
    keys = {"model": model, "data": data, "lora": {"rank": RANK, "alpha": ALPHA}, "batch_size": 1024}
    config = SftConfig.model_validate(keys | {"turns": "all", "trainer": TRAINER | {"use_cpu": True}})
    args, chat = config.training_arguments(meter.folder), ChatTemplate(model)
    examples = Examples("data", config.data, chat, all_turns=True, budget=config.micro_batch_tokens)
    network = load_trainable(chat, config.lora, bf16=False)
    trainer = Engine(network, args, config, chat, RunFolder(meter.folder), Sft(network, examples, None)).trainer
    with_seeded_weights(network)
    with meter:
        trainer.train()
    return step_figures(trainer)


def peer(meter: Meter, model: str, data: str, **options: Any) -> dict[str, float]:
    """The same step with TRL's `assistant_only_loss`, by default a row in each pass. `options` go to its config."""
    rows = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    fields = TRAINER | {"use_cpu": True, "bf16": False, "logging_steps": 1, "output_dir": str(meter.folder)}
    fields |= {"assistant_only_loss": True, "max_length": None, "pad_to_multiple_of": None}
    # A step ends with the epoch, however few passes that has.
    fields |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows)}
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=SFTConfig(**fields | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    with_seeded_weights(trainer.model)
    with meter:
        trainer.train()
    return step_figures(trainer)
