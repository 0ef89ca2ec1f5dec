"""The dates that a chat template writes into its own text, which depend on the day on which it was applied."""

import re
from collections.abc import Iterable

from ...models.chat.rendering import CLOCK

NAME_DIRECTIVES = "aAbBhpZ"  # Those of `strftime` that write a word, such as a month's name.
NUMBER_DIRECTIVES = "CdeGHIjklmMSuUVwWyY"


class DatedText:
    """A text that a template writes around messages, such as its default system prompt, on any day."""

    def __init__(self, text: str, templates: Iterable[str]) -> None:
        """`text` is as it was written on one day, by one of the Jinja `templates`."""
        formats = {call[2] for template in templates for call in CLOCK.finditer(template)}
        date = "|".join(_pattern(date_format) for date_format in sorted(formats, key=len, reverse=True))
        undated = re.split(date, text) if date else [text]
        self._text = text
        self._on_any_day = re.compile(f"(?:{date})".join(map(re.escape, undated))) if len(undated) > 1 else None

    def redated(self, prompt: str) -> str:
        """The prompt with this text's dates, where it first has the same text with those of any day."""
        return self._on_any_day.sub(lambda _: self._text, prompt, count=1) if self._on_any_day else prompt


def _pattern(date_format: str) -> str:
    """A regular expression for what `strftime` writes with this format."""
    pattern = ""
    for directive, literal in re.findall(r"%[-_0^]?(.)|(.)", date_format.replace("%F", "%Y-%m-%d"), re.DOTALL):
        if literal:
            pattern += re.escape(literal)
        elif directive in NAME_DIRECTIVES:
            pattern += r"[^\W\d]{2,12}"
        elif directive in NUMBER_DIRECTIVES:
            pattern += r" ?\d{1,4}"
        else:
            pattern += r"[-+/:\d]{1,10}"  # A whole date or time, or a time zone's offset.
    return pattern
