"""Thumbs up and down on a single response, in the spellings that people and tools give them."""

import re
from collections.abc import Mapping
from typing import Any

from .records import column_key, label_key

THUMB_COLUMNS = ("label", "kto_tag", "thumbs", "thumb", "thumbs_up", "liked", "is_liked", "desirable")
DOWN_COLUMNS = ("thumbs_down", "disliked")  # In these, true is a thumb down.
# In these a number may be 1 star of 5 and a text may be a comment, so only -1 or a word for a thumb is one.
OPINION_COLUMNS = ("feedback", "rating", "vote")
UP = {"true", "yes", "y", "up", "upvote", "good", "like", "liked", "positive", "desirable", "helpful", "👍"}
DOWN = {
    "false",
    "no",
    "n",
    "down",
    "downvote",
    "bad",
    "dislike",
    "disliked",
    "negative",
    "undesirable",
    "unhelpful",
    "👎",
}
WORDS = {word: word in UP for word in UP | DOWN}
NUMBERS = {1: True, 0: False, -1: False}
# The "thumbs" of "thumbs_up", the colons of ":+1:", and an emoji's skin tone and variation selector.
DECORATION = re.compile("thumbs?[ _-]?|:|[\U0001f3fb-\U0001f3ff\ufe0f]")


def thumb_of(columns: Mapping[str, Any]) -> bool | None:
    """Whether these columns say that the response was liked, or None. Raises ValueError if they disagree."""
    found = {}
    for name, value in columns.items():
        key = column_key(name)
        if key in THUMB_COLUMNS + OPINION_COLUMNS and (liked := _thumb(value, key in THUMB_COLUMNS)) is not None:
            found[liked] = name
        elif key in DOWN_COLUMNS and _thumb(value, takes_numbers=True):
            found[False] = name
    if len(found) > 1:
        raise ValueError(f"has a thumb up in `{found[True]}` and a thumb down in `{found[False]}`")
    return next(iter(found), None)


def _thumb(value: Any, takes_numbers: bool) -> bool | None:
    word = DECORATION.sub("", label_key(str(value))).replace("\N{MINUS SIGN}", "-")
    if word in WORDS:
        return WORDS[word]
    number = re.fullmatch(r"([+-]?[01])(?:[.,]0+)?", word)
    return NUMBERS[int(number[1])] if number and (takes_numbers or number[1] == "-1") else None
