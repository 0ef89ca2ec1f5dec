"""From text to token ids, such that a long prompt is tokenised once for all the conversations that start with it."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

# A Unicode noncharacter. It is put inside any special token that occurs in a message, and tokens end at it.
SEAM = "\ufdd0"
SEARCHED_CHARACTERS = 1024  # How much of a prompt's end is searched for a token to split at.
WORD_END = re.compile(r"[^\W\d_](?=\W)")  # A letter before a space or punctuation.
WORD_ENDS_TRIED = 8
MARGIN = 64  # The characters on each side of a word's end with which it is tried.
REMEMBERED_PROMPTS = 32  # At least one for each thread.


class TextEncoder:
    """Encodes texts to exactly the ids that the tokenizer gives each one whole. Templates write the special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._remembered = lru_cache(REMEMBERED_PROMPTS)(partial(_encode, tokenizer))
        # The code of any other tokenizer is unknown, so nothing is assumed of it.
        self.is_stock = tokenizer.is_fast and type(tokenizer).__module__.startswith("transformers.")

    def encode(self, text: str) -> Tensor:
        return _encode(self._tokenizer, text)

    def prompt(self, text: str) -> Tensor:
        """As `encode`, for a text that the next few rows may have too."""
        return self._remembered(text).clone()

    def continuation(self, before: str, text: str) -> Tensor:
        """The ids of `text` after `before`, such that no token spans the two."""
        start, joint = self.encode(before), self.encode(before + text)
        return joint[len(start) :] if torch.equal(start, joint[: len(start)]) else self.encode(text)

    def conversations(self, prompt: str, texts: Sequence[str]) -> list[Tensor]:
        """The ids of each text, where all start more or less like `prompt`.

        A tokenizer splits its input at added tokens, such as <|im_end|>, and then into words, and no token spans such
        a split. All before a split near the prompt's end is tokenised once. Without one, each text is tokenised whole.
        """
        if token := self._last_added_token(prompt, texts):
            # Both sides include the token, since it decides how the spaces beside it are treated.
            head, joint = self._remembered(prompt[: token.end()]), [self._added_ids[token[0]]]
            tails = _encode_all(self._tokenizer, [text[token.start() :] for text in texts])
            if all(head[-1:].tolist() == tail[:1].tolist() == joint for tail in tails):
                return [torch.cat([head, tail[1:]]) for tail in tails]
        if end := self._last_word_end(prompt, texts):
            head = self._remembered(prompt[:end])
            return [torch.cat([head, tail]) for tail in _encode_all(self._tokenizer, [text[end:] for text in texts])]
        return [self.encode(text) for text in texts]

    def fingerprint(self) -> str | None:
        """A hash of all that decides a stock tokenizer's ids, and None for any other. Threads may then share it."""
        if not self.is_stock:
            return None
        self.encode("")  # The first call switches off any truncation and padding that the tokenizer's file sets.
        tokenizer = self._tokenizer
        settings = (
            type(tokenizer).__name__,
            tokenizer.split_special_tokens,
            sorted(tokenizer.special_tokens_map.items()),
        )
        return xxhash.xxh3_128_hexdigest(f"{settings}{tokenizer.backend_tokenizer.to_str()}".encode())

    def _last_added_token(self, prompt: str, texts: Sequence[str]) -> re.Match[str] | None:
        """The prompt's last added token that is in the start of all the texts, and is not part of a longer one."""
        found = list(self._added_pattern.finditer(prompt, max(0, len(prompt) - SEARCHED_CHARACTERS)))
        for match in reversed(found):
            if self._all_added.count(match[0]) == 1 and _all_start_with(texts, prompt[: match.end()]):
                return match
        return None

    def _last_word_end(self, prompt: str, texts: Sequence[str]) -> int | None:
        """A place late in a long prompt where the tokenizer ends a word, with the same text around it in all texts."""
        if not self.is_stock or len(prompt) < SEARCHED_CHARACTERS + MARGIN:
            return None
        found = list(WORD_END.finditer(prompt, len(prompt) - SEARCHED_CHARACTERS, len(prompt) - MARGIN))
        for end in (match.end() for match in reversed(found[-WORD_ENDS_TRIED:])):
            before, after = prompt[end - MARGIN : end], prompt[end : end + MARGIN]
            if _all_start_with(texts, prompt[:end] + after) and self._splits_between(before, after):
                return end
        return None

    def _splits_between(self, before: str, after: str) -> bool:
        """Whether the tokenizer ends a word there, and gives each side the same ids alone as together."""
        encoded = self._tokenizer([before, after, before + after], add_special_tokens=False, verbose=False)
        (first, second, joint), words = encoded["input_ids"], encoded.word_ids(2)
        return bool(first and second) and first + second == joint and words[len(first) - 1] != words[len(first)]

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        """The added tokens that are found in a text whatever stands beside them."""
        if not self.is_stock or self._tokenizer.split_special_tokens:
            return {}
        normalises = self._tokenizer.backend_tokenizer.normalizer is not None
        return {
            token.content: index
            for index, token in self._tokenizer.added_tokens_decoder.items()
            if token.content.strip() and not token.single_word and not (token.normalized and normalises)
        }

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._added_ids)) or r"(?!)")

    @cached_property
    def _all_added(self) -> str:
        return SEAM.join(token.content for token in self._tokenizer.added_tokens_decoder.values())


def _all_start_with(texts: Sequence[str], start: str) -> bool:
    return all(text.startswith(start) for text in texts)


def _encode(tokenizer: Any, text: str) -> Tensor:
    return _encode_all(tokenizer, [text])[0]


def _encode_all(tokenizer: Any, texts: Sequence[str]) -> list[Tensor]:
    """Encode the texts in one call of the tokenizer, during which other threads can run."""
    split = [text.split(SEAM) for text in texts]
    pieces = list(chain.from_iterable(split))
    ids = iter(tokenizer(pieces, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])
    return [torch.from_numpy(np.fromiter(chain.from_iterable(islice(ids, len(parts))), np.int32)) for parts in split]
