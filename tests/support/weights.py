"""Comparing what training did to a model."""

import json
import shutil
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

# One step of this changes each weight by exactly minus its gradient. Adam and clipping would hide a wrong scale.
UNIT_SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}


def trainer_keys(**fields):
    return [f"trainer.{name}={value}" for name, value in fields.items()]


def sgd(**fields):
    return trainer_keys(**UNIT_SGD | fields)


def saved(folder):
    """All tensors of a file, of a model folder, or of a run's model."""
    if Path(folder).is_file():
        return load_file(folder)
    folder = Path(folder) / "model" if (Path(folder) / "model").is_dir() else Path(folder)
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def largest_change(before, after):
    return max(float((after[key] - before[key]).abs().max()) for key in before)


def assert_same(actual, expected, atol=1e-5):
    torch.testing.assert_close(saved(actual), saved(expected), atol=atol, rtol=0)


def interrupt(folder, after):
    """Make a finished run into one that was killed after the checkpoint of this step."""
    folder = Path(folder)
    for later in [folder / "model", *folder.glob("checkpoints/checkpoint-*")]:
        if later.name == "model" or int(later.name.partition("-")[2]) > after:
            shutil.rmtree(later)
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | {"status": "running"}))


def assert_loads_plainly(folder, start, scorer=False):
    """Check that transformers or peft loads what the files hold. Returns how far training has moved the weights."""
    folder, tensors = folder / "model", saved(folder)
    if (folder / "adapter_config.json").exists():
        kind = AutoPeftModelForSequenceClassification if scorer else AutoPeftModelForCausalLM
        loaded = kind.from_pretrained(folder, **{"num_labels": 1} if scorer else {}).state_dict()
        loaded = {key.replace(".modules_to_save", "").replace(".default", ""): value for key, value in loaded.items()}
        moved = max(float(tensor.abs().max()) for key, tensor in tensors.items() if "lora_B" in key)
    else:
        loaded = (AutoModelForSequenceClassification if scorer else AutoModelForCausalLM).from_pretrained(folder)
        loaded, moved = loaded.state_dict(), largest_change(saved(start), tensors)
    for key, tensor in tensors.items():
        if "." in key:  # Not PPO's value head.
            assert tensor.numel() and torch.equal(loaded[key], tensor), key
    return moved
