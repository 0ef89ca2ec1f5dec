"""A training job's dry run: its steps, its tokens, and whether it fits. No weights are loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import psutil
import torch

from ...data.records import Group
from ...data.turns import as_text
from ...llm.spending import BYTES_PER_TOKEN
from ...models.chat.template import ChatTemplate
from ...models.loading.form import Form
from ...models.loading.locations import adapter_base, model_file
from ...models.passes import TokenGroup
from ...models.sampling.generation import CPU_CACHE_TOKENS, SamplingConfig
from ...rewards.interface import RewardKind
from ...rewards.kinds.model import ModelRewardConfig
from ..engine.config import TrainConfig
from ..engine.schedule import Schedule
from ..engine.setup import CPU_TILE_TOKENS
from ..engine.tokenised import Tokenised
from ..engine.ulysses import check_sequence_parallel
from . import disk, memory
from .memory import ModelSize, Setting
from .size import model_size

GIB = 2**30
USUAL_GPU = 80 * GIB
RUNTIME = 2 * GIB  # The libraries, and the buffers of their kernels and collectives.
USABLE = 0.9  # Of a device. The allocator cannot fill it.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Workload:
    """What a job tells the dry run, beyond the keys that every training job has."""

    rows: Callable[[ChatTemplate], Sequence[Tokenised]]
    """An epoch's rows, as the job chooses them."""
    scorer: bool = False
    """Whether the model has a score head in place of logits."""
    reasoning: bool | None = None
    """The job's key of that name."""
    freeze_embeddings: bool = False
    splits_branches: bool = False
    """Whether a row's branches go into several passes, each of at most the longest branch and `micro_batch_tokens`."""
    sampling: SamplingConfig | None = None
    critic: str | None = None
    """A second model that is trained."""
    reference: str | None = None
    """A reference that is run while the model trains."""
    rewards: Mapping[str, RewardKind] = field(default_factory=dict)
    """By their keys."""


def plan(config: TrainConfig, workload: Workload) -> dict[str, Any]:
    form = Form(config.quantization, config.rope_scaling)
    model = model_size(config.model, workload.scorer, form, config.lora, True, workload.freeze_embeddings)
    check_sequence_parallel(config.deepspeed.sequence_parallel, config.launch.ranks, model.config)
    has_tokenizer = any(model_file(name, file) for name in _names(config.model) for file in TOKENIZER_FILES)
    chat: Any = _RoughChat(config.max_length or getattr(model.config, "max_position_embeddings", 2**20))
    if has_tokenizer:
        chat = ChatTemplate(config.model, config, config.max_length, workload.scorer, reasoning=workload.reasoning)
    rows = workload.rows(chat)
    sizes = (_row_tokens(row.tokens, workload.sampling, not model.why_plain) for row in rows)
    lengths, answers = zip(*sizes, strict=True)

    schedule = Schedule(len(rows), config.batch_size, config.seed)
    steps = config.trainer.get("max_steps", -1)
    steps = steps if steps > 0 else ceil(config.trainer["num_train_epochs"] * schedule.steps_per_epoch)
    epochs, rest = divmod(steps, schedule.steps_per_epoch)
    tokens = epochs * sum(lengths)
    for step in range(steps - rest, steps):
        tokens += sum(lengths[index] for index in schedule.step(step))
    if workload.splits_branches:
        room = max(row.tokens.longest() for row in rows) + config.micro_batch_tokens
        lengths, answers = ([min(size, room) for size in sizes] for sizes in (lengths, answers))
    figures = {"groups": len(rows), "batch_size": config.batch_size, "processes": config.launch.ranks, "steps": steps}
    figures |= {"tokens": tokens, "longest": max(lengths), "truncated": sum(row.tokens.truncated for row in rows)}
    figures |= {"parameters": model.parameters, "trained": model.trained}

    trained = [model]
    if workload.critic:
        trained.append(
            model_size(workload.critic, True, form, config.lora and config.lora.for_a_critic(), trained=True)
        )
    on_device = _memory(config, workload, trained, sorted(lengths)[-config.batch_size :], max(answers))
    on_disk = _disk(config, trained, steps, schedule.steps_per_epoch)
    notes = [] if has_tokenizer else [f"{config.model} has no tokenizer, so a token is taken as 4 bytes."]
    notes += ["Responses count at sampling.max_new_tokens."] if workload.sampling else []
    if model.why_plain:
        notes.append(f"Each response counts with its own copy of the prompt: {model.why_plain}.")
    said = {"notes": notes + on_device["notes"], "warnings": on_device["warnings"] + on_disk["warnings"]}
    return figures | on_device | on_disk | said


