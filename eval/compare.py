"""The `compare` job: policies against a baseline, by reference answers or by a reward."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ..core import ranks
from ..core.config import Fingerprint, PaidJobConfig
from ..core.errors import RunError, UserError
from ..core.files import file_fingerprint, write_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..core.store import Lazy, subset
from ..data.records import Group, Sample, clusters, final_answer
from ..data.sources import DataConfig
from ..data.text.style_features import style_features
from ..llm.background import in_order, together
from ..llm.judges import Judge, JudgeConfig
from ..llm.policies import Policy, PolicyConfig, check_distinct
from ..llm.spending import tokens_of
from ..llm.verdicts import answer_all, last_verdict
from ..models.chat.template import ChatConfig
from ..models.sampling.generation import SamplingConfig
from ..rewards.interface import Scorer
from ..rewards.longreward.retrieval import Retriever, RetrieverConfig
from ..rewards.longreward.reward import NO_STATEMENT, LongReward, LongRewardConfig, Weights
from ..rewards.registry import RewardConfig
from .comparing.comparison import BASELINE, BESIDE_BASELINE, summarise, verdicts
from .comparing.long_tasks import CHAT, GROUP_OF, Task, read_examples
from .comparing.overlap import f1, rouge_l
from .comparing.seen_prompts import seen_by

log = logging.getLogger(__name__)

FACTS_ONLY = Weights(helpfulness=0, logicality=0, completeness=0)
Responses = dict[str, Sequence[list[Sample]]]  # By policy, and then by prompt.


class GreedySampling(SamplingConfig):
    temperature: float = Field(default=0, ge=0)
    """0 is greedy."""


class CompareConfig(ChatConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    data: DataConfig
    """LongBench or LongBench-Chat files, or any rows with a reference in `answer` or `answers`; with `reward`, any."""
    model: PolicyConfig
    """The baseline: a model, a file of its answers, or with model.url its name at a server."""
    policies: Annotated[dict[str, PolicyConfig], BESIDE_BASELINE] = {}
    """Those to compare with it, as policies.NAME=, each given as `model` is."""
    judge: JudgeConfig | None = None
    """Rates the answers and checks their facts. Without one there are F1, ROUGE-L and length."""
    reward: RewardConfig | None = None
    """Scores the answers, and decides the win rates in place of the ratings or F1."""
    facts: bool = True
    """Have the judge measure the share of each answer's facts that the document supports."""
    retriever: RetrieverConfig = RetrieverConfig()
    tasks: list[str] | None = None
    """Use only the rows whose `dataset` is one of these, or `longbench_chat`."""
    few_shots: Annotated[str | None, Fingerprint(file_fingerprint)] = None
    """LongBench-Chat's few_shots.json, whose graded examples the judge sees."""
    sampling: GreedySampling = GreedySampling()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default each policy's window."""

    def identity(self) -> dict[str, Any]:
        unused = {} if self.judge and self.facts else {"retriever": None}
        return PaidJobConfig.identity(self.model_copy(update=unused))


