"""What a training job needs of vLLM. It is worked out, and a running server is held to it, before weights load."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import TrainingArguments

from ...core import ranks
from ...core.errors import UserError
from ...llm.server import secret_in
from ...llm.vllm.client import EngineError, VllmClient
from ...llm.vllm.serving import Serving, base_of, model_flags, obstacle_to_loading
from ...models.chat.template import ChatTemplate
from ...models.loading.classes import read_config
from ...models.loading.locations import adapter_settings
from ...models.loading.quantization import stored_method
from ...models.sampling.generation import MOST_BRANCHES, SamplingConfig
from ..engine.config import TrainConfig
from .config import RolloutEngine

SECONDS_FOR_A_SERVER = 10
GAP_LIMITS = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}
PROBE_START, PROBE_END = 64, 192  # The tokens of a prompt that a probe keeps.
PROBE_SAMPLES, PROBE_TOKENS = 8, 16


class Use(NamedTuple):
    """Prompts that the job will sample, `at_once` at a time."""

    prompts: Iterable[Tensor]
    at_once: int
    sampling: SamplingConfig


@dataclass(frozen=True)
class Needs:
    keys: RolloutEngine
    key: str
    """Where the `keys` are in the recipe."""
    serving: Serving
    gpus: list[list[int]]
    """Those of each engine that a node starts. On a CPU they are empty."""
    sleeps: bool
    """Whether the engines share the trainer's devices, and take turns with it."""
    temperatures: frozenset[float]
    probe: tuple[Tensor, SamplingConfig]
    """A short prompt, and how to sample it, for a check of the engines."""
    max_gap: float
    is_quantised_on_disk: bool
    takes_seeds: bool = True

    @classmethod
    def of(
        cls,
        keys: RolloutEngine,
        key: str,
        config: TrainConfig,
        chat: ChatTemplate,
        args: TrainingArguments,
        uses: Sequence[Use],
        overlap: bool = False,
    ) -> "Needs | None":
        """None if the job samples by itself."""
        if not keys.uses_vllm:
            return None
        base = base_of(chat, config.quantization, f"{key}.{'url' if keys.url else 'engine'}")
        gpus, sleeps = [], False
        if keys.starts_vllm:
            keys.vllm.interpreter(f"{key}.vllm")
            gpus, sleeps = _placement(keys, key, args.device.type == "cuda", overlap)
        window, probe_prompt = _window_and_probe(uses)
        sequences = max(ceil(use.at_once / max(1, len(gpus))) * use.sampling.n for use in uses)
        dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
        sequences = min(max(sequences, PROBE_SAMPLES), MOST_BRANCHES)
        serving = Serving(
            base, keys.model or "policy", dtype, window, sequences, takes_weights=True, others=model_flags(chat)
        )
        first = uses[0].sampling
        tokens = min(PROBE_TOKENS, first.max_new_tokens)
        probe = probe_prompt, SamplingConfig(n=PROBE_SAMPLES, temperature=first.temperature or 1, max_new_tokens=tokens)
        temperatures = frozenset(use.sampling.temperature for use in uses)
        limit, is_quantised = keys.vllm.max_gap or GAP_LIMITS[dtype], bool(stored_method(read_config(chat.name)))
        needs = cls(keys, key, serving, gpus, sleeps, temperatures, probe, limit, is_quantised)
        return needs.with_adapter(_expected_adapter(config))

    def with_adapter(self, adapter: dict[str, Any]) -> "Needs":
        """For a policy with these adapter settings, or none. A server at `url` is checked, and may raise the limit."""
        loads = adapter and not (self.keys.vllm.merge or self.obstacle_to_loading(adapter))
        needs = replace(self, serving=self.serving.with_adapter(adapter if loads else {}))
        if self.is_quantised_on_disk and not loads:
            advice = "Train plain adapters, or `export` the model first"
            raise UserError(
                f"vLLM loads {self.serving.model} quantised, and takes no whole weights. {advice}", self.key
            )
        return needs._at_server() if self.keys.url else needs

    def obstacle_to_loading(self, adapter: dict[str, Any]) -> str | None:
        return (
            "runs in fp32 on a GPU"
            if any(self.gpus) and self.serving.dtype == "float32"
            else obstacle_to_loading(adapter)
        )

    def client(self, url: str) -> VllmClient:
        secret = secret_in(self.keys.api_key_env, self.key) if self.keys.url else ""
        return VllmClient(url, secret, self.keys.vllm.timeout, self.takes_seeds)

    def wait_for_server(self, client: VllmClient) -> dict[str, dict[str, Any]]:
        """The models of the server at `url`, once it answers."""
        seconds = SECONDS_FOR_A_SERVER if self.keys.vllm.wait is None else self.keys.vllm.wait
        deadline = time.monotonic() + seconds
        while True:
            try:
                return client.models()
            except EngineError as error:
                if error.status or time.monotonic() > deadline:
                    raise
            time.sleep(0.5)

    def _at_server(self) -> "Needs":
        """Refuse a server that cannot do the job, and take over its model's name."""
        client, serving = self.client(str(self.keys.url)), self.serving
        try:
            listed = {name: model for name, model in self.wait_for_server(client).items() if not model.get("parent")}
            has_settings = client.status_of("/server_info") == 200
            settings = client.get("/server_info?config_format=json")["vllm_config"] if has_settings else {}
        except EngineError as error:
            if error.status == 401:
                raise UserError(f"the server refused the key in {self.keys.api_key_env}", f"{self.key}.url") from error
            self._refuse(error.cause)
        if not listed or any(model.get("owned_by") != "vllm" for model in listed.values()):
            self._refuse("is no vLLM")
        if (name := self.keys.model or next(iter(listed))) not in listed:
            raise UserError(f"the server lists {', '.join(listed)}, and no {name}", key=f"{self.key}.model")
        if client.status_of(route := "/v1/load_lora_adapter" if serving.lora_rank else "/collective_rpc") != 405:
            self._refuse(f"has no route {route}, by which it would get the weights")
        if (window := listed[name].get("max_model_len")) and window < (serving.window or 0):
            self._refuse(f"reads {window} tokens, and the longest prompt with its response may have {serving.window}")
        if settings:  # Without them, the first step's log-probabilities show what is wrong.
            self._check_settings(settings)
        is_exact = settings and settings["model_config"]["dtype"] == "torch.float32"
        limit = self.max_gap if is_exact or self.keys.vllm.max_gap else max(GAP_LIMITS.values())
        # On a CPU, vLLM dies of a request with a seed whose prompt it reads in several chunks.
        is_on_cpu = settings.get("device_config", {}).get("device") == "cpu"
        takes_seeds = not (is_on_cpu and settings["scheduler_config"]["enable_chunked_prefill"])
        return replace(self, serving=replace(serving, name=name), max_gap=limit, takes_seeds=takes_seeds)

    def _check_settings(self, settings: dict[str, Any]) -> None:
        rank, highest = self.serving.lora_rank, (settings["lora_config"] or {}).get("max_lora_rank", 0)
        if rank and rank > highest:
            self._refuse(f"takes no adapters of rank {rank}")
        modes = ["processed_logprobs", *(["raw_logprobs"] if self.temperatures <= {0, 1} else [])]
        if settings["model_config"]["logprobs_mode"] not in modes:
            self._refuse("does not give the log-probabilities that it samples from")

    def _refuse(self, cause: str) -> NoReturn:
        message = f"the server at {self.keys.url} {cause}. This starts a right one:\n  {self.serving.command()}"
        raise UserError(message, key=f"{self.key}.url")


