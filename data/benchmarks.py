"""The keys that name a benchmark and its rows, and where the hub keeps each."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import model_validator

from ..core import shorthands
from ..core.config import Config
from ..core.errors import InvalidKeyError
from ..core.user_code import CODE, Target
from .readers.rows import card_configs
from .sources import DataConfig, Names

BenchmarkName = Literal["preferences", "m_rewardbench", "rewardbench", "rewardbench2", "rm_bench", "judgebench"]
BENCHMARK_NAMES = get_args(BenchmarkName)
HUB: dict[str, dict[str, str]] = {
    "m_rewardbench": {"path": "CohereLabsCommunity/multilingual-reward-bench", "split": "test"},
    "rewardbench": {"path": "allenai/reward-bench", "split": "filtered"},
    "rewardbench2": {"path": "allenai/reward-bench-2", "split": "test"},
    "rm_bench": {"path": "THU-KEG/RM-Bench"},
    "judgebench": {"path": "ScalerLab/JudgeBench", "split": "gpt"},
}
M_REWARDBENCH_LANGUAGES = [
    "arb_Arab", "ces_Latn", "deu_Latn", "ell_Grek", "fra_Latn", "heb_Hebr", "hin_Deva", "ind_Latn", "ita_Latn",
    "jpn_Jpan", "kor_Hang", "nld_Latn", "pes_Arab", "pol_Latn", "por_Latn", "ron_Latn", "rus_Cyrl", "spa_Latn",
    "tur_Latn", "ukr_Cyrl", "vie_Latn", "zho_Hans", "zho_Hant",
]  # fmt: skip
TRANSLATION = "translation"


class BenchmarkConfig(Config):
    benchmark: BenchmarkName = "preferences"
    """The scoring rule: m_rewardbench, rewardbench, rewardbench2, rm_bench, judgebench, or every pair alike."""
    data: DataConfig
    """Its rows; by default the benchmark's own, from the hub."""
    group_by: Names = []
    """Columns of the data, for each value of which there is an accuracy."""

    grader: Annotated[Target | None, CODE] = None
    """Your own rule, as FILE.py:NAME. NAME(chosen, rejected, meta) gets two lists of scores, and returns 0 to 1."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.grader and self.benchmark != "preferences":
            raise InvalidKeyError(
                f"takes the place of a benchmark's rule, so unset benchmark={self.benchmark}", key="grader"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _hub_data(cls, keys: Any) -> Any:
        """Fill in `data` with the benchmark's place on the hub, its split, and for M-RewardBench its languages."""
        if not isinstance(keys, dict) or not (hub := HUB.get(str(keys.get("benchmark")))):
            return keys
        data = shorthands.expanded(keys).get("data") or {}
        if not isinstance(data, dict) or "sources" in data:
            return keys
        if (source := hub | data)["path"] == hub["path"]:
            configs = M_REWARDBENCH_LANGUAGES
        elif not (configs := card_configs(str(source["path"]))):
            return keys
        # What is left is the hub's data set, or a copy in its layout.
        if keys["benchmark"] != "m_rewardbench":
            return keys | {"data": source}
        if "config" in data or len(configs) < 2:
            return keys | {"data": source if source["path"] == hub["path"] else data}
        return keys | {"data": [source | {"config": name} for name in configs]}

    def companions(self) -> DataConfig | None:
        """English and the translation task, which are read beside the hub's 23 languages."""
        hub, sources = HUB["m_rewardbench"], self.data.sources
        whole = [(hub["path"], code) for code in M_REWARDBENCH_LANGUAGES]
        if self.benchmark != "m_rewardbench" or [(source.path, source.config) for source in sources] != whole:
            return None
        parts = [HUB["rewardbench"], hub | {"config": TRANSLATION, "revision": sources[0].revision}]
        return DataConfig.model_validate([part | sources[0].model_dump(include={"limit", "sample"}) for part in parts])
