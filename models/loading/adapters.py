"""The `lora` key, and adapters on a model."""

from typing import Any

from peft import LoraConfig as PeftLoraConfig
from peft import get_peft_model
from pydantic import Field
from transformers.pytorch_utils import Conv1D

from ...core.config import Config
from ...core.errors import UserError, first_line


class LoraConfig(Config):
    rank: int = Field(default=16, ge=1)
    """The adapters' rank."""
    alpha: float = Field(default=32, gt=0)
    """Updates are scaled by alpha / rank."""
    target_modules: list[str] | None = None
    """The layers that get an adapter; by default all linear ones."""


def with_adapters(model: Any, lora: LoraConfig, new_modules: list[str], scorer: bool) -> Any:
    """Put new LoRA adapters on a model.

    `new_modules` have fresh random weights, such as a score head or a pooler, and are trained and saved whole.
    """
    settings = PeftLoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # pyright: ignore[reportArgumentType]
        target_modules=lora.target_modules or "all-linear",
        modules_to_save=[name for name in new_modules if not name.startswith("classifier.")] or None,
        task_type="SEQ_CLS" if scorer else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(first_line(error), key="lora.target_modules") from error
