"""The `dpo` job: DPO, with LongReward's cross-entropy term on the chosen response."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
import xxhash
from pydantic import Field
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..data.errors import RunError
from ..data.files import replacing
from ..data.run_folder import RunFolder
from ..models.chat import Chat
from ..models.loading import load_trainable
from ..models.locations import Notes, OptionalModelName
from ..models.passes import TokenGroup, token_logprobs
from ..models.reference import check_same_tokens, load_like, reference_notes
from . import losses
from .preferences import Pair, PairData, PreferenceConfig, PreferenceTrainer
from .trainer import Terms

REFERENCE_FILE = "reference.safetensors"


class DpoConfig(PreferenceConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    reference: OptionalModelName = None
    """The model to stay close to; by default the starting model."""
    beta: float = Field(default=0.15, gt=0)
    """DPO's β."""
    ce_weight: float = Field(default=0.1, ge=0)
    """λ, the weight of the cross-entropy on the chosen response. 0 is plain DPO."""
    ce_reduction: Literal["mean", "sum"] = "mean"
    """The cross-entropy's `mean` over the step's chosen tokens, or its `sum` over each response's."""


def response_logprobs(model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
    return torch.stack([tokens.sum() for tokens in token_logprobs(model, groups)])


class DpoTrainer(PreferenceTrainer):
    """The reference's log-probabilities are computed before the first step, so training holds no second model."""

    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: DpoConfig, chat: Chat, run: RunFolder, data: PairData
    ) -> None:
        super().__init__(model, args, config, chat, run, data)
        self.config = config
        self._notes = reference_notes(config.reference or config.model)
        self._reference: dict[str, Tensor] = {}

    def begin(self) -> None:
        path = self.run.path / REFERENCE_FILE
        if self.state.global_step:
            if not path.is_file():
                raise RunError(f"{path} is missing, and a checkpoint cannot stand in for the reference.")
            with safe_open(path, "pt") as file:
                if file.metadata() != self._reference_key():
                    raise RunError(f"The tokens or the precision have changed since {path} was computed.")
            self._reference = load_file(path)
            return
        model = load_like(self.config.reference, self.network) if self.config.reference else self.network
        steps = range(min(self.state.max_steps, self.schedule.steps_per_epoch))
        used = [self.data.train.pairs[index] for step in steps for index in self.schedule.step(step)]
        train = torch.full((len(self.data.train.pairs), 2), torch.nan)
        train[[pair.index for pair in used]] = self.outputs("reference pass", model, used, response_logprobs)
        self._reference = {"train": train}
        if held_out := self.data.held_out:
            self._reference["held_out"] = self.outputs("reference pass", model, held_out.pairs, response_logprobs)
        if self.args.should_save:
            with replacing(path) as partial:
                save_file(self._reference, partial, self._reference_key())

    def _reference_key(self) -> dict[str, str]:
        """What the stored log-probabilities depend on, beyond the run's identity."""
        tokens = xxhash.xxh3_128()
        for pair in [*self.data.train.pairs, *(self.data.held_out.pairs if self.data.held_out else ())]:
            for ids in (pair.tokens.prompt, *pair.tokens.responses):
                tokens.update(ids.numpy().tobytes())
        return {"tokens": tokens.hexdigest(), "bf16": str(self.args.bf16)}

    def train_on(self, indices: list[int]) -> float:
        pairs, beta = [self.data.train.pairs[index] for index in indices], self.config.beta
        chosen_tokens = sum(len(pair.tokens.responses[0]) for pair in pairs)
        ce_count = chosen_tokens if self.config.ce_reduction == "mean" else len(pairs)

        def terms(batch: list[Pair]) -> Terms:
            log_pi = response_logprobs(self.network, [pair.tokens for pair in batch]).view(-1, 2)
            log_ref = self._reference["train"][[pair.index for pair in batch]].to(log_pi.device)
            chosen, rejected = (log_pi - log_ref).unbind(1)
            preference = losses.dpo(chosen, rejected, beta) / len(pairs)
            cross_entropy = -log_pi[:, 0] / ce_count
            return {
                "loss": preference + self.config.ce_weight * cross_entropy,
                "dpo_loss": preference.detach(),
                "cross_entropy": cross_entropy.detach(),
                "accuracy": (chosen > rejected) / len(pairs),
                "margin": beta * (chosen - rejected).detach() / len(pairs),
                "chosen_reward": beta * chosen.detach() / len(pairs),
                "rejected_reward": beta * rejected.detach() / len(pairs),
            }

        return self.accumulate(pairs, terms)

    def margins(self, pairs: Sequence[Pair]) -> Tensor:
        log_ratio = (
            self.outputs("validation pass", self.network, pairs, response_logprobs) - self._reference["held_out"]
        )
        return log_ratio[:, 0] - log_ratio[:, 1]

    def notes(self) -> Notes:
        return self._notes


def dpo(config: DpoConfig, run: RunFolder) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = Chat(config.model, config, config.max_length, now=run.started())
    if config.reference:
        check_same_tokens(config.reference, chat)
    data = PairData.read(config, chat.for_policy)
    set_seed(config.seed)
    trainer = DpoTrainer(load_trainable(chat, config.lora, args.bf16), args, config, chat, run, data)
    trainer.fit()
    return trainer.summary()