def _row_tokens(group: TokenGroup, sampling: SamplingConfig | None, shared: bool) -> tuple[int, int]:
    """The tokens of a pass over one group, and those of its responses.

    A response that is yet to be sampled counts as long as it may become.
    """
    prompt, *responses = group.lengths()
    if sampling:
        prompt, responses = prompt + sum(responses), [sampling.max_new_tokens] * sampling.n
    if shared:
        return prompt + sum(responses), sum(responses)
    return len(responses) * (prompt + max(responses)), len(responses) * max(responses)


def _disk(config: TrainConfig, trained: Sequence[ModelSize], steps: int, steps_per_epoch: int) -> dict[str, Any]:
    checkpoint = disk.checkpoint_bytes(sum(model.trained for model in trained), _setting(config))
    most = disk.most_bytes(checkpoint, 4 * trained[0].trained, config.trainer, steps, steps_per_epoch)
    free = disk.free_bytes(config.out or "runs")
    warning = (
        f"The disk will probably fill up: the run needs {most / GIB:,.0f} GiB, and {free / GIB:,.0f} are free. "
        "Try another `out`, a lower trainer.save_total_limit, or lora=default."
    )
    return {"checkpoint": checkpoint / GIB, "disk": most / GIB, "warnings": [warning] if most > free else []}


def _memory(
    config: TrainConfig, workload: Workload, trained: Sequence[ModelSize], longest: Sequence[int], answers: int
) -> dict[str, Any]:
    """Each device's memory by its use, with warnings and notes.

    `longest` are the tokens of the largest step's groups, and `answers` those of a group's responses at most.
    """
    setting, launch, split = _setting(config), config.launch, config.deepspeed.sequence_parallel
    row = max(longest[-1], min(config.micro_batch_tokens, sum(longest)))
    policy = trained[0]
    summed = ("parameters", "trained", "quantised", "quantised_bytes")
    together = replace(policy, **{name: sum(getattr(model, name) for model in trained) for name in summed})
    parts, host = memory.state(together, setting)
    frozen, notes = _frozen(config, workload, policy)
    shards = setting.ranks if setting.stage == 3 else 1
    beside = sum(model.frozen_bytes(setting.width) / (1 if model.quantised else shards) for model in frozen)
    if setting.stage == 3 and setting.offloads("param"):
        host, beside = host + beside, 0
    answers = 0 if workload.scorer else max(answers, row - longest[-1])
    by_model = [memory.activations(model, setting, ceil(row / split), answers * (model is policy)) for model in trained]
    passes, offloaded = map(sum, zip(*by_model, strict=True))
    sampling = workload.sampling
    # On a GPU the sampler takes what is free, and needs room for only one prompt's samples.
    budget = (sampling and sampling.cache_tokens) or (CPU_CACHE_TOKENS if config.trainer.get("use_cpu") else 0)
    cached = min(max(budget, longest[-1]), sum(longest)) if sampling else 0
    parts |= {"frozen models": beside, "activations": max(passes, memory.cache(policy, setting, cached))}
    parts["libraries"] = RUNTIME
    total, room = sum(parts.values()), _room(config)
    host = (host + offloaded) * launch.processes
    warnings = [_advice(config, setting, parts, room)] if total > USABLE * room else []
    warnings += filter(None, [config.idle_warning()])
    if setting.zero and (saving := 4 * policy.trained / GIB) > 1:
        notes.append(f"Saving takes {saving:,.0f} GiB of the first node's main memory. Under Slurm, ask for it.")
    if not (launch.device_memory or config.trainer.get("use_cpu") or torch.cuda.is_available()):
        notes.append("This machine has no GPU, so the plan is for ones of 80 GiB.")
    if total <= USABLE * room:
        notes.append(f"It should fit: {USABLE * room / GIB:,.0f} GiB of the device can be used.")
    gibibytes = {name: round(size / GIB, 1) for name, size in parts.items() if size}
    sizes = {"total": total, "device": room, "main_memory": host}
    totals = {name: round(size / GIB, 1) for name, size in sizes.items()}
    return {"memory": gibibytes, "warnings": warnings, "notes": notes} | totals


