"""The `genrm` job: a generative reward model, from an optional supervised warm start and then GRPO."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self

import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor
from transformers import set_seed

from ..core import ranks
from ..core.config import Config
from ..core.errors import RunError, UserError
from ..core.files import read_jsonl, write_jsonl
from ..core.job import Findings, Job
from ..core.progress import progress
from ..core.run_folder import WARM_START_FILE, WARM_START_FOLDER, RunFolder
from ..core.store import in_chunks
from ..data.cleaning.selection import select
from ..models.chat.template import ChatTemplate
from ..models.loading.locations import ModelMetadata
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup
from ..models.sampling.cut_off import warn_if_cut_off
from ..models.sampling.generation import derived_seed
from ..models.sampling.rollouts import Order, Rollout, RolloutMaker, logprobs_at
from ..rewards.interface import GROUPS_PER_CHUNK
from ..stats.intervals import mean
from . import losses
from .dry_run.plan import Workload, plan
from .engine.inference import share_out
from .engine.tokenised import Tokenised
from .engine.trainer import Engine, Objective
from .engine.trial import with_longest_responses
from .preference.card import write_card
from .preference.pair_data import PairData
from .preference.preferences import (
    HeldOut,
    PreferenceConfig,
    accuracy_conclusions,
    accuracy_findings,
    report_validation,
    summarise,
)
from .preference.ranking_task import RankingTask, request_tokens
from .rl import rollout_log
from .rl.reinforce import Advantaged, reinforce
from .rollouts.config import TrainingSampling
from .rollouts.importance import importance_metrics, importance_weights
from .rollouts.lookahead import Lookahead
from .rollouts.needs import Needs, Use
from .rollouts.source import sample_by_vllm
from .sft import SftConfig
from .summary import Quarter, TrainingSummary, quarters

STEPS_WITHOUT_VERDICT = 10  # In a row, after which the run stops.
NEUTRAL_RANKING = 3.5  # Between 1, for the first response, and 6, for the second.

Graded = list[dict[str, Any]]


class GroupSamplingConfig(TrainingSampling):
    method: ClassVar[str] = "GRPO"

    n: int = Field(default=8, ge=2)
    """Replies for each pair, which GRPO compares with one another."""


class WarmStartConfig(Config):
    enabled: bool = False
    """First learn to write the reasoning in `individual_preference`, as an `sft` run in warm_start/."""
    epochs: float = Field(default=1, gt=0)
    """Passes over that reasoning."""
    learning_rate: float = Field(default=1e-5, gt=0)
    """Its learning rate."""
    batch_size: int = Field(default=16, ge=1)
    """Annotations in each of its steps."""


class GenrmConfig(PreferenceConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    batch_size: int = Field(default=16, ge=1)
    """Pairs in each optimiser step, over all processes."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a request, which holds both responses, with its reply; by default the model's window."""
    sampling: GroupSamplingConfig = GroupSamplingConfig()
    warm_start: WarmStartConfig = WarmStartConfig()

    @property
    def reads_reasoning(self) -> bool:
        return False

    @property
    def uses_vllm(self) -> bool:
        return self.sampling.uses_vllm

    @model_validator(mode="after")
    def _before_the_warm_start(self) -> Self:
        if self.trainer.get("eval_strategy", "no") != "no" and not self.validates:
            raise ValueError("trainer.eval_strategy needs `eval_data`")
        self.sampling.check_at("sampling")
        return self


class _Shown(NamedTuple):
    """A pair as a step shows it."""

    row: Tokenised
    is_swapped: bool
    request: Tensor


