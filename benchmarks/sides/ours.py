"""prefloop's side of each case, through the code that its jobs run."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from prefloop.core.run_folder import RunFolder
from prefloop.data.cleaning.selection import select
from prefloop.models.batching import infer
from prefloop.models.chat.template import ChatTemplate
from prefloop.models.loading.weights import load_trainable
from prefloop.models.passes import TokenGroup, sequence_scores
from prefloop.models.sampling.sampler import Sampler, SampleRequest
from prefloop.train.dpo import Dpo, DpoConfig
from prefloop.train.engine.trainer import Engine
from prefloop.train.preference.pair_data import PairData
from prefloop.train.rm import BradleyTerry, RmConfig

from ..measure import Meter
from .settings import ALPHA, BETA, RANK, TRAINER, score_figures, step_figures, with_seeded_weights


def step(meter: Meter, job: str, model: str, data: str, sampling: dict[str, Any] | None = None) -> dict[str, float]:
    """One optimiser step on all of `data`. With `sampling`, the same model first samples."""
    os.environ["PREFLOOP_CACHE"] = str(meter.folder)  # An empty one, so that the reference pass is paid for.
    scorer = job == "rm"
    keys = {"model": model, "data": data, "lora": {"rank": RANK, "alpha": ALPHA}, "batch_size": 1024}
    keys |= {"trainer": TRAINER | {"use_cpu": True}} | ({} if scorer else {"beta": BETA, "ce_weight": 0})
    config = (RmConfig if scorer else DpoConfig).model_validate(keys)
    args, chat = config.training_arguments(meter.folder), ChatTemplate(model, scorer=scorer)
    pairs = PairData.of(select(config), chat.for_scorer if scorer else chat.for_policy)
    network = load_trainable(chat, config.lora, bf16=False, scorer=scorer)
    objective = BradleyTerry(config, pairs, chat.max_length) if scorer else Dpo(config, pairs)
    trainer = Engine(network, args, config, chat, RunFolder(meter.folder), objective).trainer
    with_seeded_weights(network)
    figures = _sample(meter, network, **sampling) if sampling else {}
    with meter:
        trainer.train()
    return figures | step_figures(trainer)


def sample(meter: Meter, model: str, sampling: dict[str, Any]) -> dict[str, float]:
    return _sample(meter, load_trainable(ChatTemplate(model), None, bf16=False).eval(), **sampling)


def _sample(meter: Meter, model: Any, prompts: list[list[int]], n: int, tokens: int, file: str) -> dict[str, float]:
    """Time the sampler, and write its samples to `file` for the peer to follow."""
    sampler, rows = Sampler(model, stop_ids=()), torch.tensor(prompts)
    with meter:
        samples = sampler.sample([SampleRequest(ids, n, tokens, seed=seed) for seed, ids in enumerate(rows)])
    Path(file).write_text(json.dumps([sample.tolist() for group in samples for sample in group]))
    likelihoods = torch.cat(sampler.likelihoods([TokenGroup(*both) for both in zip(rows, samples, strict=True)]))
    return {"loss of the samples": -float(likelihoods.mean()) / tokens}


def score(meter: Meter, model: str, prompt: list[int], responses: list[list[int]]) -> dict[str, float]:
    network = with_seeded_weights(
        load_trainable(ChatTemplate(model, scorer=True), None, bf16=False, scorer=True)
    ).eval()
    group = TokenGroup(torch.tensor(prompt), [torch.tensor(response) for response in responses])
    with meter:
        (scores,) = infer(network, [group], sequence_scores)
    return score_figures(torch.stack(scores))


def prepare(meter: Meter, model: str, data: str) -> dict[str, float]:
    """The run's identity, reading, tokenising, and fetching each pair once."""
    os.environ["PREFLOOP_CACHE"] = str(meter.folder)  # An empty one, so that tokenising is paid for.
    config, chat = DpoConfig.model_validate({"model": model, "data": data}), ChatTemplate(model)
    with meter:
        config.data.identity()
        pairs = PairData.of(select(config), chat.for_policy).train.pairs
        tokens = sum(sum(pair.tokens.lengths()) for pair in pairs)
    return {"tokens": tokens}
