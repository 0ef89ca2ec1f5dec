"""The `kto` job: align a policy on thumbs up and down, by Kahneman-Tversky optimisation."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from transformers import set_seed

from ..core.errors import InvalidKeyError, UserError, under_key
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy
from ..data.cleaning.selection import Selection, select
from ..data.ratings import as_thumbs
from ..models.chat.template import ChatTemplate
from ..models.loading.reference import check_same_tokens, reference_metadata
from ..models.loading.weights import load_trainable
from ..models.passes import Branch, TokenGroup, response_logprobs
from ..models.sampling.generation import SamplingConfig
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .callbacks.monitor_prompts import MonitorPrompts
from .callbacks.policy import AlignmentConfig, fit_policy
from .dry_run.plan import Workload, plan
from .engine.inference import share_out, values_by
from .engine.tokenised import Tokenised
from .engine.trainer import Engine, Objective, Terms
from .preference.pair_data import PairData
from .preference.preferences import RatingsConfig, accuracy_findings, report_validation, summarise, value_table
from .preference.rated import HeldOutRatings
from .preference.reference_pass import ReferencePass
from .rollouts.needs import Needs
from .rollouts.source import sample_by_vllm
from .summary import TrainingSummary, last_steps

log = logging.getLogger(__name__)

# The paper advises 1 to 4/3 for the liked responses' weight in all over the disliked ones'. Further off gets a note.
BALANCED = (2 / 3, 2)


class KtoConfig(AlignmentConfig, RatingsConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    batch_size: int = Field(default=16, ge=1)
    """Prompts in each optimiser step, over all processes, each with up to 8 of its responses."""
    beta: float = Field(default=0.1, gt=0)
    """KTO's β. A higher one keeps the policy nearer to the reference."""
    desirable_weight: float = Field(default=1, ge=0)
    """λ_D, the weight of a liked response's loss."""
    undesirable_weight: float = Field(default=1, ge=0)
    """λ_U, the weight of a disliked response's loss."""
    reasoning: bool = True
    """Train on the responses' reasoning too. false leaves it out."""

    @property
    def reads_reasoning(self) -> bool:
        return self.reasoning

    @model_validator(mode="after")
    def _needs_no_pairs(self) -> Self:
        if self.rebalance:
            raise InvalidKeyError("evens out the style of pairs, and `kto` trains on single responses", key="rebalance")
        return self


class Kto(Objective):
    """The mean of KTO's loss over a step's responses.

    Its reference point z₀ is the policy's KL from the reference. As in the paper, that is estimated on responses that
    belong to other prompts: each prompt gets those of one other, which is drawn once for the run.
    """

    def __init__(self, config: KtoConfig, data: PairData, max_length: int) -> None:
        self.rows, self.metadata = data.train.pairs, reference_metadata(config.reference_model)
        self._config, self._data, self._max_length = config, data, max_length
        self._held_out = data.rated_held_out and HeldOutRatings(data.rated_held_out, self._held_out_rewards)
        self._log_ref: dict[str, Tensor] = {}
        order = np.random.default_rng(config.seed).permutation(len(self.rows))
        self._other_row = np.roll(order, 1)[np.argsort(order)].tolist()

    def precompute(self, engine: Engine) -> None:
        """One pass over each prompt gives log π_ref of its own responses, and then of the mismatched ones."""

        def with_mismatched(index: int) -> Tokenised:
            row = self.rows[index]
            return replace(row, tokens=_after(row.tokens.prompt, _replies(row.tokens) + self._mismatched(index)))

        train = replace(self._data.train, pairs=Lazy(with_mismatched, range(len(self.rows))))
        data = PairData(train, self._data.rated_held_out, None)
        self._log_ref = ReferencePass(engine, data, self._config.reference, whole_lists=True).logprobs()

    def step(self, engine: Engine, indices: list[int]) -> None:
        config, rows = self._config, [self.rows[index] for index in indices]
        log_ref = {
            row.index: self._log_ref["train"][index, : row.tokens.reply_count()]
            for row, index in zip(rows, indices, strict=True)
        }
        liked = {row.index: torch.tensor(self._data.train.groups[row.index].targets) > 0.5 for row in rows}
        responses, z_0 = sum(row.tokens.reply_count() for row in rows), self._reference_point(engine, indices)

        def terms(batch: list[Tokenised]) -> Terms:
            log_pi = response_logprobs(engine.model, [row.tokens for row in batch])
            r = log_pi - upload(torch.cat([log_ref[row.index] for row in batch]), log_pi.device)
            desirable = upload(torch.cat([liked[row.index] for row in batch]), log_pi.device)
            loss = losses.kto(r, z_0, desirable, config.beta, config.desirable_weight, config.undesirable_weight)
            metrics = {"loss": loss, "margin": config.beta * torch.where(desirable, r - z_0, z_0 - r)}
            sizes = [row.tokens.reply_count() for row in batch]
            return {
                name: torch.stack([part.sum() for part in values.split(sizes)]) / responses
                for name, values in metrics.items()
            }

        engine.accumulate(rows, terms)
        engine.record({"kl": z_0})

    def _reference_point(self, engine: Engine, indices: list[int]) -> float:
        """z₀: the mean log π/π_ref of the step's mismatched responses, and at least 0. It has no gradient."""
        groups = [_after(self.rows[index].tokens.prompt, self._mismatched(index)) for index in indices]
        log_pi_of = values_by(engine, engine.model, response_logprobs)
        costs = [sum(group.lengths()) for group in groups]
        by_group = share_out(engine, costs, lambda places: log_pi_of([groups[place] for place in places]))
        log_ratios = []
        for index, log_pi in zip(indices, by_group, strict=True):
            log_ref = self._log_ref["train"][index, self.rows[index].tokens.reply_count() :][: len(log_pi)]
            log_ratios += (torch.tensor(log_pi) - log_ref).tolist()
        return max(0.0, fmean(log_ratios))

    def _mismatched(self, index: int) -> list[list[Branch]]:
        """The replies of this row's other row, cut to the room that this row's prompt leaves."""
        room = self._max_length - len(self.rows[index].tokens.prompt)
        return [
            [Branch(ids[:room], None if mask is None else mask[:room]) for ids, mask in reply]
            for reply in _replies(self.rows[self._other_row[index]].tokens)
        ]

    def _held_out_rewards(self, engine: Engine, rows: Sequence[Tokenised]) -> Tensor:
        log_pi = value_table(engine, "validation pass", rows, values_by(engine, engine.model, response_logprobs))
        return log_pi - self._log_ref["held_out"]

    def measures(self, engine: Engine) -> dict[str, Any]:
        assert self._held_out is not None
        return {"ratings": self._held_out.measures(engine)}

    def validate(self, engine: Engine) -> dict[str, Any]:
        return report_validation(engine, self.measures(engine))


