"""Whether an answer is in the language of its prompt."""

from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from ..records import Group
from ..turns import Response, as_text
from .language_names import language_key
from .segmentation import words
from .style_features import markdown_tokens

FEWEST_WORDS = 4
CHARACTERS_READ = 2000
# Neighbours such as Malay and Indonesian trade places on short texts, so a language needs only to be near the first.
NEAR_THE_LIKELIEST = 0.25


def in_prompts_language(group: Group, response: Response) -> bool | None:
    """Whether the response is in the language of the query, or else of the user's last message.

    None where either has too little prose to tell.
    """
    asked = next((message["content"] for message in reversed(group.prompt) if message["role"] == "user"), "")
    parts = group.document_and_query()
    of_prompt = plausible_languages(parts[1] if parts else asked)
    of_response = plausible_languages(as_text(response))
    return bool(of_prompt & of_response) if of_prompt and of_response else None


def plausible_languages(text: str) -> set[str]:
    """The languages that a text's prose may be in, leaving out its code.

    Of a long text the end is read, where a pasted document's question usually is.
    """
    spans = (token for block in markdown_tokens(text) for token in block.children or ())
    prose = " ".join(token.content for token in spans if token.type == "text")[-CHARACTERS_READ:]
    if len(words(prose)) < FEWEST_WORDS:
        return set()
    ranked = _identifier().rank(prose)
    return {language for language, p in ranked if p >= NEAR_THE_LIKELIEST * ranked[0][1]}


@cache
def detectable(label: str) -> str | None:
    """What `plausible_languages` calls the language with this name or code, or None if it cannot detect it."""
    codes = {
        language_key(code).partition("-")[0]: code for code in sorted(_identifier().nb_classes, key=len, reverse=True)
    }
    return codes.get(language_key(label).partition("-")[0])


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
