"""The `rm` job: train a scalar reward model on preferences."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor
from transformers import set_seed

from ..data.run_folder import RunFolder
from ..models.chat import Chat
from ..models.loading import load_trainable
from ..models.locations import Notes
from ..models.passes import sequence_scores, unwrapped
from . import losses
from .preferences import PairData, PreferenceConfig, PreferenceTrainer
from .tokenised import Tokenised
from .trainer import Terms


class RmConfig(PreferenceConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-5}

    batch_size: int = Field(default=64, ge=1)
    """Pairs in each optimiser step, over all processes."""
    loss: Literal["scaled", "plain"] = "scaled"
    """Bradley-Terry, `scaled` by each pair's strength or `plain`."""
    freeze_embeddings: bool = False
    """Leave the token embeddings as they are. In a small multilingual encoder they are most of the weights."""


class RewardTrainer(PreferenceTrainer):
    scaled: bool = True

    def train_on(self, indices: list[int]) -> float:
        def terms(batch: list[Tokenised]) -> Terms:
            chosen, rejected = sequence_scores(self.network, [pair.tokens for pair in batch]).view(-1, 2).unbind(1)
            strength = chosen.new_tensor([pair.strength if self.scaled else 1 for pair in batch])
            return {
                "loss": losses.bradley_terry(chosen, rejected, strength) / len(indices),
                "accuracy": (chosen > rejected) / len(indices),
                "margin": (chosen - rejected).detach() / len(indices),
            }

        return self.accumulate([self.data.train.pairs[index] for index in indices], terms)

    def margins(self, pairs: Sequence[Tokenised]) -> Tensor:
        scores = self.outputs("validation score", pairs, partial(self.numbers, self.network, sequence_scores))
        return scores[:, 0] - scores[:, 1]

    def notes(self) -> Notes:
        return Notes(max_length=self.chat.max_length)


def rm(config: RmConfig, run: RunFolder) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = Chat(config.model, config, config.max_length, scorer=True, now=run.started())
    data = PairData.read(config, chat.for_scorer)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16, scorer=True)
    if config.freeze_embeddings:
        unwrapped(model).get_input_embeddings().requires_grad_(False)
    trainer = RewardTrainer(model, args, config, chat, run, data)
    trainer.scaled = config.loss == "scaled"
    trainer.fit()
    return trainer.summary()
