"""The `export` job: a trained model as one plain Hugging Face folder, with any adapter merged in."""

import shutil
from typing import Literal, TypedDict

import torch

from ..core.config import JobConfig
from ..core.errors import UserError
from ..core.files import replacing
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.chat.template import ChatTemplate
from ..models.loading.form import Form
from ..models.loading.heads import VALUE_HEAD_FILES, is_scorer
from ..models.loading.locations import ModelName, adapter_base, model_file, read_metadata
from ..models.loading.weights import load_merged
from .engine.saving import writing


class ExportConfig(JobConfig):
    model: ModelName
    """A reward model or a policy: a run's folder, one of its checkpoints, or a model's folder."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the size, and rounds away updates that are small beside their weights."""
    quantization: Literal["none", "4bit", "8bit"] | None = None
    """Merge an adapter into its base as this rounds it, or with `none` as it is; by default as in training."""


class ExportSummary(TypedDict):
    parameters: int
    merged_adapters: int


def export(config: ExportConfig, run: RunFolder) -> ExportSummary:
    metadata, form = read_metadata(config.model), Form(config.quantization).for_model(config.model)
    if adapter_base(config.model):  # The implicit reward quantises its reference as the merged base was.
        metadata.quantization = form.changes().get("quantization")
    elif form.bits:
        raise UserError("is for an adapter's base. `export` writes plain weights", key="quantization")
    scorer = is_scorer(config.model)
    chat = ChatTemplate(config.model, scorer=scorer)
    model = load_merged(chat, getattr(torch, config.dtype), scorer, config.quantization)
    if not scorer:
        model.generation_config.eos_token_id = sorted(chat.stop_ids)
    final = run.path / "model"
    with writing(final, "Make room, and run the same command."), replacing(final) as folder:
        model.save_pretrained(folder)
        chat.save(folder, metadata)
        for file in filter(None, (model_file(config.model, name) for name in VALUE_HEAD_FILES)):
            shutil.copyfile(file, folder / file.name)
        card = model_file(config.model, "README.md")
        if card and "\n- prefloop\n" in card.read_text(encoding="utf-8"):  # Any other describes an adapter or a base.
            shutil.copyfile(card, folder / "README.md")
    return {"parameters": model.num_parameters(), "merged_adapters": int(bool(adapter_base(config.model)))}


JOB = Job("export", ExportConfig, export, introduction="The model is in the folder model/, whole.")
