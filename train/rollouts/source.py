"""The `RolloutSource` that is vLLM: it keeps the engines alive and up to date, and holds them to the trainer."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...core import ranks
from ...core.context import current_context
from ...core.errors import RunError
from ...llm.background import in_background
from ...llm.vllm.client import EngineError, VllmClient
from ...models.sampling.generation import SamplingConfig, derived_seed
from ...models.sampling.rollouts import Arrival, Drawn, Order, Rollout, RolloutMaker, logprobs_at
from ...models.sampling.sampler import SampleRequest
from ..engine.hf_trainer import StepNotTaken
from ..engine.trainer import Engine
from .delivery import Delivery, may_use_nccl
from .fleet import Fleet, on_all_ranks
from .needs import Needs

log = logging.getLogger(__name__)

REQUESTS_AT_ONCE = 384  # For each order. Two orders stay under the usual limit of 1,024 open files.
FEWEST_TOKENS = 64  # In half precision a single token can be far off, so fewer count as this many.


def sample_by_vllm(engine: Engine, needs: Needs | None) -> None:
    """Make vLLM the engine's source, if the job needs it. It ends with the job."""
    if not needs:
        return
    if settings := getattr(engine.model, "active_peft_config", None):
        needs = needs.with_adapter(settings.to_dict())
        if obstacle := needs.obstacle_to_loading(settings.to_dict()):
            log.warning("vLLM cannot load an adapter that %s. It is merged for each step, which is slow.", obstacle)
    engine.source = VllmSource(needs, engine)


class _Order:
    """One rank's prompts, each of which is asked for until it has been sampled."""

    def __init__(self, requests: list[SampleRequest], stop_ids: Collection[int], arrival: Arrival | None) -> None:
        self._requests, self._stop_ids, self._arrival = requests, stop_ids, arrival
        self.size = len(requests)
        self.drawn: dict[int, list[Drawn]] = {}
        self._asked: dict[int, Future[None]] = {}
        self._room = asyncio.Semaphore(REQUESTS_AT_ONCE)

    def ask(self, clients: Sequence[VllmClient], model: str, first_client: int) -> None:
        """Deal the prompts that are neither sampled nor asked for to the clients, from the `first_client` on."""
        for place in range(self.size):
            if place not in self.drawn and place not in self._asked:
                client = clients[(first_client + place) % len(clients)]
                self._asked[place] = in_background(self._sample(client, model, place))

    async def _sample(self, client: VllmClient, model: str, place: int) -> None:
        async with self._room:
            self.drawn[place] = await client.generate(model, self._requests[place], self._stop_ids)
        if self._arrival:
            self._arrival(place, self.drawn[place])

    def wait(self) -> None:
        """Wait for all replies, and then raise the first failure."""
        wait(self._asked.values())
        for future in self._asked.values():
            future.result()

    def forget_failures(self) -> None:
        wait(self._asked.values())
        self._asked = {}

    def cancel(self) -> None:
        for future in self._asked.values():
            future.cancel()


class VllmSource:
    is_elsewhere = True

    def __init__(self, needs: Needs, engine: Engine) -> None:
        self._needs, self._engine = needs, engine
        self._fleet = Fleet(needs, may_use_nccl(needs, engine))
        self._delivery = Delivery(needs, engine, self._fleet)
        self._open: list[_Order] = []
        self._weights_sent: Any = None
        current_context().engines.ends.append(self._end)
        self._fleet.start()
        self._persist(self._fleet.sleep)

    def order(
        self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig, arrival: Arrival | None = None
    ) -> Order:
        if self._weights_sent != self._engine.weights_version:  # No response may come from two sets of weights.
            for earlier in list(self._open):
                self._results(earlier)
        requests = [sampling.request(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        self._open.append(order := _Order(requests, self._engine.chat.stop_ids, arrival))
        self._persist(self._ask)
        return partial(self._results, order)

    def gap(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        by_engine: dict[str, list[Tensor]] = defaultdict(list)
        for rollout in rollouts:
            by_engine[rollout.engine].append((rollout.log_pi - rollout.log_q).abs())
        gaps = {url: torch.cat(parts) for url, parts in by_engine.items()}
        for url, gap in gaps.items():
            if not gap.sum() / max(len(gap), FEWEST_TOKENS) <= self._needs.max_gap:
                raise self._too_far(url, float(gap.mean()))
        return {"logprob_gap": max(float(gap.mean()) for gap in gaps.values())}

    def probe(self) -> dict[str, float]:
        engine, (prompt, sampling) = self._engine, self._needs.probe
        prompts = [prompt] * (len(self._fleet.clients) if self._fleet.leads else 0)
        seed = derived_seed(engine.config.seed, "probe", engine.state.global_step)
        drawn = self.order(prompts, [seed] * len(prompts), sampling)()
        make = RolloutMaker(engine.model, None, engine.chat, sampling, engine.config.micro_batch_tokens)
        with engine.inference():
            made = make(prompts, [None] * len(prompts), drawn, logprobs_at(sampling.temperature))
        on_this_rank = list(chain.from_iterable(made))
        on_all = list(chain.from_iterable(ranks.gather(on_this_rank)))
        return self.gap(on_all)

    def _ask(self) -> None:
        """Send the weights if they have changed, and then the requests that are missing."""
        self._fleet.wake()
        if self._weights_sent != self._engine.weights_version:
            self._delivery.send()
            self._weights_sent = self._engine.weights_version
        for order in self._open:
            # Each rank goes on with the engine at which the rank before it has stopped.
            first_client = sum(ranks.gather(order.size)[: ranks.index()])
            order.ask(self._fleet.clients, self._delivery.model_name, first_client)

    def _results(self, order: _Order) -> list[list[Drawn]]:
        if order in self._open:
            self._persist(lambda: on_all_ranks(order.wait))
            self._open.remove(order)
            self._persist(self._fleet.sleep)
        return [order.drawn[place] for place in range(order.size)]

    def _persist(self, act: Callable[[], None]) -> None:
        """Do something on all ranks. If an engine fails, bring it back, and try again."""
        failure = None
        for _ in range(self._needs.keys.vllm.restarts + 1):
            if failure and self._engine.trainer.is_told_to_stop():  # A scheduler's SIGTERM reaches vLLM too.
                break
            try:
                if failure:
                    self._recover(failure)
                return act()
            except EngineError as error:
                failure = error
        raise StepNotTaken(str(failure), key=f"{self._needs.key}.{'url' if self._needs.keys.url else 'vllm'}")

    def _recover(self, failure: EngineError) -> None:
        log.warning("%s. Trying again.", failure)
        for order in self._open:
            order.forget_failures()
        self._delivery.after_failure()
        self._fleet.revive(failure)
        self._weights_sent = None
        self._ask()

    def _too_far(self, url: str, gap: float) -> RunError:
        key, causes = (
            self._needs.key,
            "its weights are old or another model's, or it runs this architecture differently",
        )
        if self._delivery.by_nccl:
            causes += f". To rule out the transfer by NCCL, set {key}.vllm.transfer=folder"
        return RunError(
            f"After {self._engine.state.global_step} steps, vLLM at {url} does not sample the policy in training. Its "
            f"log-probabilities are {gap:.2g} a token from the trainer's, and {key}.vllm.max_gap is "
            f"{self._needs.max_gap:g}. Either {causes}. These rollouts were not trained on."
        )

    def _end(self) -> None:
        for order in self._open:
            order.cancel()
        self._delivery.end()
