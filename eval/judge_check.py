"""The `judge_check` job: how often a judge's dimensions notice faults that were planted in answers."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from random import Random
from typing import Annotated, Any, TypedDict

from pydantic import Discriminator, Field, model_validator

from ..core.config import Config, PaidJobConfig, QuantizationConfig
from ..core.context import current_context
from ..core.errors import InvalidKeyError, UserError
from ..core.files import write_jsonl
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..data.records import Group
from ..data.sources import DataConfig
from ..data.turns import Response, as_text
from ..models.sampling.generation import derived_seed
from ..rewards.interface import RewardKind, Score, Scorer, moved_key, reward_at
from ..rewards.kinds.grounded import GroundedRewardConfig
from ..rewards.longreward.reward import DIMENSIONS, LongRewardConfig
from ..stats.intervals import mean, rate
from ..stats.wording import listed
from . import faults
from .faults import FAULTS
from .summaries import FaultFigures, JudgeCheckSummary, TriedReward, Variant

MAIN = "reward"


class Outcome(TypedDict):
    """What the judge made of an answer with a planted fault."""

    dimension: str
    """The one that should notice the fault."""
    noticed: bool | None
    drops: dict[str, float | None]
    """The good answer's score less the faulty one's, by dimension and as `reward`."""
    error: str | None
    judged: dict[str, Any]


class Item(Outcome):
    """A line of items.jsonl."""

    variant: str
    id: int | str
    language: str
    document: str
    fault: str
    answer: Response
    faulty_answer: Response


Checked = Annotated[LongRewardConfig | GroundedRewardConfig, Discriminator("kind")]


class JudgeCheckConfig(QuantizationConfig, PaidJobConfig):
    data: DataConfig
    """Rows with `context`, `query` and a good `answer`, such as a `questions` run."""
    reward: Checked
    """LongReward, set as it will be for `pairs`, or `grounded`."""
    variants: dict[str, Checked] = {}
    """Others to try beside it, each by the keys in which it differs, as in variants.fast.mode=fast."""
    prompts: int = Field(default=50, ge=1)
    """How many of the rows are drawn."""

    @model_validator(mode="before")
    @classmethod
    def _whole_variants(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or not isinstance(reward := keys.get("reward"), dict | Config):
            return keys
        reward = reward.model_dump() if isinstance(reward, Config) else {"kind": "longreward"} | reward
        if not isinstance(variants := keys.get("variants", {}), dict):
            return keys
        if MAIN in variants:
            raise InvalidKeyError(f"none may be named {MAIN}", key="variants")
        return keys | {"reward": reward, "variants": {name: _changed(reward, its) for name, its in variants.items()}}

    def by_key(self) -> dict[str, tuple[str, LongRewardConfig | GroundedRewardConfig]]:
        """The name and the config of the reward and of each variant, by its key."""
        return {MAIN: (MAIN, self.reward)} | {f"variants.{name}": (name, its) for name, its in self.variants.items()}


def _changed(keys: Any, changes: Any) -> Any:
    """The keys with these changes at any depth. A reward of another kind keeps only the retriever."""
    if not (isinstance(keys, dict) and isinstance(changes, dict)):
        return changes
    if changes.get("kind", keys.get("kind")) != keys.get("kind"):
        keys = {"retriever": keys.get("retriever", {})}
    return keys | {name: _changed(keys.get(name), value) for name, value in changes.items()}


def judge_check(config: JudgeCheckConfig, run: RunFolder) -> JudgeCheckSummary:
    rows = config.data.read()
    planted = {key: _plant(rows, config, reward) for key, (_, reward) in config.by_key().items()}
    for key, (_, reward) in config.by_key().items():
        with reward_at(key):
            reward.check(planted[key][0])
    items: list[Item] = []
    tried: dict[str, TriedReward] = {}
    for key, (name, reward) in config.by_key().items():
        groups, faults_of = planted[key]
        with reward_at(key):
            results = Scorer(reward, run).score_all(groups, "scoring" if key == MAIN else f"scoring {name}")
        current_context().engines.end()  # The next may need its judge's GPUs.
        its_items = list(_items(name, groups, faults_of, results))
        items += its_items
        tried[name] = {
            "failures": sum(item["error"] is not None for item in its_items),
            "scored_truncated": sum(score.truncated for scores in results for score in scores),
            "faults": {fault: _summarise(fault, its_items, len(groups)) for fault in _judged(reward)},
        }
    write_jsonl(run.path / "items.jsonl", items)
    main = tried[MAIN]
    summary: JudgeCheckSummary = {"rows": len(rows), "prompts": len(planted[MAIN][0]), **main, "findings": []}
    if not config.variants:
        return {**summary, "findings": _verdicts(main["faults"])}
    variants: dict[str, Variant] = {
        name: {**tried[name], "cost": _cost(reward, planted[key][0])} for key, (name, reward) in config.by_key().items()
    }
    return {**summary, "variants": variants, "findings": [_beside_its_cost(*named) for named in variants.items()]}


def _items(
    variant: str, groups: list[Group], faults_of: list[list[str]], results: Sequence[list[Score]]
) -> Iterator[Item]:
    for group, names, (good, *faulty) in zip(groups, faults_of, results, strict=True):
        for fault, text, score in zip(names, group.responses[1:], faulty, strict=True):
            yield {
                "variant": variant,
                "id": group.id,
                "language": group.language,
                "document": group.document_key(),
                "fault": fault,
                "answer": group.responses[0],
                "faulty_answer": text,
                **_outcome(FAULTS[fault], good, score),
            }


def _cost(reward: RewardKind, groups: list[Group]) -> dict[str, float]:
    """What a dry run foresees for each answer. What was paid would flatter one that found another's replies cached."""
    answers, spent = sum(len(group.responses) for group in groups), reward.forecast(groups).get("reward.judge", {})
    return {"calls": 0.0} | {name: (figure["value"] or 0) / answers for name, figure in spent.items()}


