"""How a process treats its GPU's memory: the allocator's settings, and giving memory back between jobs."""

import gc
import os
import sys

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def use_expandable_segments() -> None:
    """Let the allocator grow its blocks, since rows of many lengths would otherwise fragment the GPU's memory.

    torch reads the variable when CUDA starts, and ranks inherit it. A user's own setting stays.
    """
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ[ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"


def release() -> None:
    """Free what a finished job has left, and give it back to the GPU, where the next job's ranks may need it."""
    gc.collect()  # A trainer and its model refer to each other.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