def _replies(tokens: TokenGroup) -> list[list[Branch]]:
    return tokens.by_reply(tokens.branches())


def _after(prompt: Tensor, replies: list[list[Branch]]) -> TokenGroup:
    return TokenGroup.of(prompt, [branch for reply in replies for branch in reply], list(map(len, replies)))


def _thumbs_data(selection: Selection, chat: ChatTemplate, config: KtoConfig) -> PairData:
    """The rows as prompts with their liked and disliked responses."""
    with under_key("data"):
        train, undecided = as_thumbs(selection.train)
    with under_key("eval_data"):
        held_out, held_out_undecided = as_thumbs(selection.held_out or ())
    if len({row.prompt_key() for row in train}) < 2:
        raise UserError("needs thumbs on at least two prompts", key="data")
    data = PairData.of(replace(selection, train=train, held_out=held_out), chat.for_policy, lists=True)
    liked = sum(row.targets[0] == 1 for row in train)
    counts = {
        name: count for name, count in data.train.counts.items() if name not in ("pairs", "ties", "identical", "rated")
    }
    counts["rows"] = len(selection.train) + sum(selection.counts.values())
    counts |= {"liked": liked, "disliked": len(train) - liked, "undecided": undecided}
    if rated := data.rated_held_out:
        rated = replace(rated, counts=rated.counts | {"undecided": held_out_undecided})
    note = " ".join(filter(None, [data.note, _on_balance(liked, len(train) - liked, config)])) or None
    return PairData(replace(data.train, counts=counts), None, note, rated)


def _on_balance(liked: int, disliked: int, config: KtoConfig) -> str | None:
    """Log and return advice, where one kind of thumb outweighs the other."""
    up, down = liked * config.desirable_weight, disliked * config.undesirable_weight
    if BALANCED[0] * down <= up <= BALANCED[1] * down:
        return None
    note = f"{liked} responses are liked and {disliked} disliked, so one kind outweighs the other."
    if liked and down:
        note += f" desirable_weight={down / liked:.2g} would balance them."
    log.warning(note)
    return note


def kto(config: KtoConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    config.monitor.check_best_without_reward()
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, reasoning=config.reasoning)
    if config.reference:
        check_same_tokens(config.reference, chat)
    data = _thumbs_data(config.selection(run), chat, config)
    monitored = MonitorPrompts.of(config.monitor, chat, run, data.train.groups, SamplingConfig(), config.beta)
    vllm = monitored and Needs.of(config.monitor.sampling, "monitor.sampling", config, chat, args, [monitored.use()])
    set_seed(config.seed)
    objective = Kto(config, data, chat.max_length)
    model = load_trainable(chat, config.lora, args.bf16, quantization=config.quantization)
    engine = Engine(model, args, config, chat, run, objective)
    sample_by_vllm(engine, vllm)
    measured = fit_policy(engine, config, monitored, evaluations)
    if config.reference not in (None, config.model):
        measured["starts_at_chance"] = False
    return summarise(engine, data, objective.measures) | last_steps(run, "loss", "margin", "kl") | measured


def dry_run(config: KtoConfig) -> dict[str, Any]:
    config.monitor.check_best_without_reward()
    workload = Workload(
        lambda chat: _thumbs_data(select(config), chat, config).train.pairs,
        reasoning=config.reasoning,
        reference=config.reference_model if config.measures_against_reference else None,
        rewards=config.monitor.rewards(),
    )
    return plan(config, workload)


JOB = Job(
    "kto",
    KtoConfig,
    kto,
    partial(accuracy_findings, beside_length=False),
    plan=dry_run,
    aligns_policy=True,
    leaves_out_problems=True,
    introduction=(
        "KTO. A response's margin is β times the distance of its log π/π_ref from the KL, on the side of its thumb. "
        "Accuracy is how often a liked response has a higher log π/π_ref than a disliked one."
    ),
    caveats=lambda summary: [(summary["undecided"], "rows left out as ties or as ratings in the middle of the scale")],
)
