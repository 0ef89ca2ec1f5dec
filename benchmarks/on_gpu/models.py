"""Real architectures with random weights, and a tokenizer that needs no download."""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, START, END = 0, 1, 2
TOKENS = 2048  # Of the tokenizer. A model's vocabulary may be larger.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
TINY = dict(zip(SHAPE, (TOKENS, 64, 128, 4, 2, 16), strict=True)) | {"num_hidden_layers": 2, "initializer_range": 0.1}

Config = dict[str, Any]


def _config(model_type: str, *shape: int, **others: Any) -> Config:
    sizes = dict(zip(SHAPE, shape, strict=True))
    return {"model_type": model_type, "max_position_embeddings": 131_072, "num_hidden_layers": 2} | sizes | others


LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = ["sliding_attention", "full_attention"]
# Two layers of each, at full width.
ARCHITECTURES = {
    "Llama-3.1-8B": _config("llama", 128_256, 4096, 14_336, 32, 8, 128, rope_parameters=LLAMA_ROPE),
    "Qwen3-8B": _config("qwen3", 151_936, 4096, 12_288, 32, 8, 128),
    "Mistral-7B-v0.1": _config("mistral", 32_000, 4096, 14_336, 32, 8, 128, sliding_window=4096),
    "Gemma-2-9B": _config("gemma2", 256_000, 3584, 14_336, 16, 8, 256, sliding_window=4096),
    "Gemma-3-12B": _config("gemma3_text", 262_208, 3840, 15_360, 16, 8, 256, sliding_window=1024, layer_types=MIXED),
    "gpt-oss-20B": _config("gpt_oss", 201_088, 2880, 2880, 64, 8, 64, sliding_window=128, num_local_experts=32),
}
HYBRID = _config("qwen3_5_text", 248_320, 4096, 12_288, 16, 4, 256, layer_types=["linear_attention", "full_attention"])
LLAMA = ARCHITECTURES["Llama-3.1-8B"] | {"num_hidden_layers": 32}


def made_tiny(config: Config) -> Config:
    """The same architecture at sizes that let the scripts be tried on a CPU."""
    small = {"sliding_window": 32, "num_local_experts": 4}
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16} if config is HYBRID else {}
    return config | TINY | {key: value for key, value in small.items() if key in config} | linear


def random_model(config: Config, scorer: bool = False) -> Any:
    kind = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
    settings = AutoConfig.for_model(**config, num_labels=1, pad_token_id=PAD, bos_token_id=None, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return kind.from_config(settings, dtype=torch.bfloat16).eval()


@cache
def tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE, trained on Python's documentation."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special, alphabet = ["<|pad|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(topics.values(), trainer)
    tokens = {"pad_token": special[PAD], "eos_token": special[END]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **tokens)


def save_random_model(config: Config, folder: Path, weights: bool = True) -> str:
    if weights:
        random_model(config).save_pretrained(folder)
    else:
        AutoConfig.for_model(**config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    return str(folder)
