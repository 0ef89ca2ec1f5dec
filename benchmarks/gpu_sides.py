"""The sides of the GPU cases, on random weights and tokens. Imports only torch, transformers and peft.

Each does its work once before it is timed, which loads the kernels and grows the allocator.
prefloop's tensor code is imported from the clone's folders, so that nothing has to be installed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from models.lora import reorder_adapters
from models.passes import TokenGroup, sequence_scores, share_prompts, token_logprobs
from models.sampler import Sampler, SampleRequest
from models.tiles import tile_mlps
from train import losses

from .measure import Meter
from .settings import ALPHA, BETA, RANK, TRAINER, step_figures, with_seeded_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, END = 0, 1


def random_model(config: dict[str, Any], scorer: bool = False) -> Any:
    kind = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
    settings = AutoConfig.for_model(**config, num_labels=1, pad_token_id=PAD, bos_token_id=None, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return kind.from_config(settings, dtype=torch.bfloat16).eval()


def with_adapters(model: Any, scorer: bool) -> Any:
    task = "SEQ_CLS" if scorer else "CAUSAL_LM"
    adapters = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type=task)
    return with_seeded_weights(get_peft_model(model, adapters))


def for_training(model: Any, shared: bool, tile: int | None = None) -> Any:
    """With `tile`, activations are offloaded too."""
    if shared:
        share_prompts(model)
        reorder_adapters(model)
    if tile:
        tile_mlps(model, tile)
    # By its older name, which is the only one that earlier releases of transformers know.
    model.gradient_checkpointing_enable(offload=bool(tile) and DEVICE != "cpu")
    return model.train()


def random_group(config: dict[str, Any], lengths: Sequence[int]) -> TokenGroup:
    generator = torch.Generator().manual_seed(sum(lengths))
    prompt, *responses = (torch.randint(END + 1, config["vocab_size"], (n,), generator=generator) for n in lengths)
    return TokenGroup(prompt, [torch.cat([ids[1:], torch.tensor([END])]) for ids in responses])


def outputs(model: Any, groups: Sequence[TokenGroup], scorer: bool, shared: bool) -> list[Tensor]:
    """For each response: its score, or its tokens' log-probabilities."""
    if shared:
        return list(sequence_scores(model, groups)[:, None]) if scorer else token_logprobs(model, groups)
    return [output for group in groups for output in _plain_rows(model, group, scorer)]


def _plain_rows(model: Any, group: TokenGroup, scorer: bool) -> list[Tensor]:
    """The plain forward at its best. Padding on the right needs no mask, and the prompt needs no logits."""
    rows = pad_sequence([torch.cat([group.prompt, ids]) for ids in group.responses], True, PAD).to(DEVICE)
    if scorer:
        return list(model(input_ids=rows, use_cache=False).logits.float())
    logits = model(input_ids=rows, use_cache=False, logits_to_keep=rows.shape[1] - len(group.prompt) + 1).logits
    return [own.float().log_softmax(-1)[range(len(ids)), ids] for own, ids in zip(logits, group.responses, strict=True)]


def step(
    meter: Meter, job: str, config: dict[str, Any], lengths: list[int], shared: bool, tile: int | None = None
) -> dict[str, float]:
    scorer = job == "rm"
    model = for_training(with_adapters(random_model(config, scorer), scorer), shared, tile)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(weights, TRAINER["learning_rate"])

    def totals(group: TokenGroup) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.stack([own.sum() for own in outputs(model, [group], scorer, shared)])

    group = random_group(config, lengths)
    totals(group).sum().backward()
    optimiser.zero_grad()
    with meter:
        if scorer:
            loss = losses.bradley_terry(*totals(group), m=torch.tensor(1))
        else:
            with torch.no_grad():
                reference = totals(group)
            loss = losses.dpo(*(totals(group) - reference), beta=BETA)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
    return {"loss": loss.item(), "gradient norm": norm.item()}


def trl_step(meter: Meter, job: str, config: dict[str, Any], lengths: list[int]) -> dict[str, float]:
    from tokenizers import Tokenizer, models, pre_tokenizers

    from .peers import trl_trainer

    words = Tokenizer(models.WordLevel({f"<{index}>": index for index in range(config["vocab_size"])}, f"<{PAD}>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"<{PAD}>", eos_token=f"<{END}>")
    group, model = random_group(config, lengths), random_model(config, job == "rm")
    texts = ["".join(f" <{token}>" for token in ids.tolist()) for ids in (group.prompt, *group.responses)]
    row = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
    trainer = trl_trainer(meter, job, model, tokenizer, [row], bf16=True, use_cpu=DEVICE == "cpu", learning_rate=0)
    trainer.train()
    with meter:
        trainer.train()
    return step_figures(trainer)


def sample(meter: Meter, config: dict[str, Any], lengths: list[int], shared: bool) -> dict[str, float]:
    """The sides draw different tokens. That their probabilities agree is part of the equality check."""
    model, n, tokens = random_model(config), len(lengths) - 1, lengths[1]

    def draw(prompt: Tensor) -> int:
        if shared:
            return sum(map(len, Sampler(model, ()).sample([SampleRequest(prompt, n, tokens)])[0]))
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": n, "max_new_tokens": tokens}
        return model.generate(prompt[None].to(DEVICE), eos_token_id=None, **options)[:, len(prompt) :].numel()

    if shared:
        share_prompts(model)
    prompt = random_group(config, lengths).prompt
    draw(prompt)
    with meter:
        return {"tokens": draw(prompt)}


@torch.no_grad()
def score(meter: Meter, config: dict[str, Any], lengths: list[int], shared: bool) -> dict[str, float]:
    model = random_model(config, scorer=True)
    if shared:
        share_prompts(model)
    groups = [random_group(config, lengths)]
    outputs(model, groups, True, shared)
    with meter:
        return {"norm": torch.cat(outputs(model, groups, True, shared)).norm().item()}
