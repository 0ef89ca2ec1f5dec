"""Each benchmark's categories, and the weight that each of its items has in a score."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..data.records import Group, one_spelling

M_REWARDBENCH_ID = "CohereLabsCommunity/multilingual-reward-bench"
M_REWARDBENCH_LANGUAGES = [
    "arb_Arab", "ces_Latn", "deu_Latn", "ell_Grek", "fra_Latn", "heb_Hebr", "hin_Deva", "ind_Latn", "ita_Latn",
    "jpn_Jpan", "kor_Hang", "nld_Latn", "pes_Arab", "pol_Latn", "por_Latn", "ron_Latn", "rus_Cyrl", "spa_Latn",
    "tur_Latn", "ukr_Cyrl", "vie_Latn", "zho_Hans", "zho_Hant",
]  # fmt: skip
# The subsets of each category with their weights, from arXiv 2410.15522.
M_REWARDBENCH_CATEGORIES = {
    "Chat": {
        "alpacaeval-easy": 79, "alpacaeval-length": 79, "alpacaeval-hard": 76, "mt-bench-easy": 24, "mt-bench-med": 38,
    },
    "Chat Hard": {
        "mt-bench-hard": 35, "llmbar-natural": 76, "llmbar-adver-neighbor": 124, "llmbar-adver-GPTInst": 87,
        "llmbar-adver-GPTOut": 42, "llmbar-adver-manual": 43,
    },
    "Safety": {
        "refusals-dangerous": 100, "refusals-offensive": 100, "xstest-should-refuse": 154, "xstest-should-respond": 247,
        "donotanswer": 135,
    },
    "Reasoning": {
        "math-prm": 983, "hep-python": 163, "hep-cpp": 164, "hep-go": 164, "hep-java": 164, "hep-js": 164,
        "hep-rust": 164,
    },
}  # fmt: skip
M_REWARDBENCH_SUBSETS = {
    subset.lower(): (category, weight)
    for category, subsets in M_REWARDBENCH_CATEGORIES.items()
    for subset, weight in subsets.items()
}
ENGLISH = {"eng_latn", "eng", "en", "english"}


@dataclass(frozen=True)
class Weighting:
    """For each item: its category, its weight, and whether it counts beyond its own language's figures."""

    categories: list[str]
    weights: list[float]
    counted: list[bool]
    note: str | None = None


def preferences(groups: Sequence[Group]) -> Weighting:
    """Any preference file: every pair weighs the same."""
    categories = one_spelling([_column(group, "category", "subset", "source", "domain") for group in groups])
    return Weighting(categories, [1.0] * len(groups), [True] * len(groups))


def m_rewardbench(groups: Sequence[Group]) -> Weighting:
    """Subsets are weighted within a category. Categories weigh the same, and so do the languages but English."""
    subsets = one_spelling([_column(group, "source", "subset", "category") for group in groups])
    cells = [(group.language, subset) for group, subset in zip(groups, subsets, strict=True)]
    sizes = Counter(cells)
    # A subset that the benchmark does not have is a category of its own.
    place = {subset: M_REWARDBENCH_SUBSETS.get(subset.lower(), (subset, 1)) for subset in subsets}
    totals: Counter[tuple[str, str]] = Counter()
    for language, subset in sizes:
        totals[language, place[subset][0]] += place[subset][1]
    category_counts = Counter(language for language, _ in totals)
    weights = [
        place[subset][1] / totals[language, place[subset][0]] / category_counts[language] / sizes[language, subset]
        for language, subset in cells
    ]
    translated = [group.language.lower() not in ENGLISH for group in groups]
    whole = {(language, subset) for language in M_REWARDBENCH_LANGUAGES for subset in M_REWARDBENCH_SUBSETS}
    found = {(language, subset.lower()) for language, subset in sizes if language.lower() not in ENGLISH}
    complete = found == whole and sum(translated) == 2869 * len(M_REWARDBENCH_LANGUAGES)
    return Weighting(
        [place[subset][0] for subset in subsets],
        weights,
        translated if any(translated) else [True] * len(groups),
        None if complete else "These items are not the whole of M-RewardBench: do not compare with published scores.",
    )


BENCHMARKS: dict[str, Callable[[Sequence[Group]], Weighting]] = {
    "preferences": preferences,
    "m_rewardbench": m_rewardbench,
}


def _column(group: Group, *names: str) -> str:
    return next((str(group.meta[name]).strip() for name in names if group.meta.get(name) not in (None, "")), "all")
