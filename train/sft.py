"""The `sft` job: supervised fine-tuning on responses."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import set_seed

from ..core import ranks
from ..core.errors import UserError
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.cleaning.selection import describe
from ..data.records import Group, clusters
from ..data.sources import DataConfig
from ..models.chat.template import ChatTemplate
from ..models.experts import Routers
from ..models.loading.locations import ModelMetadata
from ..models.loading.weights import load_trainable
from ..models.logits import chunked_logprobs, logprobs_of
from ..models.passes import (
    TokenGroup,
    logprobs_and_states,
    response_logprobs,
    response_states,
    shares_prompts,
    unwrapped,
)
from ..models.uploads import upload
from ..stats.intervals import Estimate, mean
from . import losses
from .dry_run.plan import Workload, plan
from .engine.config import TrainConfig
from .engine.inference import values_by, values_of_rows
from .engine.tokenised import Tokenised, tokenise
from .engine.trainer import Engine, Objective, Terms, sum_by_example
from .summary import TrainingSummary, counted, last_steps, with_interval

log = logging.getLogger(__name__)

PROBE_TOKENS = 16


class SftConfig(TrainConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-5}
    validation_metric: ClassVar[str] = "loss"

    eval_data: DataConfig | None = None
    """Held-out rows, whose loss is measured after training and as trainer.eval_strategy asks."""

    @property
    def validates(self) -> bool:
        return bool(self.eval_data)


class Examples:
    """Each response of each row as tokens, or for a preference the chosen one. Ties are left out and counted."""

    def __init__(self, key: str, data: DataConfig, chat: ChatTemplate) -> None:
        rows, ties = data.read(), 0
        self.row_of: list[int] = []
        responses: list[int] = []
        for index, row in enumerate(rows):
            if not row.responses:
                raise UserError(f"row {row.id} has no response to learn from", key=key)
            ties += row.strength == 0
            learnt = len(row.responses) if row.strength is None else int(row.strength > 0)
            self.row_of += [index] * learnt
            responses += range(learnt)
        if not responses:
            raise UserError("every pair is a tie", key=key)

        def with_one_response(example: int) -> Group:
            row = rows[self.row_of[example]]
            return replace(row, responses=[row.responses[responses[example]]])

        self.groups = Lazy(with_one_response, range(len(responses)))
        self.tokenised = tokenise(key, self.groups, chat.for_policy)
        sizes = [(example.tokens.longest(), example.tokens.truncated) for example in self.tokenised]
        self._longest, truncated = max(length for length, _ in sizes), sum(is_cut for _, is_cut in sizes)
        self.counts = {"rows": len(rows), "responses": len(responses), "ties": ties, "truncated": truncated}
        log.info("%s: %s", key, describe(self.counts))

    def joined(self, indices: Sequence[int], budget: int) -> list[Tokenised]:
        """These examples, with those of one row as one group, as far as that takes no more memory.

        A group stays within `budget` tokens, or within the longest example if that is longer.
        """
        groups: list[Tokenised] = []
        for index in sorted(indices):
            example = self.tokenised[index]
            if groups and self.row_of[groups[-1].index] == self.row_of[index]:
                earlier = groups[-1].tokens
                both = TokenGroup(earlier.prompt, [*earlier.responses, *example.tokens.responses])
                # Truncation may have given them different prompts.
                if torch.equal(earlier.prompt, example.tokens.prompt) and sum(both.lengths()) <= max(
                    budget, self._longest
                ):
                    groups[-1] = replace(groups[-1], tokens=both)
                    continue
            groups.append(example)
        return groups


class Sft(Objective):
    """The mean cross-entropy over a step's response tokens. A mixture of experts adds its load-balancing loss."""

    def __init__(self, model: nn.Module, train: Examples, held_out: Examples | None) -> None:
        self.rows, self.metadata = train.tokenised, ModelMetadata()
        self._train, self._held_out = train, held_out
        self._routers = Routers(model)
        # The balance is that of each example's own tokens, so such a model takes one example in a pass.
        self._packed = not self._routers.balance_weight
        self._joins_rows = self._packed and shares_prompts(model)
        self._chunks_logits = shares_prompts(model)

    def prepare(self, engine: Engine) -> None:
        """Compute logits in chunks on the plain path too, if that gives the numbers of the model's own forward."""
        if self._chunks_logits:
            return
        tokens = self.rows[0].tokens
        probe = [TokenGroup(tokens.prompt[-PROBE_TOKENS:], [tokens.responses[0][:PROBE_TOKENS]])]
        with engine.inference():
            is_equal = torch.allclose(
                _figures_in_chunks(engine.model, probe), self.forward(engine.model, probe), atol=0.02
            )
        self._chunks_logits = bool(ranks.least(is_equal))
        if not self._chunks_logits:
            log.info("A row's logits are computed all at once, since this model's head is of its own kind.")

    def step(self, engine: Engine, indices: list[int]) -> None:
        budget = engine.config.micro_batch_tokens
        examples = self._train.joined(indices, budget) if self._joins_rows else [self.rows[index] for index in indices]
        tokens = sum(len(response) for example in examples for response in example.tokens.responses)
        routers = self._routers

        def terms(batch: list[Tokenised]) -> Terms:
            with routers.recording() as router_logits:
                per_token = self.forward(engine.model, [example.tokens for example in batch])
            log_pi, entropy, hits = sum_by_example(per_token, batch).unbind(1)
            metrics = {"loss": -log_pi / tokens, "entropy": entropy / tokens, "mean_token_accuracy": hits / tokens}
            if not routers.balance_weight:
                return metrics
            balance = losses.load_balancing(torch.cat(router_logits), routers.experts_per_token)[None] / len(examples)
            return metrics | {"loss": metrics["loss"] + routers.balance_weight * balance, "aux_loss": balance}

        engine.accumulate(examples, terms, self._packed)
        engine.record({"num_tokens": engine.state.num_input_tokens_seen}, is_total=True)

    def forward(self, model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
        if not self._chunks_logits:
            return torch.cat(logprobs_and_states(model, groups, measure=_token_figures)[0])
        return _figures_in_chunks(model, groups)

    def validate(self, engine: Engine) -> dict[str, Any]:
        return with_interval("loss", self.validation_loss(engine))

    def validation_loss(self, engine: Engine) -> Estimate:
        """The mean over all held-out response tokens."""
        assert self._held_out is not None
        rows, log_pi = self._held_out.tokenised, values_by(engine, engine.model, response_logprobs)
        lengths = [len(row.tokens.responses[0]) for row in rows]
        sums = values_of_rows(engine, "validation pass", rows, log_pi)
        means = [-total / length for (total,), length in zip(sums, lengths, strict=True)]
        return mean(means, clusters(self._held_out.groups), lengths)


def _figures_in_chunks(model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
    states = response_states(model, groups)
    targets = upload(torch.cat([response for group in groups for response in group.responses]), states.device)
    return chunked_logprobs(unwrapped(model), states, targets, 1, _token_figures)


def _token_figures(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[tokens, 3]: each target's log-probability, the entropy there, and whether the target is the likeliest token."""
    with torch.no_grad():
        entropy = torch.special.entr(logits.softmax(-1, dtype=torch.float32)).sum(-1)
        is_likeliest = logits.argmax(-1) == targets.to(logits.device)
    return torch.stack([logprobs_of(logits, targets, temperature), entropy, is_likeliest.float()], 1)


def sft(config: SftConfig, run: RunFolder) -> TrainingSummary:
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length)
    train = Examples("data", config.data, chat)
    held_out = config.eval_data and Examples("eval_data", config.eval_data, chat)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16)
    objective = Sft(model, train, held_out)
    engine = Engine(model, args, config, chat, run, objective)
    engine.fit()
    summary = counted(train.counts, engine.state.global_step) | last_steps(run, "loss")
    if held_out:
        summary["validation"] = held_out.counts | {"loss": objective.validation_loss(engine)}
    return summary


def findings(summary: TrainingSummary) -> Findings:
    if "last_steps" in summary:
        yield "training loss, last steps", summary["last_steps"]["loss"]
    if "validation" in summary:
        yield "validation loss", summary["validation"]["loss"]


def dry_run(config: SftConfig) -> dict[str, Any]:
    return plan(config, Workload(lambda chat: Examples("data", config.data, chat).tokenised))


JOB = Job(
    "sft",
    SftConfig,
    sft,
    findings,
    plan=dry_run,
    validates_by_loss=True,
    introduction="Supervised fine-tuning. The loss is the cross-entropy of a response token.",
)
