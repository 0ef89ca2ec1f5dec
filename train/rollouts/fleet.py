"""The engines that a rank asks: those of its node, or the one at `url`. One rank leads them, and the others wait."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from secrets import token_hex
from typing import Any

import torch

from ...core import ranks
from ...core.errors import RunError
from ...llm.background import in_background
from ...llm.vllm.client import EngineError, VllmClient
from ...llm.vllm.process import VllmProcess
from .libnccl import loaded_library
from .needs import Needs

log = logging.getLogger(__name__)


def on_all_ranks(act: Callable[[], object]) -> None:
    """Wait for all ranks to `act`. If an engine fails one of them, raise that error on all."""
    failure = None
    try:
        act()
    except EngineError as error:
        failure = error
    if first := next(filter(None, ranks.gather(failure)), None):
        raise first


class Fleet:
    """Every rank makes one, and calls its methods at the same time, except for `tell`."""

    def __init__(self, needs: Needs, takes_nccl: bool) -> None:
        self._needs, place = needs, ranks.place_on_node()[0]
        self._processes: list[VllmProcess] = []
        if url := needs.keys.url:
            self.leads, self.model_name, urls = ranks.is_first(), needs.serving.name, [url]
        else:
            self.leads, self.model_name = place == 0, ranks.from_first(f"policy-{token_hex(4)}")
            flags: dict[str, Any] = {
                "skip-tokenizer-init": True,
                "enable-sleep-mode": needs.sleeps and bool(needs.gpus[0]),
                "weight-transfer-config": {"backend": "nccl"} if takes_nccl else None,
            }
            serving = replace(needs.serving, name=self.model_name, others=needs.serving.others | flags)
            serving = replace(serving, nccl_library=loaded_library() if takes_nccl else None)
            for gpus in needs.gpus if self.leads else ():
                self._processes.append(VllmProcess(serving, needs.keys.vllm, gpus, f"{needs.key}.vllm"))
            urls = ranks.gather([process.url for process in self._processes])[ranks.index() - place]
        self.clients = list(map(needs.client, urls))

    def start(self) -> None:
        self._start(self._processes)
        ranks.wait()  # vLLM measures a GPU's memory as it starts, and no rank may take any meanwhile.

    def tell(self, route: str, body: Any = None) -> list[Any]:
        """Post to each engine, if this rank leads them, and return their replies."""
        asked = [in_background(client.call("POST", route, body)) for client in self.clients if self.leads]
        wait(asked)
        return [future.result() for future in asked]

    def sleep(self) -> None:
        """Have engines that share the trainer's GPUs move their weights to main memory, and free their caches."""
        if self._needs.sleeps:
            on_all_ranks(lambda: self.tell("/sleep?level=1"))

    def wake(self) -> None:
        if self._needs.sleeps:
            self._make_room()
            on_all_ranks(lambda: self.tell("/wake_up"))

    def kill(self) -> None:
        """End the engines that this rank has started, so that `revive` starts them again."""
        for process in self._processes:
            process.stop()

    def revive(self, failure: EngineError) -> None:
        """Start again the engines that are dead, or wait for the server at `url`."""
        self._make_room()
        on_all_ranks(lambda: self._revive(failure))

    def _revive(self, failure: EngineError) -> None:
        def is_dead(client: VllmClient) -> bool:
            is_stuck = client.url == failure.url and (failure.status or 500) >= 500
            return is_stuck or client.status_of("/health") != 200

        if self._needs.keys.url:
            self._needs.wait_for_server(self.clients[0])
        dead = [process for process, client in zip(self._processes, self.clients, strict=False) if is_dead(client)]
        for process in dead:
            log.warning("Its last words: %s", process.last_words())
        try:
            self._start(dead)
        except RunError as error:
            raise EngineError(failure.url, f"could not be started again. {error.message}") from error

    def _start(self, processes: Sequence[VllmProcess]) -> None:
        for process in processes:
            process.start()
        for process in processes:
            process.wait_until_up()

    def _make_room(self) -> None:
        if self._needs.sleeps and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        ranks.wait()
