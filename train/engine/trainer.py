"""A trainer whose steps are made of groups, packed by tokens."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ...core import ranks
from ...core.run_folder import RunFolder
from ...models.batching import deal_passes
from ...models.chat.template import ChatTemplate
from ...models.passes import TokenGroup, shares_prompts
from .config import TrainConfig
from .run_trainer import RunTrainer


class Example(Protocol):
    @property
    def id(self) -> int | str: ...
    @property
    def tokens(self) -> TokenGroup: ...


E = TypeVar("E", bound=Example)
# For a micro-batch: the loss and other metrics, each as [groups] parts that sum to the step's figure over all ranks.
Terms = dict[str, Tensor]


class GroupTrainer(RunTrainer):
    """A subclass gives `train_on`, which takes one step's groups through `accumulate`."""

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: TrainConfig,
        chat: ChatTemplate,
        run: RunFolder,
        size: int,
    ) -> None:
        accept_closures(model)
        # The Trainer only checks that the data sets are there, and how long the first is.
        super().__init__(model, args, config, chat, run, size, train_dataset=range(size), eval_dataset=range(size))

    def train_on(self, indices: list[int]) -> float:
        """Leave the gradients of one step in the model, and return its loss."""
        raise NotImplementedError

    def accumulate(self, examples: Sequence[E], terms_of: Callable[[list[E]], Terms]) -> float:
        """Backpropagate the sum of the examples' losses, record their metrics, and return that sum.

        Every rank passes the same examples, and computes its share of them.
        """
        size, groups = self.settings.deepspeed.sequence_parallel, [example.tokens for example in examples]
        teams, (team, member) = ranks.count() // size, divmod(ranks.index(), size)
        passes = deal_passes(groups, teams, self.token_budget, shares_prompts(self.network))
        shortest = min(examples, key=lambda example: sum(example.tokens.lengths()))
        computed: list[tuple[list[E], Terms]] = []
        for number, dealt in enumerate(passes, 1):
            # A rank that has run out of work still joins each pass's collectives, with a group of no weight.
            batch, weight = [examples[index] for index in dealt[team]] or [shortest], teams * bool(dealt[team])
            terms = self._backward(functools.partial(terms_of, batch), weight, number == len(passes))
            if weight and not member:
                computed.append((batch, {name: term.detach() for name, term in terms.items()}))
        results = [result for each in ranks.gather(_by_row(computed)) for result in each]
        self._stop_unless_finite(results)
        totals = {name: sum(values[name] for _, values in results) for name in results[0][1]}
        self.record(totals)
        return totals["loss"]

    def update_weights(self) -> None:
        """An optimiser step within a step of the Trainer, which takes the last one itself."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def _backward(self, compute: Callable[[], Terms], weight: int, last: bool) -> Terms:
        # Data parallelism averages gradients over the ranks, and `weight` turns that into a sum.
        self.accelerator.gradient_state._set_sync_gradients(last)
        with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(self.model_wrapped):
            terms = self.model_wrapped(closure=compute)
            self.accelerator.backward(terms["loss"].sum() * weight)
        return terms

    def _stop_unless_finite(self, results: list[tuple[int | str, dict[str, float]]]) -> None:
        if rows := [str(row) for row, values in results if not torch.tensor(values["loss"]).isfinite()]:
            raise FloatingPointError(f"the loss is not finite for row {', '.join(rows)}. Earlier checkpoints are kept.")
        self.check_gradient([row for row, _ in results])

    # What follows overrides the Trainer.

    def get_train_dataloader(self) -> DataLoader:
        # One empty item for each step. Its own generator keeps it from drawing on the global one.
        steps: Any = range(self.schedule.steps_per_epoch)
        return DataLoader(steps, collate_fn=lambda _: {}, generator=torch.Generator())

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(start_training := getattr(self.optimizer, "train", None)):
            start_training()
        loss = self.train_on(self.schedule.step(self.state.global_step))
        self.end_step(loss)
        return torch.tensor(loss, device=self.args.device)

    def with_recorded(self, logs: dict[str, float]) -> dict[str, float]:
        return super().with_recorded(logs if "loss" in self._recorded else {})  # Or no update was made.


def _by_row(passes: Sequence[tuple[Sequence[Example], Terms]]) -> list[tuple[int | str, dict[str, float]]]:
    """Each row's id and terms. They come from the device in one copy after the last pass, so that no pass waits."""
    if not passes:
        return []
    names = list(passes[0][1])
    table = torch.cat([torch.stack([terms[name].float() for name in names], 1) for _, terms in passes]).tolist()
    ids = [example.id for batch, _ in passes for example in batch]
    return [(row, dict(zip(names, values, strict=True))) for row, values in zip(ids, table, strict=True)]


def accept_closures(model: nn.Module) -> None:
    """Let `model(closure=f)` run f as the model's forward.

    A micro-batch is then exactly one forward of the DDP or DeepSpeed engine around the model, whichever of its
    parts the loss needs.
    """
    stock = model.forward

    @functools.wraps(stock)
    def forward(*args: Any, closure: Callable[[], Terms] | None = None, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if closure is None else closure()

    model.forward = forward