def forecast(config: JudgeCheckConfig) -> dict[str, Any]:
    rows, spent = config.data.read(), {}
    for key, (_, reward) in config.by_key().items():
        spent |= {moved_key(llm, key): its for llm, its in reward.forecast(_plant(rows, config, reward)[0]).items()}
    return spent


def findings(summary: JudgeCheckSummary) -> Findings:
    for fault, figures in summary["faults"].items():
        yield f"{fault}: {FAULTS[fault]} fell", figures["noticed"]
        yield f"{fault}: {FAULTS[fault]} rose", figures["reversed"]


def caveats(summary: JudgeCheckSummary) -> Iterator[tuple[int, str]]:
    for fault, figures in summary["faults"].items():
        yield figures["no_place"], f"answers had no place for {fault}"


def _seen_and_unseen(by_fault: dict[str, FaultFigures]) -> tuple[list[str], list[str]]:
    """The faults whose dimension clearly falls more often than it rises, and the others that could be measured."""
    seen, unseen = [], []
    for fault, figures in by_fault.items():
        least_noticed, most_reversed = figures["noticed"]["low"], figures["reversed"]["high"]
        if least_noticed is not None and most_reversed is not None:
            (seen if least_noticed > most_reversed else unseen).append(fault)
    return seen, unseen


def _verdicts(by_fault: dict[str, FaultFigures]) -> list[str]:
    seen, unseen = _seen_and_unseen(by_fault)
    lines = [f"The judge's score clearly falls more often than it rises for {listed(seen)}."] if seen else []
    return lines + ([f"These answers do not show that the judge notices {listed(unseen)}."] if unseen else [])


def _beside_its_cost(name: str, variant: Variant) -> str:
    seen, unseen = _seen_and_unseen(variant["faults"])
    said = f"clearly notices {listed(seen)}" if seen else "clearly notices no fault"
    missed = f", but not {listed(unseen)}," if seen and unseen else ""
    calls = variant["cost"]["calls"]
    cost = f"for about {calls:.1f} calls of a judge an answer" if calls else "without a judge"
    return f"{name} {said}{missed} {cost}."


