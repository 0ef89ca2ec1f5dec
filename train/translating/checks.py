"""What a translation must keep: code, numbers, markdown, and about its length. And it must be in the right language."""

import re
from collections import Counter
from typing import Literal, NamedTuple

from ...data.text.language import detectable, plausible_languages
from ...data.text.language_names import language_key
from ...data.text.segmentation import words
from ...data.text.style_features import markdown_tokens, style_features

Kind = Literal["code", "numbers", "markdown", "length", "language"]

PLACEHOLDER = re.compile(r"⟦\d+⟧")
URL = re.compile(r"https?://[\x21-\x7e]*[\w/]", re.ASCII)
ENGLISH_WORDS = re.compile(r"[A-Za-z][a-z]*( [a-z]+)+[.!?]?|[a-z]{4,}")
ORDINAL = re.compile(r"^(\d+)\.", re.MULTILINE)
TAG = re.compile(r"</?[a-z][a-z0-9]*(?=[ >/])")
MARKS = ".,٫٬'’"
NEGATIVE = re.compile(r"(?<![0-9A-Za-z)\]])[-−](?=\d)")
NUMBER = re.compile(rf"\d+(?:[{MARKS}]\d+)*")
THOUSANDS_MARK = re.compile(rf"(?<=\d)[{MARKS}](?=\d{{3}}(?!\d))")
THOUSANDS_SPACE = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009](?=\d{3}(?!\d))")
# Either text may have this many times the other's words, and a few more.
LENGTH_RATIO, SPARE_WORDS = 2.5, 5


class Loss(NamedTuple):
    kind: Kind
    cause: str


def first_loss(source: str, translation: str, language: str) -> Loss | None:
    """The first thing that the translation into this language has lost, or None."""
    before, after = _code(source), _code(translation)
    if changed := list(before - after) or list(after - before):
        return Loss("code", f"{changed[0]!r:.60} is not in both texts as often")
    # Either side may set off thousands by spaces. A translation may have more numbers, as 3月 has for March.
    kept = _numbers(translation) | _numbers(THOUSANDS_SPACE.sub("", translation))
    if lost := min(_numbers(source) - kept, _numbers(THOUSANDS_SPACE.sub("", source)) - kept, key=len):
        return Loss("numbers", f"{min(lost)} is missing")
    if len(NEGATIVE.findall(source)) > len(re.findall(r"[-−–]\d|\d-", translation)):
        return Loss("numbers", "a minus sign is missing")
    before = style_features(source)
    # A German date such as "8. Februar" would be a list at the start of a line.
    after = style_features(translation if before["lists"] else ORDINAL.sub(r"\1", translation))
    lengths = before.pop("length"), after.pop("length")
    if feature := next((name for name in before if before[name] != after[name]), None):
        return Loss("markdown", f"{feature.replace('_', ' ')}: {before[feature]} became {after[feature]}")
    if not min(lengths) or max(lengths) > LENGTH_RATIO * min(lengths) + SPARE_WORDS:
        return Loss("length", "{} words became {}".format(*lengths))
    if (code := detectable(language)) and (found := plausible_languages(translation)) and code not in found:
        return Loss("language", f"it reads as {' or '.join(sorted(found))}")
    # Too few words hide their language, but ordinary English ones cannot stay as they are in another script.
    if translation == source and ENGLISH_WORDS.fullmatch(source) and "-Latn" not in language_key(language):
        return Loss("language", "it is unchanged")
    return None


def has_prose(text: str) -> bool:
    """Whether there is any word to translate."""
    return any(not word.isnumeric() and any(map(str.isalpha, word)) for word in words(URL.sub("", text)))


def _code(text: str) -> Counter[str]:
    """Inline code, addresses, HTML tags, and the placeholders of code blocks."""
    spans = (token for block in markdown_tokens(text) for token in block.children or ())
    inline = [token.content for token in spans if token.type == "code_inline"]
    return Counter([*inline, *URL.findall(text), *TAG.findall(text), *PLACEHOLDER.findall(text)])


def _numbers(text: str) -> Counter[str]:
    """The numbers that are written in digits, in one form for all scripts and marks: 1.000,5 is 1000.5."""
    found = NUMBER.findall(THOUSANDS_MARK.sub("", PLACEHOLDER.sub("", text)))
    return Counter("".join(str(int(sign)) if sign.isdecimal() else "." for sign in number) for number in found)
