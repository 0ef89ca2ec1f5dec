"""A prompt is tokenised once for all its responses, and the ids stay those of each whole conversation."""

import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tiny
import torch
import trl
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from prefloop.data.records import Group
from prefloop.data.turns import as_messages
from prefloop.models.chat import text_encoder
from prefloop.models.chat.template import PLAIN_TEMPLATE, ChatConfig, ChatTemplate
from prefloop.models.chat.text_encoder import TextEncoder

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
NAMES = ["llama3", "qwen2_5", "qwen3", "gemma3", "phi3", "deepseekv3", "glm4moe", "gptoss", "cohere"]
ALPACA = (
    "{% for m in messages %}### {{ m.role }}: {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant: {% endif %}"
)
# What tokenizers treat specially at the edge of a word: runs of spaces and digits, contractions, combining marks.
PIECES = [" ", "  ", "\n", "\n\n", " \n ", "\t", " " * 80, "a" * 150, "1234567", "'s", "'", "n't", ".", "...", "。"]
PIECES += ["中文", "文" * 70, "e\u0301", "\u0301", "ﬁ", "İ", "👍🏽", "\u200b", "\xa0", "▁", "<", "|>"]
PIECES += ["ing", "Word", " the", "हिन्दी"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def text(rng, prose=0):
    start = rng.randrange(5000)
    odd = ("".join(rng.choices(PIECES, k=rng.randrange(8))) for _ in range(2))
    return topics["specialnames"][start : start + prose].join(odd)


def random_group(rng):
    turns = [("user", text(rng, 40)), ("assistant", text(rng, 20))] * rng.randrange(2)
    turns.append(("user", text(rng, rng.choice([0, 30, 1300, 1300])) + text(rng) + text(rng)))
    shared = text(rng) * rng.randrange(2)
    responses = [shared + text(rng, rng.choice([0, 20])) + "x" * rng.randrange(2) for _ in range(3)]
    return Group(0, [{"role": role, "content": content} for role, content in turns], responses)


@pytest.mark.parametrize("model", [tiny.SMOLLM, tiny.MINILM, "FacebookAI/xlm-roberta-base", "tiny"])
def test_a_scorers_ids_are_those_of_apply_chat_template_on_each_whole_conversation(model, policy):
    chat, rng = ChatTemplate(policy if model == "tiny" else model, scorer=True), random.Random(0)
    chat.max_length = 10**6  # Only the tokenizer is used.
    variables = {"bos_token": chat.tokenizer.bos_token or ""}
    chat.template_kwargs.update(variables)
    files = [PLAIN_TEMPLATE, *(TEMPLATES / f"{name}.jinja" for name in NAMES)]
    for template in [tiny.CHATML, ALPACA, *(file.read_text() for file in files)]:
        chat.tokenizer.chat_template = template
        for _ in range(12):
            group = random_group(rng)
            conversations = [group.prompt + as_messages(response) for response in group.responses]
            expected = [chat.tokenizer.apply_chat_template(turns, **variables)["input_ids"] for turns in conversations]
            tokens = chat.for_scorer(group)
            assert [torch.cat([tokens.prompt, response]).tolist() for response in tokens.responses] == expected


def trained(model, trainer, normalizer=None, pre_tokenizer=None):
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.train_from_iterator([*topics["with"].split("\n\n"), *PIECES * 3], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def bpe(**parts):
    return trained(models.BPE(), trainers.BpeTrainer(vocab_size=600, show_progress=False), **parts)


FAMILIES = {
    "llama 2": lambda: bpe(normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    "mistral": lambda: bpe(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "llama 3": lambda: bpe(pre_tokenizer=pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")),
    "roberta": lambda: bpe(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "bert": lambda: trained(
        models.WordPiece(),
        trainers.WordPieceTrainer(vocab_size=600, special_tokens=["[UNK]"], show_progress=False),
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_of_tokenizers_and_every_kind_of_added_token(family):
    tokenizer, rng = FAMILIES[family](), random.Random(0)
    kinds = {"<a>": {}, "<b>": {"lstrip": True}, "<c>": {"rstrip": True}, "<d>": {"single_word": True}}
    kinds |= {"<e>": {"normalized": True}, "<f>": {}, "<f>x": {}, "x<g>x": {}, "<g>": {}, "the Word": {}}
    tokenizer.add_tokens([AddedToken(name, **{"normalized": False} | flags) for name, flags in kinds.items()])
    encoder = TextEncoder(tokenizer)
    for _ in range(150):
        start = text(rng, rng.choice([10, 1300])) + text(rng) + rng.choice(["", "x", " "])
        prompt = start + rng.choice([*kinds, *[""] * 5]) + text(rng) * rng.randrange(2)
        texts = [prompt + "x", prompt + text(rng), rng.choice([prompt, prompt, start]) + text(rng)]
        expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
        assert [ids.tolist() for ids in encoder.conversations(prompt, texts)] == expected


@pytest.mark.parametrize("kind", ["for_scorer", "for_policy"])
@pytest.mark.parametrize("template", [None, "plain", ALPACA])
def test_a_document_is_tokenised_once_for_all_responses_and_rows(monkeypatch, template, kind):
    chat, document = ChatTemplate(tiny.SMOLLM, ChatConfig(chat_template=template)), topics["specialnames"][:20_000]
    stock, seen = text_encoder._encode_all, []
    monkeypatch.setattr(
        text_encoder, "_encode_all", lambda tokenizer, texts: seen.extend(texts) or stock(tokenizer, texts)
    )
    for row in range(3):
        getattr(chat, kind)(Group(row, [{"role": "user", "content": document}], [f"Yes {row}", "No", "Maybe"]))
    assert sum(document[:1000] in text for text in seen) == 1