def _placement(keys: RolloutEngine, key: str, on_gpus: bool, overlap: bool) -> tuple[list[list[int]], bool]:
    """Each engine's GPUs, and whether the engines sleep while the trainer works."""
    trainers, size = ranks.place_on_node()[1], keys.vllm.tensor_parallel
    gpus = keys.vllm.gpus or list(range(trainers if on_gpus else size))
    if len(gpus) % size:
        raise UserError(f"must divide the {len(gpus)} GPUs that vLLM has on a node", f"{key}.vllm.tensor_parallel")
    shares = min(gpus) < trainers
    if overlap and shares and on_gpus:
        message = f"needs GPUs that do not train, such as {key}.vllm.gpus=[{trainers}]"
        raise UserError(message, key=f"{key}.overlap")
    engines = [gpus[start : start + size] if on_gpus else [] for start in range(0, len(gpus), size)]
    return engines, shares and not overlap


def _window_and_probe(uses: Sequence[Use]) -> tuple[int, Tensor]:
    """The most tokens that a prompt and its response may have, and the first prompt without its middle."""
    window, first = 0, None
    for use in uses:
        for prompt in use.prompts:
            window, first = max(window, len(prompt) + use.sampling.max_new_tokens), prompt if first is None else first
    assert first is not None
    return window, torch.cat([first[:PROBE_START], first[PROBE_START:][-PROBE_END:]])


def _expected_adapter(config: TrainConfig) -> dict[str, Any]:
    """The settings of the adapter that the job will train, as far as they are known before it loads."""
    if not (lora := config.lora):
        return {}
    new = {"r": lora.rank, "trainable_token_indices": lora.tokens, "target_parameters": lora.experts}
    return adapter_settings(config.model) or new | lora.model_dump(include={"target_modules", "modules_to_save"})
