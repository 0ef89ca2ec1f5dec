"""When two labels, each a name or a code, mean the same language."""

from functools import lru_cache

import langcodes
import regex

from ..records import UNKNOWN_LANGUAGE, label_key


@lru_cache(maxsize=4096)
def language_key(label: str, with_region: bool = True) -> str:
    """A key that all labels of one language share.

    `Chinese`, `zh` and `zho_Hans` have one, and `zho_Hant` another. A label such as `python` is its own key.
    """
    key = label_key(label)
    if not (language := _language(key)):
        return key
    if not with_region:
        language = language.maximize().update_dict({"territory": None})
    # FLORES gives Korean's alphabet, where the registry has the mixture of scripts that it is written in.
    return language.prefer_macrolanguage().maximize().to_tag().replace("ko-Hang", "ko-Kore")


@lru_cache(maxsize=4096)
def covers(name: str, label: str) -> bool:
    """Whether a filter's `name` takes in a row's `label`: `English` covers `en-GB`, and `en-US` does not."""
    names_region = (language := _language(label_key(name))) and language.territory
    return language_key(name) in (language_key(label), language_key(label, with_region=bool(names_region)))


def display_name(label: str) -> str | None:
    """The language's name in English, such as `Chinese (Traditional)`, or None if the label is no language."""
    language = _language(label_key(label))
    return language.simplify_script().display_name() if language else None


def in_words(label: str) -> str:
    """A language as a sentence or a table should name it."""
    return display_name(label) or ("no named language" if label == UNKNOWN_LANGUAGE else label)


def _language(key: str) -> langcodes.Language | None:
    language = langcodes.Language.get(key) if langcodes.tag_is_valid(key) else _named(key)
    return None if language is None or language.language in (None, UNKNOWN_LANGUAGE) else language


def _named(name: str) -> langcodes.Language | None:
    """The language with this whole name, in English or in itself. langcodes would take `javascript` for Javanese."""
    try:
        found = langcodes.find(name)
    except LookupError:
        return None
    given, *known = (
        set(regex.findall(r"\w+", text.casefold())) for text in (name, found.display_name(), found.autonym())
    )
    return found if given in known else None
