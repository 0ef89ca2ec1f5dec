"""The `genrm` job: a generative reward model, from an optional supervised warm start and then GRPO."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar, Self

import trl
from pydantic import Field, model_validator
from transformers import set_seed

from ..core import ranks
from ..core.config import Config
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.run_folder import WARM_START_FILE, WARM_START_FOLDER, RunFolder
from ..data.cleaning.selection import Selection, select
from ..data.labels import annotations, as_pairs, swapped, value_of
from ..data.records import Group, without_ties
from ..llm.verdicts import inert
from ..models.chat.template import ChatTemplate, Encoder
from ..models.loading.weights import load_trainable
from ..models.sampling.generation import OnPolicySampling
from ..rewards.kinds.generative import prompt_limit
from ..rewards.kinds.judged import shown
from ..rewards.kinds.ranking import Verdict, requests, shortened
from .preference.card import write_card
from .preference.pair_data import PairData
from .preference.preferences import PreferenceConfig
from .rl.verdicts import GenrmTrainer
from .sft import SftConfig

HELPFULNESS_COLUMNS = ("helpfulness1", "helpfulness2")


class GroupSamplingConfig(OnPolicySampling):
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

    @model_validator(mode="after")
    def _before_the_warm_start(self) -> Self:
        if self.batch_size % self.launch.ranks:
            raise ValueError("`batch_size` must be a multiple of `launch.processes` over all nodes")
        if self.trainer.get("eval_strategy", "no") != "no" and not (self.eval_data or self.validation_share):
            raise ValueError("trainer.eval_strategy needs `eval_data`")
        return self


class Task:
    """What the model is asked about a pair, and what it should answer."""

    def __init__(self, config: GenrmConfig, chat: ChatTemplate, selection: Selection) -> None:
        self._chat, self._limit = chat, prompt_limit(chat, config.sampling.max_new_tokens)
        self.pairs = without_ties(as_pairs(selection.train))
        rated = [_helpfulness(pair) is not None for pair in self.pairs]
        if any(rated) and not all(rated):
            row = self.pairs[rated.index(False)].id
            raise UserError(f"row {row} has no {' and '.join(HELPFULNESS_COLUMNS)}, and other rows have", key="data")
        self.helpfulness = any(rated)

    @property
    def encode(self) -> Encoder:
        """From a pair to the tokens of its request in both orders."""
        return Encoder(
            self._chat,
            lambda pair: shortened(pair, self.helpfulness, self._chat, self._limit)[1],
            settings=("ranking request", self.helpfulness, self._limit),
            code=(shortened, shown, inert),
        )

    def label(self, pair: Group) -> Verdict:
        """With the chosen response shown first."""
        return Verdict.of(pair.strength or 0, _helpfulness(pair))

    def demonstrations(self) -> Iterator[dict[str, Any]]:
        """Each annotator who agrees with the label. Their reasoning names the responses in the file's order."""
        for pair in self.pairs:
            flip = swapped(pair)
            agreeing = [own for own in annotations(pair) if own.score and (own.score > 0) == flip]
            if not (agreeing := [own for own in agreeing if (own.reasoning or "").strip()]):
                continue
            prompt = requests(shortened(pair, self.helpfulness, self._chat, self._limit)[0], self.helpfulness)[flip]
            for own in agreeing:
                verdict = Verdict.of(abs(own.score), _helpfulness(pair))
                reasoning = inert(str(own.reasoning).strip().replace("@Response", "Response"), chat=True)
                reply = f"{reasoning}\n{(verdict.swapped() if flip else verdict).text()}"
                yield {"id": pair.id, "prompt": prompt, "response": reply}


def _helpfulness(pair: Group) -> tuple[int, int] | None:
    """Of the chosen response, and of the rejected one."""
    values = [value_of(pair, column) for column in HELPFULNESS_COLUMNS]
    if all(value in (None, "") for value in values):
        return None
    if not all(str(value).strip().removesuffix(".0") in tuple("12345") for value in values):
        raise UserError(
            f"row {pair.id}: {' and '.join(HELPFULNESS_COLUMNS)} must be whole numbers from 1 to 5", key="data"
        )
    first, second = (int(float(value)) for value in values)
    return (second, first) if swapped(pair) else (first, second)


def earlier_jobs(config: GenrmConfig, run: RunFolder) -> list[SftConfig]:
    if not (warm := config.warm_start).enabled:
        return []
    chat, path = ChatTemplate(config.model, config, config.max_length, now=run.started()), run.path / WARM_START_FILE
    if ranks.is_first():
        write_jsonl(path, Task(config, chat, select(config)).demonstrations())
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


def genrm(config: GenrmConfig, run: RunFolder) -> dict[str, Any]:
    sampling, warm = config.sampling, run.path / WARM_START_FOLDER
    args = config.training_arguments(
        run.path,
        trl.GRPOConfig,
        # A pass holds one pair's replies, so that its request is computed once.
        per_device_train_batch_size=sampling.n,
        per_device_eval_batch_size=sampling.n,
        gradient_accumulation_steps=config.batch_size // config.launch.ranks,
        steps_per_generation=1,
        num_generations=sampling.n,
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        loss_type="grpo",
        beta=0.0,
        pad_to_multiple_of=None,
    )
    chat = ChatTemplate(
        str(warm) if config.warm_start.enabled else config.model, config, config.max_length, now=run.started()
    )
    selection = config.selection(run, args.should_save)
    task = Task(config, chat, selection)
    data = PairData.of(selection, task.encode)
    set_seed(config.seed)
    model = load_trainable(chat, config.lora, args.bf16)
    trainer = GenrmTrainer(model, args, config, chat, run, data, sampling, task.label, task.helpfulness)
    trainer.fit()
    summary = trainer.summary()
    if config.warm_start.enabled:
        summary["warm_start"] = RunFolder(warm).summary()
    if args.should_save:
        write_card(run.path / "model", config, summary, chat.max_length)
    return summary


JOB = Job(
    "genrm",
    GenrmConfig,
    genrm,
    earlier_jobs=earlier_jobs,
    trains_reward_model=True,
    leaves_out_problems=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("genrm", config),
)
