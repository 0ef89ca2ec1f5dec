"""DPO's reference log-probabilities. They are computed before the first step, so training holds no second model."""

import gc
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...core import ranks
from ...core.errors import RunError
from ...core.files import digest, replacing
from ...core.run_folder import RunFolder
from ...core.store import subset
from ...models.kernels.checks import kernels_of
from ...models.loading import sharding
from ...models.loading.form import Form
from ...models.loading.reference import base_dtype, load_like
from ...models.passes import Branch, response_logprobs, unwrapped
from ..checkpointing.checkpoints import has_checkpoint
from ..engine.inference import values_by
from ..engine.saving import writing
from ..engine.trainer import Engine
from .pair_data import PairData
from .preferences import value_table
from .reference_cache import ReferenceCache

log = logging.getLogger(__name__)

FILE = "reference.safetensors"
FORMAT_VERSION = "2"
VERSION_1_KEY = ("tokens", "bf16")  # Such a file holds each ranked list as its pairs.


def keeps_lists_whole(run: RunFolder, resume_from: str | None) -> bool:
    """Whether a ranked list is one row. A checkpoint that was trained on the list's pairs goes on with them."""
    stored = _stored_key(run) if ranks.from_first(has_checkpoint(run)) else None
    if resume_from and not stored:
        stored = _stored_key(RunFolder(Path(resume_from).expanduser().resolve().parents[1]))
    return not stored or stored.get("lists") == "whole"


def _stored_key(run: RunFolder) -> dict[str, str] | None:
    """The key of the run's file as the first rank sees it, or None without a whole file."""
    key = None
    if ranks.is_first() and (run.path / FILE).is_file():
        with suppress(SafetensorError), safe_open(run.path / FILE, "pt") as file:
            key = file.metadata()
    return ranks.from_first(key)


@dataclass(frozen=True)
class ReferencePass:
    engine: Engine
    data: PairData
    name: str | None
    """The key `reference`. Without it, the reference is the starting model."""
    whole_lists: bool

    def logprobs(self) -> dict[str, Tensor]:
        """[rows, responses] for `train` and `held_out`: from the run's file on a resume, or else computed and saved."""
        engine, key = self.engine, self._key()
        path, stored = engine.run.path / FILE, _stored_key(engine.run)
        if engine.state.global_step and stored == key:
            return load_file(path)
        # With `resume_from`, any other file is of a failed run which had this folder, or cannot prove that it is not.
        if engine.state.global_step and not engine.config.resume_from:
            if stored is None:
                raise RunError(
                    f"{path} is missing or damaged. Restore it, or have it computed again with resume_from="
                    f"{engine.saver.checkpoint(engine.state.global_step)} and a new `out`."
                )
            if stored == {name: key[name] for name in VERSION_1_KEY}:
                return load_file(path)
            if "format" in stored or stored["bf16"] != key["bf16"]:
                raise RunError(f"The tokens or the precision have changed since {path} was computed.")
            log.warning("An earlier release began this run on other tokens, so its reference pass is made again.")
        logprobs = self._compute()
        if ranks.is_first():
            with writing(path), replacing(path) as file:
                save_file(logprobs, file, key)
        return logprobs

    def _compute(self) -> dict[str, Tensor]:
        """Run the rows that training will reach, and the held-out ones. A second model loads only if it is needed."""
        engine, train = self.engine, self.data.train.pairs
        name = self.name or (engine.config.model if engine.state.global_step else None)
        known = ReferenceCache(self._cache_key(frozen=bool(name)))
        model = cache(lambda: load_like(name, engine.model) if name else engine.model)
        if sharding.is_active():
            model()  # All ranks load it together, whatever each finds in the cache.
        values = partial(known.values, compute=lambda groups: values_by(engine, model(), response_logprobs)(groups))
        reached = engine.schedule.rows_reached(engine.state.max_steps)
        table = value_table(engine, "reference pass", subset(train, reached), values)
        logprobs = {"train": torch.full((len(train), table.shape[1]), torch.nan)}
        logprobs["train"][reached] = table
        if held_out := self.data.held_out:
            logprobs["held_out"] = value_table(engine, "reference pass", held_out.pairs, values)
        if known.hits:
            log.info("The reference pass found %d pairs in %s.", known.hits, known.folder)
        if name:
            model.cache_clear()
            gc.collect()  # An adapter's model is in a cycle of references.
        return logprobs

    def _cache_key(self, frozen: bool) -> dict[str, Any]:
        """What a row's log-probabilities depend on, beyond its tokens."""
        engine, args, core = self.engine, self.engine.args, unwrapped(self.engine.model)
        dtype, has_deepspeed = base_dtype(core), engine.trainer.is_deepspeed_enabled
        with engine.trainer.accelerator.autocast():
            kernels = kernels_of(core).passed
        unusual = ({"kernels": kernels} if args.device.type == "cuda" else {}) | Form.of(core).changes()
        # An adapter's base may have been quantised although the model that is trained is not.
        if bits := Form(engine.config.quantization).for_model(self.name or engine.config.model).bits:
            unusual["bits"] = bits
        return unusual | {
            "weights": engine.objective.metadata.reference_fingerprint,
            "template": [engine.chat.tokenizer.chat_template, engine.chat.template_kwargs],
            "precision": [str(dtype), args.bf16, args.fp16, args.tf32, args.device.type, has_deepspeed],
            # An adapter rounds differently once it is merged.
            "form": "frozen" if frozen else "adapters" if engine.config.lora else "whole",
            "versions": [version(package) for package in ("prefloop", "torch", "transformers", "peft")],
        }

    def _key(self) -> dict[str, str]:
        """What the run's file depends on."""
        tokens = xxhash.xxh3_128()
        for row in chain(self.data.train.pairs, self.data.held_out.pairs if self.data.held_out else ()):
            for part in (Branch(row.tokens.prompt), *row.tokens.branches()):
                tokens.update(part.as_bytes())
        engine = self.engine
        return {
            "format": FORMAT_VERSION,
            "tokens": tokens.hexdigest(),
            "bf16": str(engine.args.bf16),
            "weights": str(engine.objective.metadata.reference_fingerprint),
            "lists": "whole" if self.whole_lists else "pairs",
            # The file holds only the rows that the steps reach.
            "rows": digest(sorted(engine.schedule.rows_reached(engine.state.max_steps))),
        }
