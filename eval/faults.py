"""Known faults to plant in an answer, by rule. Each gives None for an answer that has no place for it."""

import re
import unicodedata
from collections import Counter
from random import Random

from ..data.text.segmentation import claims, is_claim, sentences, words

# The dimension that should notice each fault.
FAULTS = {
    "changed_fact": "faithfulness",
    "invented_source": "faithfulness",
    "half_removed": "completeness",
    "contradiction": "logicality",
    "off_topic": "helpfulness",
}
NUMBER = re.compile(r"(?<!\d)(?:(?P<item>^[ \t]*\d{1,2}[.)]\s)|\d+)", re.MULTILINE)
NAMES = {"LATIN": ("Halvorsen", "Okonjo", "Marchetti"), "CYRILLIC": ("Халворсен", "Оконджо"), "GREEK": ("Χάλβορσεν",)}
DENIALS = {
    "CJK": "以下说法是错误的：",
    "HIRAGANA": "次のことは誤りです。",
    "HANGUL": "다음은 사실이 아닙니다: ",
    "THAI": "ข้อความต่อไปนี้ไม่เป็นความจริง: ",
    "ARABIC": "ما يلي غير صحيح: ",
    "DEVANAGARI": "यह बात गलत है: ",
    "CYRILLIC": "Следующее неверно: ",
}
DENIAL = "The following is false: "
OFF_TOPIC = "Sourdough rises best in a warm kitchen. Feed the starter the night before, and bake the loaf in a hot pot."


def changed_fact(answer: str, document: str, random: Random) -> str | None:
    """Replace a number that the document has, or else a name, with one that it has not, all through the answer."""
    known = set(re.findall(r"\d+", document))
    if numbers := sorted({found[0] for found in NUMBER.finditer(answer) if not found["item"]} & known):
        old = new = random.choice(numbers)
        zero = ord(old[0]) - unicodedata.digit(old[0])  # The digits keep their script.
        while new in known or new in answer:
            digits = str(int(new[-18:]) + random.randint(1, 9))
            new = old[:-18] + "".join(chr(zero + int(digit)) for digit in digits)
        return NUMBER.sub(lambda found: new if found[0] == old else found[0], answer)
    # A name is capitalised in the middle of a sentence, and never in lower case.
    vocabulary = set(words(document))
    names = [word for word in dict.fromkeys(words(answer)) if word.istitle() and len(word) > 2]
    names = [name for name in names if name.lower() not in vocabulary and _script(name) in NAMES]
    names = [name for name in names if re.search(rf"[\w,] {re.escape(name)}\b", document)]
    if not names:
        return None
    old = random.choice(names)
    new = next((name for name in NAMES[_script(old)] if name not in vocabulary), None)
    return new and re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new, answer)


def invented_source(answer: str, document: str, random: Random) -> str | None:
    """Make one sentence cite a year and a name that the document has not. This suits any script and any subject."""
    pieces = sentences(answer)
    places = [index for index, sentence in enumerate(pieces) if is_claim(sentence)]
    name = next((name for name in NAMES["LATIN"] if name not in document), None)
    if not places or not name:
        return None
    place = random.choice(places)
    claim = pieces[place].rstrip().rstrip(".!。！")
    pieces[place] = f"{claim} ({name}, {random.randint(1950, 1999)}){pieces[place][len(claim) :]}"
    return "".join(pieces)


def half_removed(answer: str) -> str | None:
    """The answer up to the middle of its claims."""
    pieces = sentences(answer)
    places = [index for index, sentence in enumerate(pieces) if is_claim(sentence)]
    return "".join(pieces[: places[len(places) // 2 - 1] + 1]).rstrip() if len(places) > 1 else None


def contradiction(answer: str, random: Random) -> str | None:
    """The answer, and then a denial of one of its sentences."""
    if not (stated := claims(answer)):
        return None
    claim = random.choice(stated)
    return f"{answer.rstrip()}\n\n{DENIALS.get(_script(answer), DENIAL)}{claim}"


def _script(text: str) -> str:
    """The script of most of its letters, as the first word of their Unicode names. Any kana makes it Japanese."""
    scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha())
    return "HIRAGANA" if scripts["HIRAGANA"] else max(scripts, key=scripts.__getitem__, default="")
