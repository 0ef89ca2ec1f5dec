"""Tiny models of real architectures, with a real byte-level BPE tokenizer."""

import json
from contextlib import contextmanager
from functools import cache
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
VOCABULARY = 320
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.15,  # Large enough that attention is far from uniform.
}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2}
GATED_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
GATED_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
SHARED_EXPERT = {"num_experts": 3, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16} | EXPERTS
SPECIFIC = {
    "mistral": {"sliding_window": 7},
    "mixtral": {"sliding_window": 7, "num_local_experts": 3} | EXPERTS,
    "phi3": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True} | MIXED,
    "qwen3": {"use_sliding_window": True} | MIXED,
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16} | EXPERTS,
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4} | MIXED,
    "gemma3_text": {"query_pre_attn_scalar": 4} | MIXED,
    "gpt_oss": {"num_local_experts": 3, "max_position_embeddings": 131072} | EXPERTS | MIXED,
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.5, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | SHARED_EXPERT,
    "qwen3_next": GATED_DELTA | SHARED_EXPERT,
}


def model(architecture="llama", scorer=False, seed=0, **overrides):
    settings = SIZES | SPECIFIC.get(architecture, {}) | overrides | ({"num_labels": 1} if scorer else {})
    if architecture in ("gpt2", "gpt_bigcode", "gpt_neox", "bert", "bloom"):
        del settings["num_key_value_heads"], settings["head_dim"]
    torch.manual_seed(seed)
    kind = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
    return kind.from_config(AutoConfig.for_model(architecture, **settings), attn_implementation="eager").eval()


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([topics["with"], topics["class"]], trainer)
    return backend.to_str()


def tokenizer(chat_template=CHATML, **special):
    special = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>"} | special
    backend = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special)


def save(folder, architecture="llama", dtype=torch.float32, with_tokenizer=None, **kwargs):
    model(architecture, **kwargs).to(dtype).save_pretrained(folder)
    (with_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)


@contextmanager
def embedded_tokens():
    """Yields a list that gains the number of tokens of each forward pass, whichever model makes it."""
    passes = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_rows(path):
    with path.open(encoding="utf-8") as stream:
        return [json.loads(line) for line in stream]


def preference_rows(count=8):
    """Pairs of unequal lengths, in which the chosen response says yes."""
    return [
        {
            "prompt": [{"role": "user", "content": f"Is item {index} " + "really " * (index % 5) + "ready?"}],
            "chosen": [{"role": "assistant", "content": "yes" + " it is" * (index % 3)}],
            "rejected": [{"role": "assistant", "content": "no" + " not at all" * (index % 2)}],
        }
        for index in range(count)
    ]
