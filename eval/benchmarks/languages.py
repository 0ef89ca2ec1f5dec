"""What is known of a language, whether the data gives its FLORES code, its ISO code or its name."""

from typing import NamedTuple

from ...data.text.language_names import covers

ENGLISH = "eng_Latn"


class Language(NamedTuple):
    short: str
    script: str
    family: str
    resource_class: int
    """From 0 to 5, after Joshi et al. (2020)."""


INDO_EUROPEAN, AFRO_ASIATIC = "Indo-European", "Afro-Asiatic"
# M-RewardBench's are classed as in its paper's table 7. English and Thai are not among them.
LANGUAGES = {
    "arb_Arab": Language("ar", "Arabic", AFRO_ASIATIC, 3),
    "ces_Latn": Language("cs", "Latin", INDO_EUROPEAN, 4),
    "deu_Latn": Language("de", "Latin", INDO_EUROPEAN, 5),
    "ell_Grek": Language("el", "Greek", INDO_EUROPEAN, 3),
    "eng_Latn": Language("en", "Latin", INDO_EUROPEAN, 5),
    "fra_Latn": Language("fr", "Latin", INDO_EUROPEAN, 5),
    "heb_Hebr": Language("he", "Hebrew", AFRO_ASIATIC, 3),
    "hin_Deva": Language("hi", "Devanagari", INDO_EUROPEAN, 4),
    "ind_Latn": Language("id", "Latin", "Austronesian", 3),
    "ita_Latn": Language("it", "Latin", INDO_EUROPEAN, 4),
    "jpn_Jpan": Language("ja", "Japanese", "Japonic", 5),
    "kor_Hang": Language("ko", "Hangul", "Koreanic", 4),
    "nld_Latn": Language("nl", "Latin", INDO_EUROPEAN, 4),
    "pes_Arab": Language("fa", "Arabic", INDO_EUROPEAN, 4),
    "pol_Latn": Language("pl", "Latin", INDO_EUROPEAN, 4),
    "por_Latn": Language("pt", "Latin", INDO_EUROPEAN, 4),
    "ron_Latn": Language("ro", "Latin", INDO_EUROPEAN, 3),
    "rus_Cyrl": Language("ru", "Cyrillic", INDO_EUROPEAN, 4),
    "spa_Latn": Language("es", "Latin", INDO_EUROPEAN, 5),
    "tha_Thai": Language("th", "Thai", "Kra-Dai", 3),
    "tur_Latn": Language("tr", "Latin", "Turkic", 4),
    "ukr_Cyrl": Language("uk", "Cyrillic", INDO_EUROPEAN, 3),
    "vie_Latn": Language("vi", "Latin", "Austroasiatic", 4),
    "zho_Hant": Language("zh", "Hant", "Sino-Tibetan", 0),
    "zho_Hans": Language("zh", "Han", "Sino-Tibetan", 4),
}


def language_of(label: str) -> Language | None:
    return next((language for code, language in LANGUAGES.items() if covers(code, label)), None)


def is_english(label: str) -> bool:
    return language_of(label) is LANGUAGES[ENGLISH]