class Genrm(Objective):
    """GRPO on verdicts, with one update a step and no KL penalty. A reply's reward is its format plus its accuracy."""

    def __init__(self, task: RankingTask, data: PairData, sampling: TrainingSampling, max_length: int) -> None:
        self.rows = data.train.pairs
        self.metadata = ModelMetadata(
            max_length=max_length, max_new_tokens=sampling.max_new_tokens, helpfulness=task.helpfulness
        )
        self.held_out = data.held_out and HeldOut(data.held_out, self._held_out_firmness)
        self._task, self._groups, self._sampling = task, data.train.groups, sampling
        self._orders = Lookahead(self._order, sampling.overlap)
        self._steps_without_verdict = 0

    def step(self, engine: Engine, indices: list[int]) -> None:
        shown, order = self._orders.for_this_step(engine)
        sampling, requests = self._sampling, [pair.request for pair in shown]
        make = RolloutMaker(engine.model, None, engine.chat, sampling, engine.config.micro_batch_tokens)
        forward = logprobs_at(sampling.temperature) if engine.source.is_elsewhere else None

        def sample(slots: list[int]) -> list[list[Rollout]]:
            return make([requests[slot] for slot in slots], [None] * len(slots), order(), forward)

        sampled = share_out(engine, list(map(len, requests)), sample)
        self._orders.check(engine, [reply for replies in sampled for reply in replies])
        groups, graded = [], []
        for (pair, is_swapped, request), replies in zip(shown, sampled, strict=True):
            label, ids = self._task.label(self._groups[pair.index]), [reply.ids for reply in replies]
            about = {"step": engine.state.global_step + 1, "id": pair.id, "swapped": is_swapped}
            rows = [about | self._task.graded(reply, label.swapped() if is_swapped else label) for reply in ids]
            advantages = losses.group_relative(torch.tensor([row["format"] + row["accuracy"] for row in rows]))
            weights = importance_weights(replies, sampling.importance_cap)
            groups.append(Advantaged(pair.id, TokenGroup(request, ids), advantages, weights))
            graded.append(rows)
        self._report(engine, graded)
        engine.record({"tokens": fmean(len(reply.ids) for replies in sampled for reply in replies)})
        engine.record(importance_metrics([group.weights for group in groups], sampling.importance_cap))
        reinforce(engine, groups, sampling.temperature, per_token=True)

    def _order(self, engine: Engine, step: int) -> tuple[list[_Shown], Order]:
        """A step's requests, and the order for this rank's share of them."""
        seed, indices, shown = engine.config.seed, engine.schedule.step(step), []
        for slot in range(engine.config.batch_size):  # An epoch's short last step repeats its pairs.
            pair, swapped = self.rows[indices[slot % len(indices)]], derived_seed(seed, "order", step, slot) % 2
            shown.append(_Shown(pair, bool(swapped), request_tokens(pair.tokens, swapped)))
        slots = ranks.share_by([len(pair.request) for pair in shown])
        seeds = [derived_seed(seed, step, slot) for slot in slots]
        return shown, engine.source.order([shown[slot].request for slot in slots], seeds, self._sampling)

    def logged_tokens(self, row: Tokenised) -> TokenGroup:
        return TokenGroup(request_tokens(row.tokens, 0), [])

    def _report(self, engine: Engine, graded: list[Graded]) -> None:
        rows = [row for replies in graded for row in replies]
        if ranks.is_first():
            engine.run.append(rollout_log.FILE, rows)
        if not engine.state.global_step:
            finished = [row["finished"] for row in rows]
            warn_if_cut_off(finished, self._sampling.max_new_tokens, engine.chat.can_stop_thinking)
        self._steps_without_verdict = 0 if any(row["format"] for row in rows) else self._steps_without_verdict + 1
        if self._steps_without_verdict >= min(STEPS_WITHOUT_VERDICT, engine.state.max_steps):
            cut_off = sum(not row["finished"] for row in rows)
            raise RunError(
                f"No reply of {self._steps_without_verdict} steps had a verdict, so there is nothing to learn from. "
                f"{cut_off} of the last {len(rows)} were cut off at sampling.max_new_tokens. Raise it, or use "
                "warm_start.enabled=true. The replies are in rollouts.jsonl."
            )
        means = {f"{name}_reward": fmean(row[name] for row in rows) for name in ("format", "accuracy")}
        alike = [len({row["format"] + row["accuracy"] for row in replies}) == 1 for replies in graded]
        engine.record({"reward": sum(means.values())} | means | {"groups_without_signal": fmean(alike)})

    def largest_group(self, row: Tokenised) -> TokenGroup:
        return with_longest_responses(request_tokens(row.tokens, 0), self._sampling.n, self._sampling.max_new_tokens)

    def _held_out_firmness(self, engine: Engine, pairs: Sequence[Tokenised]) -> Tensor:
        """[pairs, orders]: how firmly a greedy reply prefers the response shown first. It is 0 without a verdict."""
        greedy = self._sampling.model_copy(update={"n": 1, "temperature": 0})

        def firmness(chunk: Sequence[int], places: list[int]) -> list[list[float]]:
            requests = [request_tokens(pairs[chunk[place]].tokens, order) for place in places for order in (0, 1)]
            replies = engine.source.order(requests, [0] * len(requests), greedy)()
            verdicts = [self._task.verdict(reply.ids) for (reply,) in replies]
            values = [NEUTRAL_RANKING - verdict.ranking if verdict else 0.0 for verdict in verdicts]
            return [values[start : start + 2] for start in range(0, len(values), 2)]

        engine.source.probe()
        rows, costs = [], [sum(pair.tokens.lengths()) for pair in pairs]
        with progress("validation verdict", len(pairs)) as advance:
            # All ranks order at the same time, so they go through the chunks together.
            for chunk in in_chunks(range(len(pairs)), GROUPS_PER_CHUNK * ranks.count()):
                rows += share_out(engine, [costs[place] for place in chunk], partial(firmness, chunk))
                advance(len(chunk))
        return torch.tensor(rows)

    def margins(self, engine: Engine) -> NDArray:
        """The held-out margins. A pair without a verdict in either order is no win."""
        assert self.held_out is not None
        return self.held_out.margins(engine) * self.held_out.rewards(engine).all(1).numpy()

    def measures(self, engine: Engine) -> dict[str, Any]:
        assert self.held_out is not None
        validation, (first, second) = self.held_out.validation, self.held_out.rewards(engine).numpy().T
        return validation.accuracy(self.margins(engine)) | {
            "no_verdict": validation.share(first * second == 0),
            "order_disagreement": validation.share(first * second > 0),
        }

    def validate(self, engine: Engine) -> dict[str, Any]:
        return report_validation(engine, self.measures(engine))


