"""vLLM's own transfer of weights, in which the first rank broadcasts them to its workers by NCCL.

vLLM's sending side cannot be imported here. It has a way in for other trainers, though: a group that is made from one
of NCCL's unique ids, and that begins with a sum of one number.
"""

import threading
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import torch
from torch import Tensor

from ...llm.background import in_background
from ...llm.vllm.client import VllmClient
from .libnccl import Nccl, loaded_library

SECONDS_TO_JOIN = 120


class NcclTransfer:
    def __init__(self, clients: Sequence[VllmClient], device: torch.device, timeout: float) -> None:
        """Joins no group yet. It fails if NCCL cannot make one, before any worker is left waiting for it."""
        self._clients, self._device, self._timeout = clients, device, timeout
        self._nccl, self._is_connected = Nccl(loaded_library()), False
        self._join(1, self._nccl.unique_id())
        torch.cuda.synchronize()
        self.leave()

    def leave(self) -> None:
        self._nccl.leave()

    def send(self, weights: Mapping[str, Tensor]) -> None:
        """`weights` have the names and shapes of a saved model's."""
        if not self._is_connected:
            self._connect()
            self._is_connected = True
        described = {
            "names": list(weights),
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in weights.values()],
            "shapes": [list(weight.shape) for weight in weights.values()],
        }

        def broadcast() -> None:
            for weight in weights.values():
                self._nccl.broadcast(weight.to(self._device).contiguous())

        everyone = len(self._clients)
        self._during("/start_weight_update", [{}] * everyone, self._timeout)
        self._during("/update_weights", [{"update_info": described}] * everyone, self._timeout, broadcast)
        self._during("/finish_weight_update", [{}] * everyone, self._timeout)

    def _connect(self) -> None:
        workers = [client.get("/get_world_size")["world_size"] for client in self._clients]
        size, unique_id = 1 + sum(workers), self._nccl.unique_id()
        shared = {"nccl_unique_id_b64": b64encode(unique_id).decode(), "world_size": size, "packed": False}
        bodies = [{"init_info": shared | {"rank_offset": 1 + sum(workers[:place])}} for place in range(len(workers))]
        self._during("/init_weight_transfer_engine", bodies, SECONDS_TO_JOIN, lambda: self._join(size, unique_id))

    def _join(self, size: int, unique_id: bytes) -> None:
        self._nccl.join(size, unique_id)
        self._nccl.sum(torch.zeros(1, device=self._device))

    def _during(
        self, route: str, bodies: Sequence[Any], seconds: float, our_part: Callable[[], None] = lambda: None
    ) -> None:
        """Post to each engine, and do our part meanwhile. That has a thread, since NCCL waits for ever for a peer."""
        done: Future[None] = Future()

        def work() -> None:
            try:
                torch.cuda.set_device(self._device)
                with torch.cuda.stream(stream := torch.cuda.Stream()):
                    our_part()
                stream.synchronize()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        posts = [client.call("POST", route, body) for client, body in zip(self._clients, bodies, strict=True)]
        futures = [*map(in_background, posts), done]
        threading.Thread(target=work, daemon=True).start()
        ended, running = wait(futures, seconds, FIRST_EXCEPTION)
        for future in ended:
            future.result()
        if running:
            raise TimeoutError(f"{route} has taken over {seconds:g} seconds")