class _Plan:
    """The prompts, the policies, and what the judge is asked about their answers."""

    def __init__(self, config: CompareConfig) -> None:
        self._config, rows = config, config.data.read()
        examples = read_examples(config.few_shots) if config.few_shots else ()
        tasks = [Task.of(row, examples, bool(config.judge or not config.reward)) for row in rows]
        if absent := set(config.tasks or ()) - {task.name for task in tasks}:
            raise UserError(f"`data` has no rows of {', '.join(sorted(absent))}", key="tasks")
        kept = [index for index, task in enumerate(tasks) if not config.tasks or task.name in config.tasks]
        self.rows, self.prompts, self.tasks = len(rows), subset(rows, kept), [tasks[index] for index in kept]
        self.limited = len(kept) < len(rows) or any(source.limit for source in config.data.sources)
        by_key = {"model": config.model} | {f"policies.{name}": own for name, own in config.policies.items()}
        check_distinct(by_key)
        self.policies = {
            name: Policy(key, own, config.sampling, config, config.max_length, config.seed)
            for name, (key, own) in zip([BASELINE, *config.policies], by_key.items(), strict=True)
        }

    def matches(self, responses: Responses) -> tuple[list[tuple[int, list[str]]], Sequence[Group]]:
        """For each prompt and policy: the row with the two names, and a group of its answers and the baseline's."""
        sides = [[name, BASELINE] for name in self._config.policies] or [[BASELINE]]
        places = [
            (row, names)
            for row in range(len(self.prompts))
            for names in ([name for name in both if _answers(responses[name][row])] for both in sides)
            if names
        ]

        def group(place: tuple[int, list[str]]) -> Group:
            row, names = place
            texts = [sample.text for name in names for sample in _answers(responses[name][row])]
            return replace(self.prompts[row], responses=texts, strength=None)

        return places, Lazy(group, places)

    def leaks(self) -> list[str]:
        """Logged at once, so that the run can be stopped before it is paid for."""
        found = []
        for name, own in ({BASELINE: self._config.model} | self._config.policies).items():
            if own.model and not own.url and (seen := seen_by(own.model, self.prompts)):
                found.append(f"{name} has {seen} of these {len(self.prompts)} prompts in its training data")
                log.warning("%s. Compare on held-out ones.", found[-1])
        return found

    def note(self) -> str | None:
        names = {task.name for task in self.tasks}
        if not self._config.judge or not names & GROUP_OF.keys():
            return None
        if names != GROUP_OF.keys() or any(source.limit for source in self._config.data.sources):
            return "not comparable with LongReward's table, which has all rows of its 13 tasks and no others"
        return None if self._config.few_shots else f"{CHAT} was rated without the graded examples of `few_shots`"

    async def judged(self, responses: Responses, retriever: Retriever | None, judge: Judge, index: int) -> dict:
        """What the judge makes of each distinct answer to one prompt, by its text."""
        task = self.tasks[index]
        texts = list(dict.fromkeys(_text(s) for own in responses.values() for s in own[index] if not s.error))
        parts = [together(_rating(judge, task, text) for text in texts)]
        if retriever:
            parts.append(self._facts(judge, retriever, self.prompts[index], task, texts))
        found = zip(texts, *await together(parts), strict=True)
        return {text: {key: value for part in own for key, value in part.items()} for text, *own in found}

    async def _facts(self, judge: Judge, retriever: Retriever, row: Group, task: Task, texts: list[str]) -> list[dict]:
        assert self._config.judge is not None
        row = row if row.document_and_query() else row.with_document(row.prompt[-1]["content"], task.query)
        reward = LongReward(LongRewardConfig(judge=self._config.judge, weights=FACTS_ONLY), judge, retriever)
        (scores,) = await reward.score_prompt([replace(row, responses=texts)])
        return [
            {"supported": None, "statements": None, "facts_error": score.error}
            if score.error not in (None, NO_STATEMENT)
            else {
                "supported": None if score.value is None else 10 * score.value,
                "statements": len(score.detail["statements"]),
            }
            for score in scores
        ]


def compare(config: CompareConfig, run: RunFolder) -> dict[str, Any]:
    plan = _Plan(config)
    if config.judge:
        config.judge.check("judge")
        if config.facts:
            config.retriever.check("retriever", len(plan.prompts))
    if config.reward:
        config.reward.check(plan.prompts)
    for policy in plan.policies.values():
        policy.check(plan.prompts, plan.limited)
    warnings = plan.leaks() if ranks.is_first() else []
    # Sampling comes first, so that a policy and the judge are never in memory together.
    responses = {name: policy.respond(plan.prompts, run, f"sampling {name}") for name, policy in plan.policies.items()}
    everything, judge = range(len(plan.prompts)), partial(_stream, config, plan, responses, run)
    judged = config.judge and run.resumable("judging", everything, judge, lambda row: tokens_of(plan.prompts[row]))
    rewards = _rewards(Scorer(config.reward, run), plan, responses) if config.reward else {}
    items = [
        {"policy": name, "id": plan.prompts[index].id, "row": index, "task": task.name, "group": task.group}
        | {"language": plan.prompts[index].language}
        | _measures(sample, task)
        | (judged[index][_text(sample)] if judged else {})
        | rewards.get((index, name, place), {})
        for index, task in enumerate(plan.tasks)
        for name, own in responses.items()
        for place, sample in enumerate(_answers(own[index]))
    ]
    if judged and all(item["rating"] is None for item in items):
        run.forget("judging")
        raise RunError(f"no answer could be rated: {items[0]['error'] if items else 'there is none'}", key="judge")
    if not ranks.is_first():
        return {}
    write_jsonl(run.path / "items.jsonl", items)
    summary: dict[str, Any] = {"rows": plan.rows, "prompts": len(plan.prompts)}
    summary |= summarise(items, list(responses), plan.tasks, clusters(plan.prompts))
    note = "; ".join(filter(None, [*warnings, plan.note()]))
    return summary | {"findings": verdicts(summary["policies"], items)} | ({"note": note} if note else {})