def _setting(config: TrainConfig) -> Setting:
    fields, on_cpu = config.trainer, config.trainer.get("use_cpu")
    checkpointing = fields.get("activation_checkpointing", True)
    return Setting(
        ranks=config.launch.ranks,
        zero=config.deepspeed.settings() and config.deepspeed.zero(),
        width=2 if fields.get("fp16") or fields.get("bf16", not on_cpu) else 4,
        optimiser=fields.get("optim", "adamw"),
        checkpointing=checkpointing,
        offloads_activations=not on_cpu and (fields.get("activation_checkpointing_kwargs") or {}).get("offload", False),
        tile=config.mlp_tile_tokens or (CPU_TILE_TOKENS if on_cpu and checkpointing else None),
    )


def _room(config: TrainConfig) -> float:
    """A device's bytes. The plan is for GPUs also where there is none, unless trainer.use_cpu is set."""
    if config.launch.device_memory:
        return config.launch.device_memory * GIB
    if config.trainer.get("use_cpu"):
        return psutil.virtual_memory().total / config.launch.processes
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else USUAL_GPU


def _frozen(config: TrainConfig, workload: Workload, policy: ModelSize) -> tuple[list[ModelSize], list[str]]:
    """The models that are held while training, and a note on each that is not counted."""
    models, notes = [], []
    if workload.reference == config.model:
        is_under_adapters = config.lora and not adapter_base(config.model)
        models += [] if is_under_adapters else [replace(policy, trained=0)]
    elif workload.reference:
        models.append(model_size(workload.reference, False, Form(config.quantization)))
    for key, reward in workload.rewards.items():
        if isinstance(reward, ModelRewardConfig):
            models.append(model_size(reward.path, True, Form(reward.quantization)))
        else:
            kind = reward.model_dump(include={"kind"})["kind"]
            notes.append(f"Not counted: any model that {key}={kind} loads, and the calls that it makes.")
    return models, notes + (["Not counted: vLLM."] if config.uses_vllm else [])


def _advice(config: TrainConfig, setting: Setting, parts: dict[str, float], room: float) -> str:
    largest = max(parts, key=parts.__getitem__)
    if largest == "activations":
        options = {
            "mlp_tile_tokens=4096": not setting.tile,
            "trainer.activation_checkpointing_kwargs.offload=true": not setting.offloads_activations,
            "a higher deepspeed.sequence_parallel": config.splits_rows,
            "a lower max_length": True,
        }
    else:
        options = {
            "deepspeed=zero3": setting.stage < 3 and not config.quantization,
            "quantization=4bit": setting.stage < 3 and config.lora and config.quantization != "4bit",
            "more processes": bool(setting.stage),
            "deepspeed=zero3_offload": not setting.offloads("optimizer") and not config.quantization,
            "lora=default": not config.lora,
        }
    return (
        f"It will probably not fit: {sum(parts.values()) / GIB:.0f} GiB, where {USABLE * room / GIB:.0f} can be used. "
        f"The largest part is the {largest}. Try {', or '.join(name for name, helps in options.items() if helps)}."
    )


def _names(model: str) -> list[str]:
    return list(filter(None, [model, adapter_base(model)]))


@dataclass(frozen=True)
class _RoughChat:
    """Stands in for the chat template of a folder that has a config and nothing else."""

    max_length: int

    def for_policy(self, group: Group, new_tokens: int = 0) -> TokenGroup:
        prompt, *responses = (_rough_ids(as_text(part, reasoning=True)) for part in (group.prompt, *group.responses))
        responses = [ids[: self.max_length // 2] for ids in responses]
        room = max(1, self.max_length - max([new_tokens, *map(len, responses)]))
        return TokenGroup(prompt[:room], responses, len(prompt) > room)

    for_scorer = for_all_turns = for_policy

    def for_prompts(self, new_tokens: int) -> Callable[[Group], TokenGroup]:
        return lambda group: self.for_policy(replace(group, responses=()), new_tokens)


def _rough_ids(text: str) -> torch.Tensor:
    data = text.encode()
    return torch.frombuffer(bytearray(data + bytes(BYTES_PER_TOKEN - len(data) % BYTES_PER_TOKEN)), dtype=torch.int32)
