"""A training job's dry run: its steps, its tokens, and whether it fits. No weights are loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from ...data.cleaning.selection import select
from ...data.records import Group, as_text, distinct_prompts
from ...llm.spending import BYTES_PER_TOKEN
from ...models.chat.template import ChatTemplate
from ...models.loading.adapters import LoraConfig, with_adapters
from ...models.loading.hub import is_trusted, not_loaded
from ...models.loading.locations import adapter_base, locate, model_file
from ...models.passes import TokenGroup
from ...models.sampling.generation import CPU_CACHE_TOKENS, SamplingConfig
from ...models.verification import why_never_shared
from ..engine.run_trainer import CPU_TILE_TOKENS
from ..engine.schedule import Schedule
from ..engine.tokenised import Tokenised, tokenise
from ..engine.ulysses import check_team
from ..preference.pair_data import PairData
from ..sft import Examples
from . import disk, memory
from .memory import ModelSize, Setting

GIB = 2**30
USUAL_GPU = 80 * GIB
RUNTIME = 2 * GIB  # The libraries, and the buffers of their kernels and collectives.
USABLE = 0.9  # Of a device. The allocator cannot fill it.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")


def plan(job: str, config: Any) -> dict[str, Any]:
    policy = _size(config.model, job == "rm", config.lora, trained=True)
    check_team(config.deepspeed.sequence_parallel, config.launch.ranks, policy.config)
    has_tokenizer = any(model_file(name, file) for name in _names(config.model) for file in TOKENIZER_FILES)
    window = config.max_length or getattr(policy.config, "max_position_embeddings", 2**20)
    chat = ChatTemplate(config.model, config, config.max_length, job == "rm") if has_tokenizer else _RoughChat(window)
    rows = _rows(job, config, chat)
    sampling = getattr(config, "sampling", None)
    lengths, answers = zip(*(_row_tokens(row.tokens, sampling, not policy.why_plain) for row in rows), strict=True)
    schedule, fields = Schedule(len(rows), config.batch_size, config.seed), config.trainer
    steps = fields.get("max_steps", -1)
    steps = steps if steps > 0 else ceil(fields["num_train_epochs"] * schedule.steps_per_epoch)
    epochs, rest = divmod(steps, schedule.steps_per_epoch)
    tokens = epochs * sum(lengths) + sum(
        lengths[index] for step in range(steps - rest, steps) for index in schedule.step(step)
    )
    figures = {"groups": len(rows), "batch_size": config.batch_size, "processes": config.launch.ranks, "steps": steps}
    figures |= {"tokens": tokens, "longest": max(lengths), "truncated": sum(row.tokens.truncated for row in rows)}
    figures |= {"parameters": policy.parameters, "trained": policy.trained}
    trained = [policy]
    if job == "ppo" and config.critic.kind == "model":
        trained.append(_size(config.critic_path, True, config.lora, trained=True))
    on_device = _memory(job, config, trained, sorted(lengths)[-config.batch_size :], max(answers))
    on_disk = _disk(config, trained, steps, schedule.steps_per_epoch)
    notes = [] if has_tokenizer else [f"{config.model} has no tokenizer, so a token is taken as 4 bytes."]
    notes += ["Responses count at sampling.max_new_tokens."] if sampling else []
    if policy.why_plain:
        notes.append(f"Each response counts with its own copy of the prompt: {policy.why_plain}.")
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


def _disk(config: Any, trained: Sequence[ModelSize], steps: int, steps_per_epoch: int) -> dict[str, Any]:
    checkpoint = disk.checkpoint_bytes(sum(model.trained for model in trained), _setting(config))
    most = disk.most_bytes(checkpoint, 4 * trained[0].trained, config.trainer, steps, steps_per_epoch)
    free = disk.free_bytes(config.out or "runs")
    warning = (
        f"The disk will probably fill up: the run needs {most / GIB:,.0f} GiB, and {free / GIB:,.0f} are free. "
        "Try another `out`, a lower trainer.save_total_limit, or lora=default."
    )
    return {"checkpoint": checkpoint / GIB, "disk": most / GIB, "warnings": [warning] if most > free else []}


def _memory(
    job: str, config: Any, trained: Sequence[ModelSize], longest: Sequence[int], answers: int
) -> dict[str, Any]:
    """`longest` are the tokens of the largest step's groups, and `answers` those of a group's responses at most."""
    setting, launch, split = _setting(config), config.launch, config.deepspeed.sequence_parallel
    packed = longest[-1] if job in ("sft", "genrm") else min(config.micro_batch_tokens, sum(longest))
    row = max(longest[-1], packed)
    policy = trained[0]
    together = replace(policy, parameters=sum(m.parameters for m in trained), trained=sum(m.trained for m in trained))
    parts, host = memory.state(together, setting)
    frozen, notes = _frozen(job, config, policy)
    shards = setting.ranks if setting.stage == 3 else 1
    beside = sum(setting.width * model.parameters / shards for model in frozen)
    if setting.stage == 3 and setting.offloads("param"):
        host, beside = host + beside, 0
    answers = 0 if job == "rm" else max(answers, row - longest[-1])
    each = [memory.activations(model, setting, ceil(row / split), answers * (model is policy)) for model in trained]
    passes = sum(own for own, _ in each)
    sampling = getattr(config, "sampling", None)
    # On a GPU the sampler takes what is free, and needs room for only one prompt's samples.
    budget = (sampling and sampling.cache_tokens) or (CPU_CACHE_TOKENS if config.trainer.get("use_cpu") else 0)
    cached = min(max(budget, longest[-1]), sum(longest)) if sampling else 0
    parts |= {"frozen models": beside, "activations": max(passes, memory.cache(policy, setting, cached))}
    parts["libraries"] = RUNTIME
    total, room = sum(parts.values()), _room(config)
    host = (host + sum(own for _, own in each)) * launch.processes
    warnings = [_advice(job, config, setting, parts, room)] if total > USABLE * room else []
    warnings += filter(None, [config.idle_warning()])
    if setting.zero and (saving := 4 * policy.trained / GIB) > 1:
        notes.append(f"Saving takes {saving:,.0f} GiB of the first node's main memory. Under Slurm, ask for it.")
    if not (launch.device_memory or config.trainer.get("use_cpu") or torch.cuda.is_available()):
        notes.append("This machine has no GPU, so the plan is for ones of 80 GiB.")
    if total <= USABLE * room:
        notes.append(f"It should fit: {USABLE * room / GIB:,.0f} GiB of the device can be used.")
    gibibytes = {name: round(size / GIB, 1) for name, size in parts.items() if size}
    sizes = {"total": total, "device": room, "main_memory": host}
    return {"memory": gibibytes, "warnings": warnings, "notes": notes} | {
        k: round(v / GIB, 1) for k, v in sizes.items()
    }


def _setting(config: Any) -> Setting:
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


def _room(config: Any) -> float:
    """The plan is for GPUs also where there is none, as on a login node, unless trainer.use_cpu is set."""
    if config.launch.device_memory:
        return config.launch.device_memory * GIB
    if config.trainer.get("use_cpu"):
        return psutil.virtual_memory().total / config.launch.processes
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else USUAL_GPU


def _frozen(job: str, config: Any, policy: ModelSize) -> tuple[list[ModelSize], list[str]]:
    """The models that are held while training, and a note on each that is not counted."""
    monitor = getattr(config, "monitor", None)
    models, notes = [], []
    if job in ("ppo", "rloo") or (monitor and monitor.data) or (job == "dpo" and config.benchmarks):
        is_base = config.lora and not config.reference and not adapter_base(config.model)
        models += [] if is_base else [_size(config.reference, False, None) if config.reference else policy]
    rewards = {"reward": getattr(config, "reward", None)}
    rewards |= {f"monitor.{key}": getattr(monitor, key, None) for key in ("second_reward", "training_reward")}
    for key, reward in rewards.items():
        if reward and reward.kind == "model":
            models.append(_size(reward.path, True, None))
        elif reward:
            notes.append(f"Not counted: any model that {key}={reward.kind} loads, and the calls that it makes.")
    return models, notes + (["Not counted: vLLM."] if config.trainer.get("use_vllm") else [])


def _advice(job: str, config: Any, setting: Setting, parts: dict[str, float], room: float) -> str:
    largest = max(parts, key=parts.__getitem__)
    if largest == "activations":
        options = {
            "mlp_tile_tokens=4096": not setting.tile,
            "trainer.activation_checkpointing_kwargs.offload=true": not setting.offloads_activations,
            "a higher deepspeed.sequence_parallel": job in ("rm", "dpo"),
            "a lower max_length": True,
        }
    else:
        options = {
            "deepspeed=zero3": setting.stage < 3,
            "more processes": bool(setting.stage),
            "deepspeed=zero3_offload": not setting.offloads("optimizer"),
            "lora=default": not config.lora,
        }
    return (
        f"It will probably not fit: {sum(parts.values()) / GIB:.0f} GiB, where {USABLE * room / GIB:.0f} can be used. "
        f"The largest part is the {largest}. Try {', or '.join(name for name, helps in options.items() if helps)}."
    )


def _names(model: str) -> list[str]:
    return list(filter(None, [model, adapter_base(model)]))


def _size(name: str, scorer: bool, lora: LoraConfig | None, trained: bool = False) -> ModelSize:
    kind: Any = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
    try:
        config = AutoConfig.from_pretrained(locate(_names(name)[-1]), trust_remote_code=is_trusted())
        config.num_labels = 1
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=is_trusted())
            why_plain = why_never_shared(model)
            model = with_adapters(model, lora, [], scorer) if lora else model
    except (OSError, ValueError) as error:
        raise not_loaded(name, error) from error
    counts = [(parameter.numel(), trained and parameter.requires_grad) for parameter in model.parameters()]
    parameters, learning = sum(n for n, _ in counts), sum(n for n, learns in counts if learns)
    return ModelSize(config.get_text_config(), parameters, learning, why_plain)


def _rows(job: str, config: Any, chat: Any) -> Sequence[Tokenised]:
    """As the job chooses them. A request of `genrm` counts as its pair, without the instructions."""
    if job == "sft":
        return Examples("data", config.data, chat).tokenised
    if job in ("ppo", "rloo"):
        prompts = distinct_prompts(config.data.read())
        return tokenise("data", prompts, chat.for_prompts(config.sampling.max_new_tokens))
    if job == "rm":
        return PairData.of(select(config), chat.for_scorer, lists=True, ties=config.use_ties).train.pairs
    return PairData.of(select(config), chat.for_policy).train.pairs


@dataclass(frozen=True)
class _RoughChat:
    """For a folder that has a config and nothing else."""

    max_length: int

    def for_policy(self, group: Group, new_tokens: int = 0) -> TokenGroup:
        prompt, *responses = (_rough_ids(as_text(own)) for own in (group.prompt, *group.responses))
        responses = [ids[: self.max_length // 2] for ids in responses]
        room = max(1, self.max_length - max([new_tokens, *map(len, responses)]))
        return TokenGroup(prompt[:room], responses, len(prompt) > room)

    for_scorer = for_policy

    def for_prompts(self, new_tokens: int) -> Callable[[Group], TokenGroup]:
        return lambda group: self.for_policy(replace(group, responses=()), new_tokens)


def _rough_ids(text: str) -> torch.Tensor:
    data = text.encode()
    return torch.frombuffer(bytearray(data + bytes(BYTES_PER_TOKEN - len(data) % BYTES_PER_TOKEN)), dtype=torch.int32)
