"""`reward=implicit`: a policy as a reward, by the sum of log π − log π_ref over all that the assistant writes."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated, Literal

import torch
from pydantic import Field

from ...core.config import OPERATIONAL, QuantizationConfig
from ...core.errors import UserError
from ...data.records import Group
from ...models.batching import DEFAULT_TOKENS, infer
from ...models.chat.template import ChatTemplate
from ...models.loading.form import Form
from ...models.loading.locations import (
    ModelName,
    OptionalModelName,
    adapter_base,
    found_again,
    model_fingerprint,
    read_metadata,
)
from ...models.loading.reference import Reference
from ...models.loading.weights import load_policy
from ...models.passes import token_logprobs
from ..interface import MODEL_PASS_LOCK, RewardKind, Score


class ImplicitRewardConfig(QuantizationConfig, RewardKind):
    kind: Literal["implicit"] = "implicit"
    path: ModelName
    """The policy: a `dpo` or `ppo` run's folder, a model folder or a hub id."""
    reference: OptionalModelName = None
    """The reference model; by default the one that the policy was trained against."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the model's window."""
    reasoning: bool = True
    """Count the response's reasoning too, as DPO does."""
    bf16: bool | None = None
    """By default on a GPU, except for a fully fine-tuned run, whose small updates need TF32. false is fp32."""
    micro_batch_tokens: Annotated[int, OPERATIONAL] = Field(default=DEFAULT_TOKENS, ge=1)
    """Tokens in one forward pass."""

    def check(self, groups: Sequence[Group]) -> None:
        if self.reference is None:
            _trained_against(self.path)

    def load(self) -> "ImplicitReward":
        return ImplicitReward(self)


class ImplicitReward:
    def __init__(self, config: ImplicitRewardConfig) -> None:
        reference = config.reference or _trained_against(config.path)
        self._chat = ChatTemplate(config.path, max_length=config.max_length, reasoning=config.reasoning)
        fully_tuned = read_metadata(config.path).reference is not None and adapter_base(config.path) is None
        self._tf32 = config.bf16 is None and fully_tuned
        self._policy = load_policy(config.path, False if self._tf32 else config.bf16, form=Form(config.quantization))
        # A whole policy's files hold the scaling and the rounding that its reference had in training.
        as_trained = None if config.reference else Form.in_training(config.path)
        self._reference = Reference(reference, self._policy, self._chat, as_trained)
        self._budget = config.micro_batch_tokens

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        tokens = list(map(self._chat.for_implicit_reward, groups))
        with MODEL_PASS_LOCK, _in_tf32() if self._tf32 else nullcontext():
            policy = infer(self._policy, tokens, token_logprobs, self._budget)
            with self._reference.model() as model:
                reference = infer(model, tokens, token_logprobs, self._budget)
        results = []
        for group, policy_logprobs, reference_logprobs in zip(tokens, policy, reference, strict=True):
            branches = zip(policy_logprobs, reference_logprobs, strict=True)
            ratios = [float((log_pi - log_ref).sum()) for log_pi, log_ref in branches]
            results.append([Score.of(sum(reply), group.truncated) for reply in group.by_reply(ratios)])
        return results


@contextmanager
def _in_tf32() -> Generator[None]:
    """Run a GPU's products of fp32 matrices on its tensor cores, which keep three more bits than training's bf16."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def _trained_against(policy: str) -> str:
    """Find the reference model that the policy's metadata names, and refuse one that has changed since."""
    metadata = read_metadata(policy)
    if metadata.reference is None:
        raise UserError(
            f"is required, since {policy} does not name the model that it started from", key="reward.reference"
        )
    if found := found_again(metadata.reference, str(metadata.reference_fingerprint), policy):
        return found
    if model_fingerprint(metadata.reference) != metadata.reference_fingerprint:
        raise UserError(
            f"{metadata.reference} has changed since {policy} was trained. Name one to use", key="reward.reference"
        )
    return metadata.reference
