"""Collectives on the device's tensors. gloo carries them, and a group that asks for NCCL refuses the CPU's tensors."""

from datetime import timedelta
from functools import cache, wraps

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import activity
from .devices import current_device
from .host import on_the_cpu, tensors_in

COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)

_library = torch.library.Library("c10d", "IMPL")


def install():
    for name in COLLECTIVES:
        _library.impl(name, _through_gloo(name), "CUDA")
    distributed_c10d._new_process_group_helper = _with_gloo_for_nccl(distributed_c10d._new_process_group_helper)
    dist.is_nccl_available = distributed_c10d.is_nccl_available = lambda: True
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # Data parallelism would time its passes by CUDA.
    torch.cuda.nccl.version = lambda: (2, 28, 0)


def _with_gloo_for_nccl(new_group):
    @wraps(new_group)
    def create(size, rank, members, backend, *args, **kwargs):
        if backend != "nccl":
            return new_group(size, rank, members, backend, *args, **kwargs)
        group, store = new_group(size, rank, members, dist.Backend("cuda:gloo"), *args, **kwargs | {"device_id": None})
        if group in distributed_c10d._world.pg_map:
            distributed_c10d._world.pg_map[group] = (backend, store)  # What `get_backend` answers.
        return group, store

    return create


def _through_gloo(name):
    operator = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in operator._schema.arguments].index("process_group")

    def run(*args):
        tensors = tensors_in(args)
        if {tensor.device for tensor in tensors} != {torch.device("cuda", current_device())}:
            raise RuntimeError(f"NCCL: {name} on cuda:{current_device()} got tensors on {[t.device for t in tensors]}")
        activity.launch(name)
        group = _on_cpu(dist.ProcessGroup.unbox(args[place]))
        with on_the_cpu(tensors):
            results = operator(*args[:place], group.boxed(), *args[place + 1 :])
            dist.Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
        return results

    return run


@cache
def _on_cpu(group):
    """A group with the same connections that takes the CPU's tensors."""
    twin, gloo = dist.ProcessGroup(group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("cuda")))
    twin._set_default_backend(gloo)
    return twin
