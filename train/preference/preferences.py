"""What the trainers on preferences have in common: the choice of rows, and accuracy on held-out pairs."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ...core.errors import RunError
from ...core.files import write_jsonl
from ...core.run_folder import LEFT_OUT_FILE, VALIDATIONS_FILE, RunFolder
from ...data.cleaning.selection import Selection, SelectionConfig, select
from ...models.chat.template import ChatTemplate
from ...models.passes import TokenGroup, shares_prompts
from ..engine.checkpoints import complete_checkpoints
from ..engine.config import TrainConfig
from ..engine.run_trainer import RunTrainer
from ..engine.tokenised import Tokenised
from ..engine.trainer import GroupTrainer
from ..engine.trial import LargestPass
from ..engine.ulysses import split_rows
from .pair_data import PairData
from .validation import Validation

log = logging.getLogger(__name__)


class PreferenceConfig(SelectionConfig, TrainConfig):
    def selection(self, run: RunFolder, first_rank: bool) -> Selection:
        """The rows to train on. Those left out are listed in the run's folder."""
        path = run.path / LEFT_OUT_FILE
        if complete_checkpoints(run.path / "checkpoints") and not path.exists():
            log.warning("This run began on all its rows, duplicates and leaks included, and goes on with them.")
            return select(self.model_copy(update={"remove": []}))
        selection = select(self)
        if first_rank:
            write_jsonl(path, selection.left_out)
        return selection


class HeldOutTrainer(RunTrainer):
    data: PairData
    _latest: tuple[int, Tensor] | None = None

    def rewards(self, pairs: Sequence[Tokenised]) -> Tensor:
        """[pairs, 2]: what the model makes of each held-out pair's chosen and rejected response."""
        raise NotImplementedError

    def outputs(self, label: str, pairs: Sequence[Tokenised], numbers: Callable[[list[TokenGroup]], list]) -> Tensor:
        """[pairs, 2]: the `numbers` of the chosen and the rejected response, computed by all ranks together."""
        values = torch.tensor(self.over_groups(label, pairs, numbers)).view(-1, 2)
        if bad := [str(pair.id) for pair, row in zip(pairs, values, strict=True) if not row.isfinite().all()]:
            raise RunError(f"The {label} is not finite for row {', '.join(bad[:10])}.")
        return values

    @cached_property
    def validation(self) -> Validation:
        assert self.data.held_out is not None
        return Validation(self.data.held_out.groups)

    def held_out_rewards(self) -> Tensor:
        """Computed once for each state of the weights."""
        assert self.data.held_out is not None
        if self._latest is None or self._latest[0] != self.state.global_step:
            self._latest = self.state.global_step, self.rewards(self.data.held_out.pairs)
        return self._latest[1]

    def margins(self) -> Any:
        chosen, rejected = self.held_out_rewards().double().unbind(1)
        return (chosen - rejected).numpy()

    def measures(self) -> dict[str, Any]:
        return self.validation.accuracy(self.margins())

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = self.data.train.counts | {"steps": self.state.global_step}
        if held_out := self.data.held_out:
            summary["validation"] = held_out.counts | self.measures()
        return summary | ({"note": self.data.note} if self.data.note else {})

    # What follows overrides the Trainer.

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        measures = self.measures()
        if self.is_world_process_zero():
            self.run.append(VALIDATIONS_FILE, [{"step": self.state.global_step} | measures])
        slices = {
            f"eval_{name}/{label}": estimate["value"]
            for name in ("languages", "domains", "strengths")
            for label, estimate in measures[name].items()
        }
        longer = {"eval_longer": measures["longer"]["accuracy"]["value"]}
        return self.report_validation("accuracy", measures["accuracy"], longer | slices)

    def _load_best_model(self) -> None:
        self._latest = None
        super()._load_best_model()


class PreferenceTrainer(HeldOutTrainer, GroupTrainer):
    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: TrainConfig,
        chat: ChatTemplate,
        run: RunFolder,
        data: PairData,
    ) -> None:
        if (team := config.deepspeed.sequence_parallel) > 1:
            split_rows(model, team, args.ddp_timeout_delta)
        super().__init__(model, args, config, chat, run, len(data.train.pairs))
        self.data = data

    def largest_pass(self) -> LargestPass:
        longest = self.longest_rows(self.data.train.pairs, self.schedule.batch_size)
        return LargestPass.packed([(r.id, r.tokens) for r in longest], self.token_budget, shares_prompts(self.network))

    def summary(self) -> dict[str, Any]:
        return super().summary() | self.last_steps("loss", "margin")
