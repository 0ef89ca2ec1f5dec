"""The `export` job: a trained model as one plain Hugging Face folder, with any adapter merged in."""

import shutil
from typing import Literal, TypedDict

import torch

from ..core.config import JobConfig
from ..core.files import replacing
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.chat.template import ChatTemplate
from ..models.loading.locations import ModelName, adapter_base, model_file, read_metadata
from ..models.loading.weights import is_scorer, load_merged


class ExportConfig(JobConfig):
    model: ModelName
    """A reward model or a policy: a run's folder, one of its checkpoints, or a model's folder."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the size, and rounds away updates that are small beside their weights."""


class ExportSummary(TypedDict):
    parameters: int
    merged_adapters: int


def export(config: ExportConfig, run: RunFolder) -> ExportSummary:
    scorer = is_scorer(config.model)
    chat = ChatTemplate(config.model, scorer=scorer)
    model = load_merged(chat, getattr(torch, config.dtype), scorer)
    if not scorer:
        model.generation_config.eos_token_id = sorted(chat.stop_ids)
    with replacing(run.path / "model") as folder:
        model.save_pretrained(folder)
        chat.save(folder, read_metadata(config.model))
        card = model_file(config.model, "README.md")
        if card and "\n- prefloop\n" in card.read_text(encoding="utf-8"):  # Any other describes an adapter or a base.
            shutil.copyfile(card, folder / "README.md")
    return {"parameters": model.num_parameters(), "merged_adapters": int(bool(adapter_base(config.model)))}


JOB = Job("export", ExportConfig, export, introduction="The model is in the folder model/, whole.")
