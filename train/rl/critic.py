"""PPO's value function: a head on the policy, or a model of its own that starts as a reward model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...core.config import Config
from ...core.errors import UserError
from ...models.chat.template import ChatTemplate
from ...models.loading.adapters import LoraConfig
from ...models.loading.locations import OptionalModelName, adapter_base
from ...models.loading.weights import Float32Linear, load_trainable
from ...models.passes import TokenGroup, response_states, unwrapped


class CriticConfig(Config):
    kind: Literal["head", "model"] = "head"
    """A linear `head` on the policy, or a `model` of its own, which takes adapters if the policy does."""
    path: OptionalModelName = None
    """For `model`: the reward model to start from, with the policy's vocabulary; by default reward.path."""
    learning_rate: float | None = Field(default=None, gt=0)
    """By default the policy's. It follows the same schedule."""
    warmup_steps: int = Field(default=0, ge=0)
    """In this many first steps the critic alone learns."""

    @model_validator(mode="after")
    def _path_is_a_models(self) -> Self:
        if self.path and self.kind == "head":
            raise ValueError("`path` needs critic=model")
        return self

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if value != "head"}


class Critic:
    """It is a submodule of the policy, so that one optimiser and one DDP or DeepSpeed engine hold both."""

    name: str
    file: str
    module: Any

    def attach(self, policy: nn.Module) -> None:
        policy.add_module(self.name, self.module)

    def values(self, groups: Sequence[TokenGroup], policy_states: Tensor) -> Tensor:
        """[tokens]: the value of the state from which each response token was chosen."""
        raise NotImplementedError

    def trained(self) -> dict[str, Tensor]:
        return {key: own for key, own in self.module.named_parameters() if own.requires_grad}

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """From the weights of the policy with its critic."""
        save_file({key: weights[f"{self.name}.{key}"].cpu().clone() for key in self.trained()}, folder / self.file)

    def saved(self, folder: Path) -> dict[str, Tensor]:
        """By their names in the policy."""
        return {f"{self.name}.{key}": own for key, own in load_file(folder / self.file).items()}


class ValueHead(Critic):
    name, file = "value_head", "value_head.safetensors"

    def __init__(self, policy: nn.Module) -> None:
        self.module = Float32Linear(unwrapped(policy).get_output_embeddings().in_features, 1)
        for parameter in self.module.parameters():
            nn.init.zeros_(parameter)

    def values(self, groups: Sequence[TokenGroup], policy_states: Tensor) -> Tensor:
        return self.module(policy_states)[:, 0]


class ValueModel(Critic):
    """Reads the policy's own tokens, and applies the reward model's head at each."""

    name, file = "critic", "critic-v1.safetensors"

    def __init__(self, path: str, policy: ChatTemplate, lora: LoraConfig | None, bf16: bool) -> None:
        try:
            chat = ChatTemplate(path, scorer=True)
            if chat.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
                raise UserError(f"{path} has another vocabulary than {policy.name}. Use critic=head")
            # An adapter keeps the rank that it was trained with.
            self.module = load_trainable(chat, lora and LoraConfig() if adapter_base(path) else lora, bf16, scorer=True)
        except UserError as error:
            raise UserError(str(error), key="critic.path") from error
        if not hasattr(unwrapped(self.module), "score"):
            raise UserError(
                f"{path} is no decoder, so it has no value for each token. Use critic=head", key="critic.path"
            )

    def values(self, groups: Sequence[TokenGroup], policy_states: Tensor) -> Tensor:
        return unwrapped(self.module).score(response_states(self.module, groups))[:, 0].float()


def give_own_groups(optimizer: torch.optim.Optimizer, critic: Critic, learning_rate: float | None) -> None:
    """Split each parameter group into the policy's and the critic's, which is marked `critic`."""
    own, groups = set(critic.trained().values()), list(optimizer.param_groups)
    optimizer.param_groups.clear()
    for is_critic in (False, True):
        for group in groups:
            if parameters := [parameter for parameter in group["params"] if (parameter in own) == is_critic]:
                rate = (is_critic and learning_rate) or group["lr"]
                optimizer.add_param_group(group | {"params": parameters, "lr": rate, "critic": is_critic})
