"""How a process treats its GPU's memory: the allocator's settings, and giving memory back between jobs."""

import gc
import os
import sys
from collections.abc import Iterable

from ..core.config import JobConfig
from .jobs import trainer_options

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def use_expandable_segments(configs: Iterable[JobConfig]) -> None:
    """Let the allocator grow its blocks, since rows of many lengths would otherwise fragment the GPU's memory.

    torch reads the variable when CUDA starts, and ranks inherit it. A user's own setting stays. So does torch's default
    where any of these jobs uses vLLM, whose sleep mode and shared buffers do not work with such blocks.
    """
    uses_vllm = any(trainer_options(config).get("use_vllm") for config in configs)
    if not uses_vllm and not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ[ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"


def release() -> None:
    """Free what a finished job has left, and give it back to the GPU, where the next job's ranks may need it."""
    gc.collect()  # A trainer and its model refer to each other.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