def earlier_jobs(config: GenrmConfig, run: RunFolder) -> list[SftConfig]:
    if not (warm := config.warm_start).enabled:
        return []
    chat, path = ChatTemplate(config.model, config, config.max_length), run.path / WARM_START_FILE
    if ranks.is_first():
        write_jsonl(path, RankingTask(chat, select(config), config.sampling.max_new_tokens).demonstrations())
    ranks.wait()
    if not path.stat().st_size:
        raise UserError(
            "no row of `data` has an `individual_preference` with `reasoning` for its label", key="warm_start"
        )
    keys = config.model_dump(include=SftConfig.model_fields.keys() - {"eval_data", "resume_from"})
    keys |= {"data": str(path), "out": str(run.path / WARM_START_FOLDER), "batch_size": warm.batch_size}
    machine = ("use_cpu", "bf16", "fp16", "tf32", "optim", "activation_checkpointing", "save_steps", "save_total_limit")
    trainer = {name: value for name, value in config.trainer.items() if name.startswith(machine)}
    trainer |= {"num_train_epochs": warm.epochs, "learning_rate": warm.learning_rate}
    return [SftConfig.model_validate(keys | {"trainer": trainer})]


def genrm(config: GenrmConfig, run: RunFolder) -> TrainingSummary:
    args, warm = config.training_arguments(run.path), run.path / WARM_START_FOLDER
    chat = ChatTemplate(str(warm) if config.warm_start.enabled else config.model, config, config.max_length)
    selection = config.selection(run)
    task = RankingTask(chat, selection, config.sampling.max_new_tokens)
    data = PairData.of(selection, task.encode)
    pairs = chain(data.train.pairs, data.held_out.pairs if data.held_out else ())
    requests = (request_tokens(pair.tokens, order) for pair in pairs for order in (0, 1))
    uses = [Use(requests, config.batch_size, config.sampling)]
    vllm = Needs.of(config.sampling, "sampling", config, chat, args, uses, config.sampling.overlap)
    set_seed(config.seed)
    objective = Genrm(task, data, config.sampling, chat.max_length)
    model = load_trainable(chat, config.lora, args.bf16, quantization=config.quantization)
    engine = Engine(model, args, config, chat, run, objective)
    sample_by_vllm(engine, vllm)
    engine.fit()

    summary = summarise(engine, data, objective.measures)
    if not ranks.is_first():
        return summary
    rows = read_jsonl(run.path / rollout_log.FILE)
    summary["first_quarter"], summary["last_quarter"] = map(_quarter, quarters(rows, engine.state.global_step))
    summary["cut_off"] = sum(not row["finished"] for row in rows)
    if (held_out := objective.held_out) and (validation := summary.get("validation")):
        validation["style"] = held_out.validation.style(objective.margins(engine))
    if config.warm_start.enabled:
        summary["warm_start"] = RunFolder(warm).summary()
    write_card(run.path / "model", config, summary, chat.max_length, generative=True)
    return summary


def _quarter(rows: Graded) -> Quarter:
    ids = [row["id"] for row in rows]
    return {
        "format_reward": mean([row["format"] for row in rows], ids),
        "accuracy_reward": mean([row["accuracy"] for row in rows], ids),
    }


def findings(summary: Any) -> Findings:
    yield from accuracy_findings(summary)
    for reward in ("format", "accuracy"):
        for part in ("first", "last"):
            yield f"{reward} reward, {part} quarter", summary[f"{part}_quarter"][f"{reward}_reward"]


def dry_run(config: GenrmConfig) -> dict[str, Any]:
    """A request counts as its pair, without the instructions."""
    workload = Workload(
        lambda chat: PairData.of(select(config), chat.for_policy).train.pairs, reasoning=False, sampling=config.sampling
    )
    return plan(config, workload)


JOB = Job(
    "genrm",
    GenrmConfig,
    genrm,
    findings,
    conclusions=accuracy_conclusions,
    plan=dry_run,
    earlier_jobs=earlier_jobs,
    trains_reward_model=True,
    leaves_out_problems=True,
    introduction=(
        "A generative reward model. Its format reward is 1 for a finished reply with a verdict, and its accuracy "
        "reward is half for the right side and half for nearness to the label. Validation asks in both orders."
    ),
)
