"""Switches the device on in this process: registers its kernels, and answers `torch.cuda` as an H100 would."""

import warnings
from types import SimpleNamespace

import torch

from . import activity, devices, graphs, memory, nccl, operators, sdpa, streams

H100 = {"name": "pretend H100", "major": 9, "minor": 0, "multi_processor_count": 132, "clock_rate": 1_980_000}
H100 |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}


def install():
    # Imported while there is no CUDA, these leave out parts that a CPU-only torch does not have.
    import torch._dynamo
    import torch.distributed.tensor

    operators.register_those_of_the_cpu()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once")  # About replacing the collectives' kernels.
        nccl.install()
    for name, replacement in _replacements().items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs):
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch._C._can_use_flash_attention = sdpa.can_use_flash
    torch._C._can_use_cudnn_attention = sdpa.can_use_cudnn
    torch._C._is_flash_attention_available = lambda: True
    torch.Tensor.record_stream = torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _no_op()


def _replacements():
    """The parts of `torch.cuda` that would call CUDA, by name."""
    by_module = {
        devices: ["device_count", "current_device", "set_device"],
        memory: ["empty_cache", "reset_peak_memory_stats", "mem_get_info", "memory_stats"],
        streams: ["Stream", "Event", "current_stream", "set_stream", "stream", "synchronize"],
        graphs: ["CUDAGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"],
        activity: ["set_sync_debug_mode", "get_sync_debug_mode"],
    }
    return {name: getattr(module, name) for module, names in by_module.items() for name in names} | {
        "_lazy_init": _no_op(),
        "_exchange_device": devices.exchange_device,
        "_maybe_exchange_device": lambda index: devices.exchange_device(index),
        "is_available": lambda: devices.device_count() > 0,
        "is_initialized": lambda: devices.device_count() > 0,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_properties": _properties,
        "default_stream": streams.DefaultStream,
        # The device draws on the CPU's default generator.
        "manual_seed": _no_op(),
        "manual_seed_all": _no_op(),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": _no_op(),
    }


def _properties(device=None):
    return SimpleNamespace(total_memory=memory.ledger(device).size, **H100)


def _no_op():
    """Make a new function that does nothing. torch.compile wants torch's functions to be different objects."""
    return lambda *_, **__: None