def _judged(reward: LongRewardConfig | GroundedRewardConfig) -> list[str]:
    """The faults whose dimension has a weight in the reward."""
    weights = reward.weights.model_dump() if isinstance(reward, LongRewardConfig) else {"faithfulness": 1}
    return [fault for fault, dimension in FAULTS.items() if weights.get(dimension)]


def _plant(
    rows: Sequence[Group], config: JudgeCheckConfig, reward: LongRewardConfig | GroundedRewardConfig
) -> tuple[list[Group], list[list[str]]]:
    """Draw rows and plant faults. Each group has the good answer and then the faulty ones, whose faults are listed."""
    for row in rows:
        if not (row.document_and_query() and row.responses):
            raise UserError(
                f"row {row.id} needs `context`, `query` and `answer`. `prefloop questions` writes them", key="data"
            )
    places = nsmallest(config.prompts, range(len(rows)), key=lambda place: derived_seed(config.seed, "draw", place))
    drawn = [rows[place] for place in sorted(places)]
    answers = [(*(row.document_and_query() or ()), as_text(row.responses[0])) for row in drawn]
    groups, planted = [], []
    for row, (document, query, answer) in zip(drawn, answers, strict=True):
        random = Random(derived_seed(config.seed, query, answer))
        others = [text for source, asked, text in answers if source != document and asked != query and text != answer]
        versions = {
            "changed_fact": faults.changed_fact(answer, document, random),
            "invented_source": faults.invented_source(answer, document, random),
            "half_removed": faults.half_removed(answer),
            "contradiction": faults.contradiction(answer, random),
            "off_topic": random.choice(others or [faults.OFF_TOPIC]),
        }
        versions = {fault: text for fault in _judged(reward) if (text := versions[fault])}
        groups.append(row.with_responses([answer, *versions.values()]))
        planted.append(list(versions))
    return groups, planted


def _outcome(dimension: str, good: Score, faulty: Score) -> Outcome:
    before, after = (_dimensions(score) | {"reward": score.value} for score in (good, faulty))
    drops = {name: _minus(before[name], after[name]) for name in before}
    drop = drops[dimension]
    return {
        "dimension": dimension,
        "noticed": None if drop is None else drop > 0,
        "drops": drops,
        "error": good.error or faulty.error,
        "judged": faulty.detail,
    }


def _dimensions(score: Score) -> dict[str, float | None]:
    """`grounded` has only faithfulness, and gives it from 0 to 1."""
    grounded = dict.fromkeys(DIMENSIONS) | {"faithfulness": score.value and 10 * score.value}
    return score.detail.get("dimensions", grounded)


def _minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def _summarise(fault: str, items: list[Item], prompts: int) -> FaultFigures:
    items = [item for item in items if item["fault"] == fault]
    drops, documents = _known_drops(items, FAULTS[fault])
    reward_drops, reward_documents = _known_drops(items, "reward")
    return {
        "no_place": prompts - len(items),
        "unjudged": len(items) - len(drops),
        "noticed": rate([drop > 0 for drop in drops], documents),
        "reversed": rate([drop < 0 for drop in drops], documents),
        "reward_fell": rate([drop > 0 for drop in reward_drops], reward_documents),
        "drop": {dimension: mean(*_known_drops(items, dimension)) for dimension in DIMENSIONS},
    }


def _known_drops(items: list[Item], name: str) -> tuple[list[float], list[str]]:
    """The drops in one score that could be measured, and their documents, which are their clusters."""
    known = [(drop, item["document"]) for item in items if (drop := item["drops"][name]) is not None]
    return [drop for drop, _ in known], [document for _, document in known]


INTRODUCTION = (
    "Each fault is planted in a good answer. It is noticed when its dimension scores strictly lower than before, "
    "and reversed when it scores higher. A judge that only adds noise does the one as often as the other."
)
JOB = Job(
    "judge_check",
    JudgeCheckConfig,
    judge_check,
    findings,
    forecast=forecast,
    introduction=INTRODUCTION,
    caveats=caveats,
)
