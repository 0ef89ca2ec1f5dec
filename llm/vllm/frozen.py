"""vLLM in place of a frozen model in this process. Each rank starts its own, on its own GPUs."""

import asyncio
from dataclasses import replace
from typing import Any

import torch

from ...core import ranks
from ...core.context import current_context
from ...core.errors import UserError
from ...core.files import digest
from ...models.chat.template import ChatTemplate
from ...models.loading.locations import adapter_settings, locate, model_file, model_fingerprint
from ...models.loading.placement import default_device
from ...models.loading.weights import uses_bf16
from .config import VllmConfig
from .process import VllmProcess
from .serving import Serving, base_of, model_flags, obstacle_to_loading


class FrozenEngine:
    """A model that vLLM can serve. Making one checks that, and starts nothing.

    `key` is the recipe key of what has the keys `engine` and `vllm`. `flags` are further ones for vLLM.
    """

    def __init__(self, chat: ChatTemplate, config: VllmConfig, key: str, flags: dict[str, Any]) -> None:
        # Replies are cached by this name, so it stands for the weights and for how they run.
        self.name = f"prefloop-{digest([model_fingerprint(chat.name), config.args])}"
        base = base_of(chat, current_context().quantization, f"{key}.engine")
        serving = Serving(base, self.name, "bfloat16" if uses_bf16() else "float32", others=model_flags(chat) | flags)
        if adapter := adapter_settings(chat.name):
            if obstacle := obstacle_to_loading(adapter):
                message = f"vLLM cannot load {chat.name}, an adapter that {obstacle}. `export` it first"
                raise UserError(message, key=f"{key}.engine")
            serving = serving.with_adapter(adapter)
            loaded = {"name": self.name, "path": locate(chat.name), "is_3d_lora_weight": serving.adapts_experts}
            serving = replace(serving, name="base", others=serving.others | {"lora-modules": loaded})
        self.process = VllmProcess(serving, config, _gpus_of_this_rank(config, f"{key}.vllm"), f"{key}.vllm")
        self._starting = asyncio.Lock()

    def start(self) -> None:
        """Start it, unless that has been done."""
        if not self.process.was_started:
            self.process.start()
            self.process.wait_until_up()

    async def start_in_background(self) -> None:
        async with self._starting:
            if not self.process.was_started:
                await asyncio.to_thread(self.start)


def judges_engine(model: str, config: VllmConfig, key: str) -> FrozenEngine:
    """The job's engine for a judge, which is asked in text. It starts with the first question that is not cached."""
    engines, same = current_context().engines.judges, digest([locate(model), config.model_dump()])
    if same not in engines:
        chat = ChatTemplate(model)
        # An adapter's folder has the template that it was trained with.
        tokenizer = locate(model) if model_file(model, "tokenizer_config.json") else None
        engines[same] = FrozenEngine(chat, config, key, {"tokenizer": tokenizer})
    return engines[same]


def _gpus_of_this_rank(config: VllmConfig, key: str) -> list[int]:
    if not torch.cuda.is_available():
        return []
    if not config.gpus:
        first = default_device().index
        return list(range(first, first + current_context().devices))
    place, processes = ranks.place_on_node()
    each, left = divmod(len(config.gpus), processes)
    if left:
        advice = "To share one among them, start it yourself and set `url`"
        message = f"each of a node's {processes} processes starts a vLLM, and needs as many GPUs. {advice}"
        raise UserError(message, key=f"{key}.gpus")
    return config.gpus[place * each : (place + 1) * each]
