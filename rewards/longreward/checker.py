"""An entailment or fact-checking model that says, in place of a judge, how far the evidence supports a statement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field

from ...core.caching.cache import ReplyCache, cache_key
from ...core.config import OPERATIONAL, Config
from ...core.context import changed_context
from ...core.errors import UserError
from ...data.records import Group, label_key
from ...models.batching import DEFAULT_TOKENS
from ...models.loading.classes import read_config
from ...models.loading.locations import ModelName
from ...models.loading.placement import default_device
from ..kinds.model import ModelReward, ModelRewardConfig
from .retrieval import Document, Retriever

DEFAULT_CHECKER = "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7"
SUPPORT_LABELS = {"entailment", "entailed", "supported", "supports", "consistent", "grounded"}


class CheckerConfig(Config):
    model: ModelName = DEFAULT_CHECKER
    """An entailment or fact-checking classifier, which reads a passage and then a statement."""
    label: str | int | None = None
    """Its label for support; by default the one with a name such as `entailment` or `supported`."""
    micro_batch_tokens: Annotated[int, OPERATIONAL] = Field(default=DEFAULT_TOKENS, ge=1)
    """Tokens in one forward pass."""
    cache: Annotated[bool, OPERATIONAL] = True
    """Keep its results on disk, and reuse those of earlier runs."""

    def support_label(self, key: str) -> str | int | None:
        """The label whose probability is the support, or None for a model with one output. `key` is for messages."""
        names = read_config(self.model).id2label
        known = {label_key(str(name)): number for number, name in names.items()} | {str(n): n for n in names}
        wanted = SUPPORT_LABELS if self.label is None else {label_key(str(self.label))}
        if len(found := {known[name] for name in wanted & known.keys()}) == 1:
            return found.pop()
        if len(names) > 1:
            raise UserError(f"must say which of {', '.join(map(str, names.values()))} means support", f"{key}.label")
        return None


@dataclass(frozen=True)
class Check:
    statement: str
    support: float | None
    """From 0 to 1. None is a failure, and `error` says why."""
    evidence: list[str]
    """All that a judge was shown, or the passage in which a checker found most support."""
    error: str | None = None
    analysis: str = ""
    truncated: bool = False

    def as_detail(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("statement", "support", "analysis", "evidence")}


class Checker(Protocol):
    async def check(self, document: Document, statements: Sequence[str]) -> list[Check]: ...


class PretendChecker:
    """For a dry run, which loads no model."""

    async def check(self, document: Document, statements: Sequence[str]) -> list[Check]:
        return [Check(statement, 1.0, []) for statement in statements]


class ModelChecker:
    """It works in the retriever's thread, and its weights load with the first check that the cache cannot answer."""

    def __init__(self, config: CheckerConfig, retriever: Retriever, key: str) -> None:
        self._config, self._retriever, self._label = config, retriever, config.support_label(key)
        self._cache, self._device = ReplyCache(config.cache), default_device()
        self._identity = [config.identity(), self._device.type]

    async def check(self, document: Document, statements: Sequence[str]) -> list[Check]:
        """A statement's support is the highest that any one of its nearest passages gives it."""
        sentences, places = await document.in_sentences.evidence(), await document.in_sentences.nearest(statements)
        passages = [_passages(sentences, its_places) for its_places in places]
        pairs = [(passage, text) for text, its in zip(statements, passages, strict=True) for passage in its]
        keys = {pair: cache_key("support", self._identity, *pair) for pair in pairs}
        results = {pair: saved for pair, key in keys.items() if (saved := self._cache.get(key))}
        if missing := [pair for pair in keys if pair not in results]:
            for pair, result in zip(missing, await self._retriever.compute(self._classify, missing), strict=True):
                results[pair] = result
                self._cache.put(keys[pair], result)

        def best(statement: str, its_passages: list[str]) -> Check:
            found = {passage: results[passage, statement] for passage in its_passages}
            if any(result["support"] is None for result in found.values()):
                return Check(statement, None, [], "the checker's output is not a number")
            passage = max(found, key=lambda passage: found[passage]["support"], default=None)
            if passage is None:  # The document is empty.
                return Check(statement, 0.0, [])
            return Check(statement, found[passage]["support"], [passage], truncated=found[passage]["truncated"])

        return list(map(best, statements, passages))

    def _classify(self, pairs: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
        if self._device.type == "cuda":  # This is another thread than the one in which the rank chose its GPU.
            torch.cuda.set_device(self._device)
        groups = [Group(0, [{"role": "user", "content": passage}], [statement]) for passage, statement in pairs]
        return [
            {"support": None if score.value is None else _probability(score.value), "truncated": score.truncated}
            for (score,) in self._model.score(groups)
        ]

    @cached_property
    def _model(self) -> ModelReward:
        keys = {"path": self._config.model, "label": self._label, "input": "pair", "quantization": "none"}
        with changed_context(sharded_models=None, devices=1):  # It is small, and each rank has its own.
            return ModelRewardConfig(**keys, micro_batch_tokens=self._config.micro_batch_tokens).load()


def _passages(sentences: Sequence[str], places: Sequence[int]) -> list[str]:
    """Each of these sentences alone, neighbours in twos, and all together.

    Entailment models learn from single sentences. In a paragraph they often miss even one that is quoted from it.
    """
    spans = [[place] for place in places] + [[a, b] for a, b in pairwise(places) if b == a + 1] + [places]
    return list(dict.fromkeys(" ".join(sentences[place].strip() for place in span) for span in spans if span))


def _probability(log_odds: float) -> float:
    return float(torch.tensor(log_odds, dtype=torch.float64).sigmoid())
