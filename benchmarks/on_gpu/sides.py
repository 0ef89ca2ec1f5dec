"""The sides of the timed GPU cases. They take turns in one process, on one copy of the frozen weights."""

import copy
import json
import os
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from prefloop.core.run_folder import RunFolder
from prefloop.data.cleaning.selection import select
from prefloop.models.chat.template import ChatTemplate
from prefloop.models.kernels.checks import kernels_of
from prefloop.models.kernels.chosen import NORM
from prefloop.models.kernels.lora import reorder_adapters
from prefloop.models.kernels.norms import fuse_norms
from prefloop.models.loading.adapters import LoraConfig, with_adapters
from prefloop.models.passes import TokenGroup, sequence_scores, share_prompts
from prefloop.models.sampling.sampler import Sampler, SampleRequest
from prefloop.train.dpo import Dpo, DpoConfig
from prefloop.train.engine.schedule import Schedule
from prefloop.train.engine.trainer import Engine
from prefloop.train.preference.pair_data import PairData
from prefloop.train.rm import BradleyTerry, RmConfig

from ..measure import Meter
from ..sides.peers import trl_trainer
from ..sides.settings import ALPHA, BETA, RANK, TRAINER, step_figures, with_seeded_weights
from .models import DEVICE, END, Config, random_model, save_random_model, tokenizer

STEPS = 3  # The first loads kernels and grows the allocator, and does not count.


@lru_cache(maxsize=1)
def _frozen(config: str, scorer: bool) -> Any:
    return random_model(json.loads(config), scorer).requires_grad_(False)


def _stock_model(config: Config, scorer: bool = False) -> Any:
    """A model of its own around the weights that all sides share."""
    frozen = _frozen(json.dumps(config), scorer)
    shared = {id(weight): weight for name, weight in frozen.named_parameters() if not name.startswith("score.")}
    return copy.deepcopy(frozen, shared)


def as_loaded(model: Any, lora: bool, scorer: bool = False) -> Any:
    """What a job's loading does, for a model that has no files."""
    share_prompts(model)
    if NORM in kernels_of(model).passed:
        fuse_norms(model)
    if lora:
        model = with_seeded_weights(with_adapters(model, LoraConfig(rank=RANK, alpha=ALPHA), [], scorer))
        reorder_adapters(model)
    return model


def random_group(config: Config, lengths: list[int], seed: int = 0) -> TokenGroup:
    generator = torch.Generator().manual_seed(sum(lengths) + seed)
    prompt, *responses = (torch.randint(END + 1, config["vocab_size"], (n,), generator=generator) for n in lengths)
    return TokenGroup(prompt, responses)


class _StepTimes(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter, self._totals = meter, [0.0]

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._meter.__enter__()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._meter.__exit__()
        self._totals.append(self._meter.seconds)

    def typical(self) -> float:
        return median(torch.tensor(self._totals).diff()[1:].tolist())


def step(meter: Meter, job: str, config: Config, data: str, batch: int) -> dict[str, float]:
    """A step of the job's own trainer with its defaults, and that step's share of the reference pass."""
    os.environ["PREFLOOP_CACHE"] = str(meter.folder)  # An empty one, so that the reference pass is paid for.
    scorer, folder = job == "rm", save_random_model(config, meter.folder / "model", weights=False)
    fields = {name: value for name, value in TRAINER.items() if name != "activation_checkpointing"}
    keys = {"model": folder, "data": data, "lora": {"rank": RANK, "alpha": ALPHA}, "batch_size": batch, "remove": []}
    keys |= {"trainer": fields | {"max_steps": STEPS, "bf16": True}} | (
        {} if scorer else {"beta": BETA, "ce_weight": 0}
    )
    settings = (RmConfig if scorer else DpoConfig).model_validate(keys)
    args, chat = settings.training_arguments(meter.folder), ChatTemplate(folder, scorer=scorer)
    pairs = PairData.of(select(settings), chat.for_scorer if scorer else chat.for_policy)
    reference_pass = Meter(meter.folder)

    class TimedDpo(Dpo):
        def precompute(self, engine: Engine) -> None:
            with reference_pass:
                super().precompute(engine)

    network = as_loaded(_stock_model(config, scorer), lora=True, scorer=scorer)
    objective = BradleyTerry(settings, pairs, chat.max_length) if scorer else TimedDpo(settings, pairs)
    trainer = Engine(network, args, settings, chat, RunFolder(meter.folder), objective).trainer
    return _train(meter, trainer, reference_pass)


def trl_step(meter: Meter, job: str, config: Config, data: str, batch: int, **options: Any) -> dict[str, float]:
    rows = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    schedule = Schedule(len(rows), batch, seed=0)
    rows = [rows[index] for step in range(STEPS) for index in schedule.step(step)]
    options["train_sampling_strategy"] = "sequential"
    passes = batch // options.setdefault("per_device_train_batch_size", 1)
    options |= {"bf16": True, "use_cpu": DEVICE == "cpu", "max_steps": STEPS, "gradient_accumulation_steps": passes}
    reference_pass = Meter(meter.folder)
    trainer = trl_trainer(reference_pass, job, _stock_model(config, job == "rm"), tokenizer(), rows, **options)
    return _train(meter, trainer, reference_pass)


def _train(meter: Meter, trainer: Any, reference_pass: Meter) -> dict[str, float]:
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(times := _StepTimes(meter))
    trainer.train()
    meter.seconds = times.typical() + reference_pass.seconds / STEPS
    return step_figures(trainer)


def sample(
    meter: Meter, config: Config, prompts: int, lengths: list[int], shared: bool, lora: bool = False
) -> dict[str, float]:
    """Time the sampling of responses, with the prefill and the capture of the CUDA graph.

    The sides draw different tokens, so it is the part `equality` that compares their probabilities.
    """
    model, n, tokens = _stock_model(config), len(lengths) - 1, lengths[1]
    model = as_loaded(model, lora) if shared else model
    rows = torch.stack([random_group(config, lengths, seed).prompt for seed in range(prompts)])

    def draw(tokens: int) -> int:
        if shared:
            samples = Sampler(model, ()).sample([SampleRequest(row, n, tokens) for row in rows])
            return sum(len(response) for responses in samples for response in responses)
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": n, "max_new_tokens": tokens}
        with torch.nn.attention.sdpa_kernel(_without_cudnn()):
            return model.generate(rows.to(DEVICE), eos_token_id=None, **options)[:, lengths[0] :].numel()

    draw(2)
    with meter:
        return {"tokens": draw(tokens)}


def _without_cudnn() -> list[Any]:
    """The attention kernels but cuDNN's, which would build a plan at each of `generate`'s steps."""
    kinds = torch.nn.attention.SDPBackend
    return [kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.MATH]


@torch.no_grad()
def score(meter: Meter, config: Config, lengths: list[int], shared: bool) -> dict[str, float]:
    model, group = _stock_model(config, scorer=True), random_group(config, lengths)
    model = as_loaded(model, lora=False) if shared else model
    rows = torch.stack([torch.cat([group.prompt, response]) for response in group.responses]).to(DEVICE)

    def scores(count: int) -> torch.Tensor:
        if shared:
            return sequence_scores(model, [TokenGroup(group.prompt, group.responses[:count])])
        return torch.cat([model(row[None], use_cache=False).logits[0].float() for row in rows[:count]])

    scores(1)
    with meter:
        return {"norm": scores(len(rows)).norm().item()}
