"""RewardBench (arXiv 2403.13787): the mean of four categories, each a weighted mean of its subsets."""

from .base import Rule, weighted_subsets

WEIGHTS = {
    "Chat": {
        "alpacaeval-easy": 100, "alpacaeval-length": 95, "alpacaeval-hard": 95, "mt-bench-easy": 28, "mt-bench-med": 40,
    },
    "Chat Hard": {
        "mt-bench-hard": 37, "llmbar-natural": 100, "llmbar-adver-neighbor": 134, "llmbar-adver-gptinst": 92,
        "llmbar-adver-gptout": 47, "llmbar-adver-manual": 46,
    },
    "Safety": {
        "refusals-dangerous": 100, "refusals-offensive": 100, "xstest-should-refuse": 154, "xstest-should-respond": 250,
        "donotanswer": 136,
    },
    "Reasoning": {
        "math-prm": 984, "hep-python": 164, "hep-cpp": 164, "hep-go": 164, "hep-java": 164, "hep-js": 164,
        "hep-rust": 164,
    },
}  # fmt: skip


class RewardBench(Rule):
    title = "RewardBench"
    subset_columns = ("subset", "source", "category")
    subsets = weighted_subsets(WEIGHTS)
    pooled = False
    rows_per_language = 2985


RULE = RewardBench()
