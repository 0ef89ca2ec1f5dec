"""A step's rollouts with their scores: ordering them, and asking a reward at a server as they arrive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor

from ...core import ranks
from ...core.context import current_context
from ...core.store import Lazy
from ...data.records import Group
from ...models.chat.template import ChatTemplate
from ...models.sampling.generation import derived_seed
from ...models.sampling.rollouts import Drawn, Forward, Order, Rollout, RolloutMaker
from ...rewards.interface import Score, Scorer
from ..engine.inference import share_out
from ..engine.tokenised import Tokenised
from ..engine.trainer import Engine
from ..rollouts.config import TrainingSampling
from ..rollouts.lookahead import Lookahead

Scored = list[tuple[Rollout, Score]]


class _EarlyScores:
    """Asks a reward at a server for each prompt's responses as they arrive, in a thread."""

    def __init__(self, scorer: Scorer, chat: ChatTemplate, groups: Sequence[Group], prompts: Sequence[Tensor]) -> None:
        self._chat, self._groups, self._prompts = chat, groups, prompts
        self._arrivals: SimpleQueue[tuple[int, list[Drawn]] | None] = SimpleQueue()
        self._places: list[int] = []
        self._scores: Future[list[list[Score]]] = Future()
        self._is_cancelled = False
        # A job that stops does not wait for this thread.
        Thread(target=copy_context().run, args=(self._work, scorer), name="prefloop rewards", daemon=True).start()

    def arrive(self, place: int, drawn: list[Drawn]) -> None:
        self._arrivals.put((place, drawn))

    def cancel(self) -> None:
        self._is_cancelled = True
        self._arrivals.put(None)

    def result(self) -> list[list[Score]]:
        scores = self._scores.result()
        by_place = dict(zip(self._places, scores, strict=True))
        return [by_place[place] for place in range(len(self._groups))]

    def _work(self, scorer: Scorer) -> None:
        # A reward goes through its groups in order, and the parts of a mix each do.
        arriving, results = Lazy(cache(self._next), range(len(self._groups))), []
        try:
            with closing(scorer.each(arriving)) as stream:
                for scores in stream:
                    if self._is_cancelled:
                        raise CancelledError
                    results.append(scores)
            self._scores.set_result(results)
        except BaseException as error:
            self._scores.set_exception(error)

    def _next(self, _: int) -> Group:
        if (arrival := self._arrivals.get()) is None or self._is_cancelled:
            raise CancelledError
        place, drawn = arrival
        self._places.append(place)
        group, prompt = self._groups[place], self._prompts[place]
        return group.with_responses([self._chat.decode(response.ids, prompt, group.tools)[0] for response in drawn])


@dataclass(frozen=True)
class _Ordered:
    """A step's prompts, and what this rank has ordered of its share."""

    prompts: list[Tokenised]
    groups: list[Group]
    ids: list[Tensor]
    order: Order
    early: _EarlyScores | None


class Collector:
    def __init__(
        self, rows: Sequence[Tokenised], groups: Sequence[Group], scorer: Scorer, sampling: TrainingSampling
    ) -> None:
        self._rows, self._groups, self._scorer, self._sampling = rows, groups, scorer, sampling
        self._orders = Lookahead(self._order, sampling.overlap)
        self._latest: list[_EarlyScores] = []
        current_context().engines.ends.append(self._cancel)

    def collect(self, engine: Engine, forward: Forward | None) -> tuple[list[Tokenised], list[Scored]]:
        """The present step's prompts, and their scored rollouts. Each rank does its share, and gets them all."""
        ordered, budget = self._orders.for_this_step(engine), engine.config.micro_batch_tokens
        make = RolloutMaker(engine.model, engine.objective.reference, engine.chat, self._sampling, budget)

        def work(_: list[int]) -> list[Scored]:
            sampled = make(ordered.ids, [group.tools for group in ordered.groups], ordered.order(), forward)
            scores = ordered.early.result() if ordered.early else self._score(engine, ordered.groups, sampled)
            return [list(zip(*both, strict=True)) for both in zip(sampled, scores, strict=True)]

        results = share_out(engine, _costs(ordered.prompts), work)
        self._orders.check(engine, [rollout for scored in results for rollout, _ in scored])
        return ordered.prompts, results

    def _order(self, engine: Engine, step: int) -> _Ordered:
        prompts = [self._rows[index] for index in engine.schedule.step(step)]
        seeds, share = list(_seeds(engine.config.seed, step, prompts)), ranks.share_by(_costs(prompts))
        groups = [self._groups[prompts[place].index] for place in share]
        ids, early = [prompts[place].tokens.prompt for place in share], None
        if engine.source.is_elsewhere and self._scorer.kind.is_served:
            early = _EarlyScores(self._scorer, engine.chat, groups, ids)
            self._latest = [*self._latest[-1:], early]
        order = engine.source.order(ids, [seeds[place] for place in share], self._sampling, early and early.arrive)
        return _Ordered(prompts, groups, ids, order, early)

    def _score(self, engine: Engine, groups: list[Group], sampled: list[list[Rollout]]) -> list[list[Score]]:
        answered = [
            group.with_responses([rollout.text for rollout in rollouts])
            for group, rollouts in zip(groups, sampled, strict=True)
        ]
        with torch.autocast(engine.args.device.type, enabled=False):
            return self._scorer.score(answered)

    def _cancel(self) -> None:
        """Stop asking for the scores of rollouts that will not be trained on."""
        for early in self._latest:
            early.cancel()


def _costs(prompts: Sequence[Tokenised]) -> list[int]:
    return [len(prompt.tokens.prompt) for prompt in prompts]


def _seeds(seed: int, step: int, prompts: Sequence[Tokenised]) -> Iterator[int]:
    drawn = Counter[int]()
    for prompt in prompts:  # A weight may bring a prompt twice, and it then gets other samples.
        yield derived_seed(seed, step, prompt.index, *([drawn[prompt.index]] if drawn[prompt.index] else []))
        drawn[prompt.index] += 1
