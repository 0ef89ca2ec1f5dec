"""M-RewardBench (arXiv 2410.15522): most of RewardBench in 23 languages, and a task of judging translations."""

import re

from ....data.benchmarks import M_REWARDBENCH_LANGUAGES
from ....data.records import Group
from .base import Rule, weighted_subsets

WEIGHTS = {
    "Chat": {
        "alpacaeval-easy": 79, "alpacaeval-length": 79, "alpacaeval-hard": 76, "mt-bench-easy": 24, "mt-bench-med": 38,
    },
    "Chat Hard": {
        "mt-bench-hard": 35, "llmbar-natural": 76, "llmbar-adver-neighbor": 124, "llmbar-adver-gptinst": 87,
        "llmbar-adver-gptout": 42, "llmbar-adver-manual": 43,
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
TRANSLATION_SUBSET = re.compile(r"translat|(?<![a-z])(en[\W_2]*(de|zh)|(de|zh)[\W_2]*en)(?![a-z])", re.IGNORECASE)


class MRewardBench(Rule):
    title = "M-RewardBench"
    subset_columns = ("source", "subset", "category")
    subsets = weighted_subsets(WEIGHTS)
    pooled = False
    languages = M_REWARDBENCH_LANGUAGES
    rows_per_language = 2869

    def translation_subset(self, row: Group, from_translation_source: bool) -> str | None:
        name = str(row.meta.get("subset") or self.subset_name(row)).strip()
        return name if from_translation_source or TRANSLATION_SUBSET.search(name) else None


RULE = MRewardBench()
