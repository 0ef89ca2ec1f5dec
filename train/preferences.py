"""What `rm` and `dpo` have in common: pairs as tokens, and accuracy on held-out ones."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ..data.errors import RunError, UserError
from ..data.progress import progress
from ..data.records import Group, clusters, without_ties
from ..data.run_folder import RunFolder
from ..data.sources import DataConfig
from ..data.store import subset
from ..models.batching import infer
from ..models.chat import Chat
from ..models.passes import TokenGroup
from ..stats.intervals import rate
from .config import TrainConfig
from .tokenised import Tokenised, tokenise
from .trainer import GroupTrainer

log = logging.getLogger(__name__)

PAIRS_PER_CHUNK = 64


class PreferenceConfig(TrainConfig):
    eval_data: DataConfig | None = None
    """Held-out pairs, scored after training and as trainer.eval_strategy asks."""


class PairSet:
    """A data set's pairs as tokens. Every row that is left out is counted."""

    def __init__(self, key: str, data: DataConfig, encode: Callable[[Group], TokenGroup], held_out: bool) -> None:
        rows = data.read_preferences()
        decided = without_ties(rows)
        pairs = tokenise(key, decided, encode)
        identical = [torch.equal(*pair.tokens.responses) for pair in pairs]
        # A pair of identical responses teaches nothing. Held out, it is a pair that the model does not get right.
        self.pairs = subset(pairs, (index for index, same in enumerate(identical) if held_out or not same))
        self.groups = decided if held_out else ()
        self.counts = {
            "rows": len(rows),
            "pairs": len(self.pairs),
            "ties": len(rows) - len(decided),
            "identical": sum(identical),
            "truncated": sum(pair.tokens.truncated for pair in self.pairs),
        }
        log.info("%s: %s", key, ", ".join(f"{count} {name}" for name, count in self.counts.items()))
        if not self.pairs:
            raise UserError(f"{key}: in every pair, both responses have the same tokens")


@dataclass(frozen=True)
class PairData:
    train: PairSet
    held_out: PairSet | None

    @classmethod
    def read(cls, config: PreferenceConfig, encode: Callable[[Group], TokenGroup]) -> "PairData":
        train = PairSet("data", config.data, encode, held_out=False)
        return cls(train, config.eval_data and PairSet("eval_data", config.eval_data, encode, held_out=True))


class PreferenceTrainer(GroupTrainer):
    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: TrainConfig, chat: Chat, run: RunFolder, data: PairData
    ) -> None:
        super().__init__(model, args, config, chat, run, len(data.train.pairs))
        self.data = data

    def margins(self, pairs: Sequence[Tokenised]) -> Tensor:
        """[pairs]: by how much the model prefers each held-out pair's chosen response."""
        raise NotImplementedError

    def numbers(self, model: nn.Module, compute: Callable, groups: Sequence[TokenGroup]) -> list[list[float]]:
        """`compute`'s number for each response."""
        return [list(map(float, values)) for values in infer(model, groups, compute, self.token_budget)]

    def outputs(self, label: str, pairs: Sequence[Tokenised], numbers: Callable[[list[TokenGroup]], list]) -> Tensor:
        """[pairs, 2]: the `numbers` of the chosen and the rejected response, computed by all ranks together."""

        def work(indices: list[int]) -> list[list[float]]:
            results = []
            with progress(label, len(indices)) as advance:
                for start in range(0, len(indices), PAIRS_PER_CHUNK):
                    groups = [pairs[index].tokens for index in indices[start : start + PAIRS_PER_CHUNK]]
                    results += numbers(groups)
                    advance(len(groups))
            return results

        values = torch.tensor(self.spread([sum(pair.tokens.lengths()) for pair in pairs], work)).view(-1, 2)
        if bad := [str(pair.id) for pair, row in zip(pairs, values, strict=True) if not row.isfinite().all()]:
            raise RunError(f"The {label} is not finite for row {', '.join(bad[:10])}.")
        return values

    def validation(self, held_out: PairSet) -> dict[str, Any]:
        wins = (self.margins(held_out.pairs) > 0).numpy()
        labels, cluster = [group.language for group in held_out.groups], clusters(held_out.groups)
        languages = {}
        for language in sorted(set(labels)):
            own = [index for index, label in enumerate(labels) if label == language]
            languages[language] = rate(wins[own], [cluster[index] for index in own])
        return held_out.counts | {"accuracy": rate(wins, cluster), "languages": languages}

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert self.data.held_out is not None
        return self.report_validation("accuracy", self.validation(self.data.held_out)["accuracy"])

    def summary(self) -> dict[str, Any]:
        summary = self.data.train.counts | {"steps": self.state.global_step} | self.last_steps("loss", "margin")
        return summary | ({"validation": self.validation(self.data.held_out)} if self.data.held_out else {})
