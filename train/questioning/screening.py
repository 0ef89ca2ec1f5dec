"""Rules that find what is no question, and an answer that gives none. Each returns the cause, or None.

They set aside only what is plainly so. A request such as "List the causes." is a question, and needs no question mark.
"""

import re

from ...data.text.language import plausible_languages
from ...data.text.segmentation import sentences, words

MOST_WORDS = 150
FEWEST_COPIED_WORDS = 4
QUESTION_MARK = re.compile("[?？؟\u037e՞፧]|[α-ωά-ώ];")  # Greek also writes a semicolon for it.
ENGLISH_REQUEST = re.compile(
    r"(?:^|[.,:;!\n]|\b(?:please|and|then|you))\W*(?:\w+ly\s+)?"
    r"(?:who|whom|whose|what|when|where|which|why|how|(?:in|to|for|by|on|at|from|under) (?:what|which|whom)"
    r"|analy[sz]e|argue|assess|calculate|categori[sz]e|cite|classify|compare|compile|compose|compute|contrast|count"
    r"|create|critique|define|describe|detail|determine|discuss|distinguish|draft|enumerate|estimate|evaluate|examine"
    r"|explain|extract|find|generate|give|highlight|identify|indicate|justify|list|make|mention|name|outline|prepare"
    r"|present|produce|propose|provide|quote|rank|recount|report|review|rewrite|show|specify|state|suggest"
    r"|summari[sz]e|tell|trace|translate|write)\b",
    re.IGNORECASE,
)
# An answer's first sentence that says the document has none, in English, German, French, Spanish, Russian, Arabic,
# Chinese and Japanese.
SAYS_NO_ANSWER = re.compile(
    r"\b(?:document|text|passage|context)(?: provided| given)? (?:does not|doesn['’]t) (?:\w+ly )?"
    r"(?:say|state|mention|specify|provide|give|contain|include|discuss|address|explain|describe|answer|list|indicate)"
    r"|\b(?:document|text|passage|context) (?:contains|provides|gives|makes|has) no (?:\w+ )?(?:information|mention)"
    r"|\bnot (?:\w+ly )?(?:mentioned|stated|specified|provided|given|found|available) in the (?:\w+ )?(?:document|text)"
    r"|^\W*there is no (?:\w+ )?(?:information|mention)"
    r"|\bI (?:cannot|can['’]t|am unable to|am not able to) (?:answer|find|determine|provide|help)"
    r"|\bI (?:do not|don['’]t) know|\bcannot be (?:answered|determined) (?:from|based on|using)"
    r"|\b(?:Dokument|Text) (?:enthält|nennt|macht|gibt) keine (?:\w+ )?(?:Information|Angabe|Auskunft)"
    r"|\b(?:document|texte) ne (?:mentionne|précise|fournit|contient|donne) (?:pas|aucun)"
    r"|\b(?:documento|texto) no (?:menciona|especifica|proporciona|contiene|indica)"
    r"|\b(?:документе?|тексте?) (?:не (?:указ|упомина|содерж|говор)|нет (?:информации|сведений))"
    r"|لا (?:تذكر|يذكر|تحتوي|يحتوي|توفر|يوفر) (?:الوثيقة|النص|المستند)"
    r"|(?:文档|文中|文本|文章)中?并?(?:没有|未)(?:明确)?(?:提及|提到|提供|说明)"
    r"|(?:文書|本文)には.{0,60}(?:記載|言及)(?:されていません|がありません|はありません)",
    re.IGNORECASE,
)
TAG = re.compile(r"</?\w+>")  # A weak writer copies those of its request.
GOES_ON = re.compile(
    r"\b(?:but|however|although|aber|jedoch|mais|cependant|pero|но|однако)\b|لكن|但|しかし", re.IGNORECASE
)


def not_a_question(reply: str, document: str, request: str) -> str | None:
    """Why a reply to the `request` for a question on the document is none."""
    reply_words = _lower_words(reply)
    if not reply_words:
        return "it has no words"
    if len(reply_words) > MOST_WORDS:
        return f"it has over {MOST_WORDS} words"
    if any(_is_copied(_lower_words(sentence), reply) for sentence in sentences(request)[:3]):
        return "it repeats the request"
    if QUESTION_MARK.search(reply):
        return None
    if _is_copied(reply_words, document):
        return "it is copied from the document"
    if not ENGLISH_REQUEST.search(reply) and plausible_languages(reply) == {"en"}:
        return "it neither asks nor requests anything"
    return None


def not_an_answer(reply: str, question: str) -> str | None:
    """Why a reply to a question is no answer to it."""
    if not _lower_words(reply):
        return "it has no words"
    if _lower_words(TAG.sub("", reply)) == _lower_words(TAG.sub("", question)):
        return "it repeats the question"
    first = sentences(reply)[0]
    # In "The text does not give the day, but it was in May", the second half answers.
    if (found := SAYS_NO_ANSWER.search(first)) and not GOES_ON.search(reply, found.end()):
        return "it says that the document has no answer"
    return None


def _lower_words(text: str) -> list[str]:
    return words(text.casefold())


def _is_copied(passage: list[str], text: str) -> bool:
    return len(passage) >= FEWEST_COPIED_WORDS and f" {' '.join(passage)} " in f" {' '.join(_lower_words(text))} "
