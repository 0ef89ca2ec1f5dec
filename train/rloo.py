"""The `rloo` job: TRL's RLOO on our rollouts, with the shared-prompt pass."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import torch
import trl
from datasets import Dataset
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments, set_seed
from trl.import_utils import is_vllm_available

from ..core.errors import UserError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.batching import tokens_computed
from ..models.chat.template import ChatTemplate
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, response_logprobs, shares_prompts
from ..models.sampling.generation import OnPolicySampling
from ..rewards.interface import Evaluations
from .engine.config import FIELDS
from .engine.trainer import accept_closures
from .engine.trial import LargestPass
from .rl.on_policy import OnPolicyConfig, OnPolicyTrainer, Task
from .rl.trl_passes import padded_logprobs
from .rl.vllm import VllmSource

# Guided decoding is left out: it would sample from another distribution than the one that is scored.
VLLM_FIELDS = {
    field.name: field.type
    for field in dataclasses.fields(trl.RLOOConfig)
    if "vllm" in field.name and field.name != "vllm_structured_outputs_regex"
}

# TRL would warn at each pass of the failures that we count, and of the rows that fill a pass.
logging.getLogger("trl.trainer.rloo_trainer").addFilter(lambda record: "returned None" not in record.getMessage())


class RlooSampling(OnPolicySampling):
    method: ClassVar[str] = "RLOO"

    n: int = Field(default=4, ge=2)
    """Responses for each prompt. Each one's baseline is the mean reward of the others."""


class RlooConfig(OnPolicyConfig):
    trainer_fields: ClassVar[dict[str, Any]] = FIELDS | VLLM_FIELDS

    sampling: RlooSampling = RlooSampling()  # pyright: ignore[reportIncompatibleVariableOverride]


class Row(NamedTuple):
    """One response, as TRL gets it. Without a reward it has no advantage, and is in no baseline."""

    prompt: list[int]
    response: list[int]
    reward: float | None


FILLER = Row([0], [0], None)


def reward(row: list[Row], **_: Any) -> list[float | None]:
    return [own.reward for own in row]


class RlooTrainer(OnPolicyTrainer, trl.RLOOTrainer):
    """TRL computes the leave-one-out advantages and the loss. The KL penalty is in the rewards that it gets, since
    its own reference would be loaded from the base model's name, or saved as a second adapter."""

    config: RlooConfig

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        config: RlooConfig,
        chat: ChatTemplate,
        run: RunFolder,
        task: Task,
    ) -> None:
        unread = Dataset.from_dict({"prompt": [""]})  # The schedule says what each pass is about.
        super().__init__(
            model, args, config, chat, run, len(task.prompts), train_dataset=unread, processing_class=chat.tokenizer,
            reward_funcs=reward,
        )  # fmt: skip
        accept_closures(model)
        self.aux_loss_enabled = False
        self.config, self.task = config, task
        self._rows: list[Row] = []
        if self.use_vllm:
            self.source = VllmSource(self)

    def largest_pass(self) -> LargestPass:
        longest = self.longest_rollouts()[: self.args.per_device_train_batch_size // self.config.sampling.n]
        return LargestPass(longest[0][0], [group for _, group in longest])

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        return self.model_wrapped(closure=lambda: response_logprobs(self.network, groups))

    def _rows_of_step(self) -> list[Row]:
        """This rank's, `sampling.n` for each prompt. TRL's mean over all rows becomes that over the rewarded ones."""
        args, n = self.args, self.config.sampling.n
        rewarded = self.collect(self.schedule.step(self.state.global_step))
        self.step_ids = [own.prompt.id for own in rewarded]
        if rewarded:
            self.record({"groups_without_signal": fmean(len(set(own.rewards)) < 2 for own in rewarded)})
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        scale = size * args.world_size / max(1, sum(len(own.rewards) for own in rewarded))
        rows: list[Row] = []
        for own in sorted(rewarded, key=lambda own: -len(own.prompt.tokens.prompt))[
            args.process_index :: args.world_size
        ]:
            prompt = own.prompt.tokens.prompt.tolist()
            rows += [
                Row(prompt, rollout.ids.tolist(), scale * (score - own.kl_coef * rollout.kl))
                for rollout, score in zip(own.rollouts, own.rewards, strict=True)
            ]
            rows += [FILLER] * (n - len(own.rewards))
        return rows + [FILLER] * (size - len(rows))

    # What follows overrides TRL's trainer.

    def get_train_dataloader(self) -> DataLoader:
        passes: Any = range(self.schedule.steps_per_epoch * self.args.gradient_accumulation_steps)
        return DataLoader(passes, collate_fn=lambda _: [{"prompt": ""}], generator=torch.Generator())

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        rows, size = self._rows or self._rows_of_step(), self.args.per_device_train_batch_size
        self._rows = rows[size:]
        return super()._generate_and_score_completions([{"prompt": row, "row": row} for row in rows[:size]])

    def _generate(self, prompts: list[Row]) -> Any:
        return [row.prompt for row in prompts], [row.response for row in prompts], [""] * len(prompts)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """A step makes one update, so the ratio is 1 and only its gradient counts. That spares TRL's first pass."""
        zeros = torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device)
        if not torch.is_grad_enabled():
            return zeros, zeros, None
        temperature = self.config.sampling.temperature
        logprobs = padded_logprobs(model, self.network, input_ids, attention_mask, logits_to_keep, temperature)
        return logprobs - logprobs.detach(), zeros, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._metrics["train"] = defaultdict(list)  # TRL's are of scaled rewards and filled passes.
        super().log(logs, start_time)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL's would describe a training that it has not seen."""


def _prompts_per_pass(config: RlooConfig, task: Task, shared: bool, prompts_per_rank: int) -> int:
    """As many as fit `micro_batch_tokens` at the longest, since TRL's passes are all of one size."""
    longest = max((prompt.tokens.prompt for prompt in task.prompts), key=len)
    largest = TokenGroup(longest, [torch.empty(config.sampling.max_new_tokens)] * config.sampling.n)
    return max(1, min(prompts_per_rank, config.micro_batch_tokens // tokens_computed([largest], shared)))


def rloo(config: RlooConfig, run: RunFolder, evaluations: Evaluations) -> dict[str, Any]:
    sampling, use_vllm = config.sampling, config.trainer.get("use_vllm")
    if use_vllm and not is_vllm_available():
        raise UserError("needs vLLM, also to talk to a server: pip install 'trl[vllm]'", key="trainer.use_vllm")
    bf16 = config.training_arguments(run.path, trl.RLOOConfig, per_device_train_batch_size=2).bf16
    chat = ChatTemplate(config.model, config, config.max_length, now=run.started())
    task = Task.of(config, chat, run)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, bf16)
    prompts_per_rank = -(-config.batch_size // config.launch.ranks)
    passes = -(-prompts_per_rank // _prompts_per_pass(config, task, shares_prompts(model), prompts_per_rank))
    args = config.training_arguments(
        run.path,
        trl.RLOOConfig,
        per_device_train_batch_size=-(-prompts_per_rank // passes) * sampling.n,
        gradient_accumulation_steps=passes,
        steps_per_generation=1,
        num_generations=sampling.n,
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        generation_kwargs={"stop_token_ids": sorted(chat.stop_ids)} if use_vllm else None,
        beta=0.0,
        pad_to_multiple_of=None,
    )
    return RlooTrainer(model, args, config, chat, run, task).align(evaluations)


JOB = Job(
    "rloo",
    RlooConfig,
    rloo,
    aligns_policy=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("rloo", config),
)