def forecast(config: CompareConfig) -> dict[str, Any]:
    plan, responses, spent = _Plan(config), {}, {}
    for variant, (name, policy) in enumerate(plan.policies.items()):
        responses[name], own = policy.rehearse(plan.prompts, plan.limited, variant)
        spent |= own
    if config.judge:
        retriever = Retriever(config.retriever.for_rehearsal()) if config.facts else None
        spent["judge"] = config.judge.forecast(range(len(plan.prompts)), partial(plan.judged, responses, retriever))
    return spent | (config.reward.forecast(plan.matches(responses)[1]) if config.reward else {})


def _rewards(scorer: Scorer, plan: _Plan, responses: Responses) -> dict[tuple[int, str, int], dict[str, Any]]:
    """By row, policy and sample. A policy meets the baseline alone, since a reward may compare what it is shown."""
    places, groups = plan.matches(responses)
    scored: dict[tuple[int, str, int], list[Any]] = {}
    for (row, names), scores in zip(places, scorer.score_all(groups), strict=True):
        keys = [(row, name, place) for name in names for place in range(len(_answers(responses[name][row])))]
        theirs = [s.value for key, s in zip(keys, scores, strict=True) if key[1] == BASELINE and s.value is not None]
        for key, score in zip(keys, scores, strict=True):
            scored.setdefault(key, []).append((score, fmean(theirs) if theirs else None))

    def measures(name: str, each: list[Any]) -> dict[str, Any]:
        values, (first, baseline) = [score.value for score, _ in each if score.value is not None], each[0]
        found = {"reward": fmean(values) if values else None, "reward_error": None if values else first.error}
        known = values and baseline is not None and name != BASELINE
        return found | {"reward_margin": first.value - baseline if known else None, "reward_truncated": first.truncated}

    return {key: measures(key[1], each) for key, each in scored.items()}


def _stream(
    config: CompareConfig, plan: _Plan, responses: Responses, run: RunFolder, indices: Sequence[int]
) -> Iterator[list[Any]]:
    assert config.judge is not None
    judge, retriever = config.judge.load("judge"), Retriever(config.retriever, "retriever") if config.facts else None
    judged = in_order(partial(plan.judged, responses, retriever, judge), indices, config.judge.window)
    return ([own] for own in judge.while_answering(judged, lambda own: [one["error"] for one in own.values()], run))


async def _rating(judge: Judge, task: Task, text: str) -> dict[str, Any]:
    """From 0 to 100, against the reference that it does best on."""
    answers = await answer_all(judge, [task.question(text, reference) for reference in task.references], last_verdict)
    if error := next((answer.error for answer in answers if answer.error), None):
        return {"rating": None, "error": error}
    best = max(answers, key=lambda answer: answer.value)
    return {"rating": task.rubric.percent(best.value), "error": None, "analysis": best.reply.text}


def _answers(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.error]


def _text(sample: Sample) -> str:
    return final_answer(sample.text)


def _measures(sample: Sample, task: Task) -> dict[str, Any]:
    text = _text(sample)
    return {
        "response": sample.text,
        "finished": sample.finished,
        "prompt_truncated": sample.truncated,
        "f1": max((f1(text, reference) for reference in task.references), default=None),
        "rouge_l": max((rouge_l(text, reference) for reference in task.references), default=None),
    } | style_features(text)


JOB = Job("compare", CompareConfig, compare, forecast=forecast)
