"""TRL's GRPO on a generative reward model's verdicts, with our sampler and the shared-prompt pass."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ...core import ranks
from ...core.errors import RunError
from ...core.files import read_jsonl
from ...core.run_folder import RunFolder
from ...data.records import Group
from ...llm.judges import without_reasoning
from ...models.chat.template import ChatTemplate
from ...models.loading.locations import ModelMetadata
from ...models.passes import TokenGroup, response_logprobs
from ...models.sampling.cut_off import warn_if_cut_off
from ...models.sampling.generation import SamplingConfig, derived_seed, sample_in_batches
from ...models.sampling.sampler import Sampler, SampleRequest
from ...rewards.kinds.ranking import Verdict
from ...stats.intervals import mean
from ..engine.config import TrainConfig
from ..engine.schedule import quarters
from ..engine.tokenised import Tokenised
from ..engine.trainer import accept_closures
from ..engine.trial import LargestPass, with_longest_responses
from ..preference.pair_data import PairData
from ..preference.preferences import HeldOutTrainer
from .trl_passes import padded_logprobs

REWARDS = ("format", "accuracy")
STEPS_WITHOUT_VERDICT = 10
# TRL's metrics that hold for this loss, by our names.
METRICS = {
    "reward": "reward",
    "rewards/format_reward/mean": "format_reward",
    "rewards/accuracy_reward/mean": "accuracy_reward",
    "completions/mean_length": "tokens",
    "frac_reward_zero_std": "groups_without_signal",
}


def format_reward(rollout: list[dict[str, Any]], **_: Any) -> list[float]:
    return [row["format"] for row in rollout]


def accuracy_reward(rollout: list[dict[str, Any]], **_: Any) -> list[float]:
    return [row["accuracy"] for row in rollout]


class GenrmTrainer(HeldOutTrainer, trl.GRPOTrainer):
    """A pair's tokens are its request in both orders, split after the start that they share."""

    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: TrainConfig, chat: ChatTemplate, run: RunFolder,
        data: PairData, sampling: SamplingConfig, label: Callable[[Group], Verdict], helpfulness: bool,
    ) -> None:  # fmt: skip
        unread = Dataset.from_dict({"prompt": [""]})  # The schedule says what each pass is about.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using 'rollout_func'")
            super().__init__(
                model, args, config, chat, run, len(data.train.pairs), train_dataset=unread, eval_dataset=unread,
                processing_class=chat.tokenizer, reward_funcs=[format_reward, accuracy_reward],
                rollout_func=lambda *_: self._next_rollout(),
            )  # fmt: skip
        accept_closures(model)
        self.aux_loss_enabled = False
        self.data, self._sampling, self._label, self._helpfulness = data, sampling, label, helpfulness
        self._pending: list[dict[str, Any]] = []
        self._steps_without_verdict = 0

    def notes(self) -> ModelMetadata:
        new_tokens = self._sampling.max_new_tokens
        return ModelMetadata(max_length=self.chat.max_length, max_new_tokens=new_tokens, helpfulness=self._helpfulness)

    def largest_pass(self) -> LargestPass:
        (pair,), sampling = self.longest_rows(self.data.train.pairs, 1), self._sampling
        group = with_longest_responses(_request(pair.tokens, 0), sampling.n, sampling.max_new_tokens)
        return LargestPass(pair.id, [group])

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        return self.model_wrapped(closure=lambda: response_logprobs(self.network, groups))

    def _next_rollout(self) -> dict[str, Any]:
        if not self._pending:
            self._pending = self._sample_step()
        return self._pending.pop(0)

    def _sample_step(self) -> list[dict[str, Any]]:
        """This rank's passes of the step, sampled side by side. An epoch's short last step repeats its pairs."""
        step, args, train = self.state.global_step, self.args, self.data.train
        indices = self.schedule.step(step)
        lengths = [train.pairs[index].tokens.longest() for index in indices]
        slots = list(range(self.schedule.batch_size))
        if args.world_size > 1:  # Requests of like length then run side by side.
            slots = sorted(slots, key=lambda slot: -lengths[slot % len(indices)])[args.process_index :: args.world_size]
        pairs = [train.pairs[indices[slot % len(indices)]] for slot in slots]
        flips = [derived_seed(args.seed, "order", step, slot) % 2 for slot in slots]
        requests = [
            self._sampling.request(_request(pair.tokens, flip), derived_seed(args.seed, step, slot))
            for pair, flip, slot in zip(pairs, flips, slots, strict=True)
        ]
        passes = []
        with self.inference():
            sampled = self._sample(requests)
        for pair, flip, request, replies in zip(pairs, flips, requests, sampled, strict=True):
            label = self._label(train.groups[pair.index])
            about = {"step": step + 1, "id": pair.id, "swapped": bool(flip)}
            rows = [about | self._graded(ids, label.swapped() if flip else label) for ids in replies]
            tokens = {"prompt_ids": [request.prompt.tolist()] * len(rows), "logprobs": None}
            passes.append(tokens | {"completion_ids": [ids.tolist() for ids in replies], "rollout": rows})
        self._record([row for each in ranks.gather([own["rollout"] for own in passes]) for own in each for row in own])
        return passes

    def _sample(self, requests: Sequence[SampleRequest]) -> list[list[Tensor]]:
        training = self.network.training
        self.network.eval()
        replies = sample_in_batches(Sampler(self.network, self.chat.stop_ids), requests, self._sampling.cache_tokens)
        self.network.train(training)
        return replies

    def _verdict(self, ids: Tensor) -> Verdict | None:
        text, finished = self.chat.decode(ids)
        try:
            verdict = Verdict.read(without_reasoning(text))
        except ValueError:
            return None
        return verdict if finished and (verdict.helpfulness or not self._helpfulness) else None

    def _graded(self, ids: Tensor, label: Verdict) -> dict[str, Any]:
        """Any verdict in the format earns more than none."""
        (text, finished), verdict = self.chat.decode(ids), self._verdict(ids)
        rewards = {"format": float(bool(verdict)), "accuracy": verdict.accuracy(label) if verdict else 0.0}
        return {"reply": text, "finished": finished, "label": label.ranking} | rewards

    def _record(self, rows: list[dict[str, Any]]) -> None:
        self.step_ids = list(dict.fromkeys(row["id"] for row in rows))
        if self.is_world_process_zero():
            self.run.append("rollouts.jsonl", rows)
        if not self.state.global_step:
            finished = [row["finished"] for row in rows]
            warn_if_cut_off(finished, self._sampling.max_new_tokens, self.chat.can_stop_thinking)
        self._steps_without_verdict = 0 if any(row["format"] for row in rows) else self._steps_without_verdict + 1
        if self._steps_without_verdict >= min(STEPS_WITHOUT_VERDICT, self.state.max_steps):
            cut_off = sum(not row["finished"] for row in rows)
            raise RunError(
                f"No reply of {self._steps_without_verdict} steps had a verdict, so there is nothing to learn from. "
                f"{cut_off} of the last {len(rows)} were cut off at sampling.max_new_tokens. Raise it, or use "
                "warm_start.enabled=true. The replies are in rollouts.jsonl."
            )

    def rewards(self, pairs: Sequence[Tokenised]) -> Tensor:
        """In each order, how firmly a greedy reply prefers the response shown first. 0 is a reply with no verdict."""

        def numbers(groups: list[TokenGroup]) -> list[list[float]]:
            new_tokens = self._sampling.max_new_tokens
            requests = [SampleRequest(_request(own, flip), 1, new_tokens, 0) for own in groups for flip in (0, 1)]
            verdicts = [self._verdict(ids) for (ids,) in self._sample(requests)]
            return np.reshape([3.5 - verdict.ranking if verdict else 0 for verdict in verdicts], (-1, 2)).tolist()

        return self.outputs("validation verdict", pairs, numbers)

    def margins(self) -> Any:
        return super().margins() * self.held_out_rewards().all(1).numpy()

    def measures(self) -> dict[str, Any]:
        first, second = self.held_out_rewards().numpy().T
        shares = {"no_verdict": first * second == 0, "order_disagreement": first * second > 0}
        return super().measures() | {name: self.validation.share(hits) for name, hits in shares.items()}

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if not self.is_world_process_zero():
            return summary
        rows, steps = read_jsonl(self.run.path / "rollouts.jsonl"), self.state.global_step
        for name, span in quarters(steps).items():
            own = [row for row in rows if row["step"] in span]
            ids = [row["id"] for row in own]
            summary[name] = {f"{key}_reward": mean([row[key] for row in own], ids) for key in REWARDS}
        if self.data.held_out:
            summary["validation"]["style"] = self.validation.style(self.margins())
        return summary | {"cut_off": sum(not row["finished"] for row in rows)}

    # What follows overrides TRL's trainer.

    def get_train_dataloader(self) -> DataLoader:
        passes: Any = range(self.schedule.steps_per_epoch * self.args.gradient_accumulation_steps)
        rows = range(self._sampling.n)
        return DataLoader(passes, collate_fn=lambda _: [{"prompt": ""} for _ in rows], generator=torch.Generator())

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """The entropies would only be logged, and are not computed."""
        temperature = self._sampling.temperature
        logprobs = padded_logprobs(model, self.network, input_ids, attention_mask, logits_to_keep, temperature)
        return logprobs, torch.zeros_like(logprobs), None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        collected = self._metrics["train"]
        if "loss" in logs:
            logs |= {ours: float(np.mean(collected[theirs])) for theirs, ours in METRICS.items()}
            collected.clear()
        self._metrics["train"] = type(collected)(list)  # TRL would add all the others.
        super().log(logs, start_time)
        self._metrics["train"] = collected

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """The job writes its own."""


def _request(tokens: TokenGroup, flip: int) -> Tensor:
    return torch.cat([tokens.prompt, tokens.responses[flip]])
