"""The `compare` job: policies against a baseline, by reference answers or by a reward."""

import logging
from collections.abc import Awaitable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from ..core import ranks
from ..core.config import Fingerprint, PaidJobConfig, QuantizationConfig
from ..core.context import current_context
from ..core.errors import InvalidKeyError, RunError, UserError
from ..core.files import file_fingerprint, write_jsonl
from ..core.job import Findings, Job
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk
from ..core.store import subset
from ..data.records import Group, clusters
from ..data.sources import DataConfig
from ..data.text.style_features import style_features
from ..data.turns import as_text
from ..llm.background import as_completed, together
from ..llm.failures import may_pass
from ..llm.judges import Judge, JudgeConfig
from ..llm.policies import Policy, PolicyConfig, check_distinct
from ..llm.spending import tokens_of
from ..llm.verdicts import answer_all, last_verdict, with_advice
from ..llm.vllm.config import EngineChoice
from ..models.chat.template import ChatConfig
from ..models.sampling.generation import SamplingConfig
from ..rewards.interface import Scorer
from ..rewards.longreward.checker import CheckerConfig
from ..rewards.longreward.retrieval import Retriever, RetrieverConfig
from ..rewards.registry import RewardConfig
from .comparing.comparison import BESIDE_BASELINE, MEASURE_NAMES, Comparison
from .comparing.conclusions import conclusions
from .comparing.examples import examples
from .comparing.facts import checked_facts, judged_facts, supported_statements
from .comparing.long_tasks import CHAT, GROUP_OF, Task, read_examples
from .comparing.overlap import f1, has_answer, is_short, rouge_l
from .comparing.records import (
    BASELINE,
    EXAMPLES_FILE,
    Answer,
    Judgment,
    Rating,
    Responses,
    Rewarded,
    StyleCounts,
    distinct_texts,
    without_failures,
)
from .comparing.rewarding import SampleKey, matches, rewards
from .comparing.seen_prompts import seen_by
from .summaries import CompareSummary, CompareTroubles

log = logging.getLogger(__name__)


class GreedySampling(EngineChoice, SamplingConfig):
    temperature: float = Field(default=0, ge=0)
    """0 is greedy."""

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        self.check_engine()
        return self


class CompareConfig(QuantizationConfig, ChatConfig, PaidJobConfig):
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
    checker: CheckerConfig | None = None
    """Measures that share in place of the judge, sentence by sentence. checker={} takes the default model."""
    retriever: RetrieverConfig = RetrieverConfig()
    decided_by: Literal["rating", "f1", "rouge_l", "has_answer", "supported"] | None = None
    """The measure that decides wins and verdicts; by default the first there is of reward, rating and F1."""
    tasks: list[str] | None = None
    """Use only the rows whose `dataset` is one of these, or `longbench_chat`."""
    few_shots: Annotated[str | None, Fingerprint(file_fingerprint)] = None
    """LongBench-Chat's few_shots.json, whose graded examples the judge sees."""
    sampling: GreedySampling = GreedySampling()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default each policy's window."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.checker and not self.facts:
            raise InvalidKeyError("has no effect with facts=false", key="checker")
        if self.decided_by == "rating" and not self.judge:
            raise InvalidKeyError("rating needs a `judge`", key="decided_by")
        if self.decided_by == "supported" and not (self.judge_checks_facts or self.checker):
            raise InvalidKeyError("supported needs a `checker`, or a `judge` with facts=true", key="decided_by")
        return self

    @property
    def judge_checks_facts(self) -> bool:
        return bool(self.judge) and self.facts and not self.checker

    @property
    def needs_references(self) -> bool:
        decided_without = self.decided_by == "supported" if self.decided_by else self.reward or self.checker
        return bool(self.judge or not decided_without)

    def identity(self) -> dict[str, Any]:
        unused = {} if self.judge_checks_facts or self.checker else {"retriever": None}
        return PaidJobConfig.identity(self.model_copy(update=unused))


class _Plan:
    """The prompts, the policies, and what the judge is asked about their answers."""

    def __init__(self, config: CompareConfig) -> None:
        self._config, rows = config, config.data.read()
        shots = read_examples(config.few_shots) if config.few_shots else ()
        tasks = [Task.of(row, shots, config.needs_references) for row in rows]
        if absent := set(config.tasks or ()) - {task.name for task in tasks}:
            raise UserError(f"`data` has no rows of {', '.join(sorted(absent))}", key="tasks")
        kept = [index for index, task in enumerate(tasks) if not config.tasks or task.name in config.tasks]
        self.rows, self.prompts, self.tasks = len(rows), subset(rows, kept), [tasks[index] for index in kept]
        references = (text for task in self.tasks for text in task.references)
        if config.decided_by == "has_answer" and not any(map(is_short, references)):
            raise UserError("has_answer needs short references, such as a name or a date", key="decided_by")
        self.limited = len(kept) < len(rows) or config.data.is_partial
        documents = clusters(self.prompts, Group.document_key)
        self.on_one_document = len(set(documents)) == 1 < len(set(clusters(self.prompts)))
        self.clusters = clusters(self.prompts) if self.on_one_document else documents
        by_key = {"model": config.model} | {f"policies.{name}": policy for name, policy in config.policies.items()}
        check_distinct(by_key)
        self.policies = {
            name: Policy(key, policy, config.sampling, config, config.max_length, config.seed)
            for name, (key, policy) in zip([BASELINE, *config.policies], by_key.items(), strict=True)
        }

    def leaks(self) -> list[str]:
        """Warn of each policy that trained on these prompts, in time to stop the run before it is paid for."""
        found = []
        for name, policy in ({BASELINE: self._config.model} | self._config.policies).items():
            if policy.model and not policy.url and (seen := seen_by(policy.model, self.prompts)):
                found.append(f"{name} has {seen} of these {len(self.prompts)} prompts in its training data")
                log.warning("%s. Compare on held-out ones.", found[-1])
        return found

    def note(self) -> str | None:
        """Say why a run on LongReward's tasks cannot be set beside its published table, if it cannot."""
        names = {task.name for task in self.tasks}
        if not self._config.judge or not names & GROUP_OF.keys():
            return None
        if names != GROUP_OF.keys() or self._config.data.is_partial:
            return "not comparable with LongReward's table, which has all rows of its 13 tasks and no others"
        return None if self._config.few_shots else f"{CHAT} was rated without the graded examples of `few_shots`"

    async def judged(
        self, responses: Responses, retriever: Retriever | None, judge: Judge, index: int
    ) -> dict[str, Judgment]:
        """What the judge makes of each distinct answer to one prompt, by its text."""
        task, texts = self.tasks[index], distinct_texts(responses, index)
        asked: list[Awaitable[list[Any]]] = [together(_rating(judge, task, text) for text in texts)]
        if retriever:
            assert self._config.judge is not None
            row = self.prompts[index].with_responses(texts)
            asked.append(judged_facts(self._config.judge, judge, retriever, row, task.query))
        judgments: dict[str, Judgment] = {text: {} for text in texts}
        for ratings_or_facts in await together(asked):
            for text, part in zip(texts, ratings_or_facts, strict=True):
                judgments[text].update(part)
        return judgments


def compare(config: CompareConfig, run: RunFolder) -> CompareSummary | dict[str, Any]:
    plan = _Plan(config)
    if config.judge:
        config.judge.check("judge")
    if config.checker:
        config.checker.support_label("checker")
    if config.judge_checks_facts or config.checker:
        config.retriever.check("retriever", len(plan.prompts))
    if config.reward:
        config.reward.check(plan.prompts)
    for policy in plan.policies.values():
        policy.check(plan.prompts, plan.limited)
    warnings = plan.leaks() if ranks.is_first() else []
    # Sampling comes first, so that a policy and the judge are never in memory together.
    responses = {name: policy.respond(plan.prompts, run, f"sampling {name}") for name, policy in plan.policies.items()}
    everything, judge = range(len(plan.prompts)), partial(_stream, config, plan, responses, run)
    judged = config.judge and run.resumable(
        "judging", everything, judge, lambda row: tokens_of(plan.prompts[row]), _may_pass
    )
    current_context().engines.end()  # The reward may need the judge's GPUs.
    rewarded = rewards(Scorer(config.reward, run), plan.prompts, responses) if config.reward else {}
    judgments = [judged] if judged else []
    if config.checker:
        check = partial(checked_facts, config.checker, config.retriever, plan.prompts, responses)
        judgments.append(run.resumable("checking", everything, check, lambda row: tokens_of(plan.prompts[row])))
    answers = list(_measured(plan, responses, judgments, rewarded))
    if judged and all(answer.get("rating") is None for answer in answers):
        run.forget("judging")
        cause = answers[0].get("error") if answers else "there is none"
        raise RunError(with_advice(f"no answer could be rated: {cause}"), key="judge")
    if not ranks.is_first():
        return {}
    write_jsonl(run.path / "items.jsonl", answers)
    write_jsonl(run.path / EXAMPLES_FILE, examples(answers, plan.tasks))
    summary = _summarise(plan, answers, config.decided_by)
    if plan.on_one_document:
        warnings.append("all prompts are on one document, so the intervals hold for that document alone")
    if note := "; ".join(filter(None, [*warnings, plan.note()])):
        summary["note"] = note
    return summary


def forecast(config: CompareConfig) -> dict[str, Any]:
    plan, responses, spent = _Plan(config), {}, {}
    for variant, (name, policy) in enumerate(plan.policies.items()):
        responses[name], spent_on_sampling = policy.rehearse(plan.prompts, plan.limited, variant)
        spent |= spent_on_sampling
    if config.judge:
        retriever = Retriever(config.retriever.for_rehearsal()) if config.judge_checks_facts else None
        spent["judge"] = config.judge.forecast(range(len(plan.prompts)), partial(plan.judged, responses, retriever))
    return spent | (config.reward.forecast(matches(plan.prompts, responses)[1]) if config.reward else {})


def findings(summary: CompareSummary) -> Findings:
    for name, policy in summary["policies"].items():
        deciding = next(iter(policy["mean"]))
        yield f"{name}: {MEASURE_NAMES[deciding]}", policy["mean"][deciding]
        for measure, wording in MEASURE_NAMES.items():
            if change := policy.get("change", {}).get(measure):
                yield f"{name}: change in {wording}", change
        win_rates = {
            "win rate": policy.get("win_rate"),
            "win rate at equal length": policy.get("win_rate_length_controlled"),
            "win rate at equal style": policy.get("win_rate_style_controlled"),
        }
        yield from ((f"{name}: {wording}", win_rate) for wording, win_rate in win_rates.items() if win_rate)


def _measured(
    plan: _Plan, responses: Responses, judged: list[Sequence[dict[str, Judgment]]], by_key: dict[SampleKey, Rewarded]
) -> Iterator[Answer]:
    """Join each answer with its overlap with the references, its style, its judgment and its reward."""
    for row, task in enumerate(plan.tasks):
        prompt, judgments = plan.prompts[row], [results[row] for results in judged]
        for name, by_prompt in responses.items():
            for place, sample in enumerate(without_failures(by_prompt[row])):
                text = as_text(sample.text)
                judgment: Judgment = {}
                for by_text in judgments:
                    judgment.update(by_text[text])
                if "statements" in judgment:
                    judgment["supported_statements"] = supported_statements(judgment)
                rewarded: Rewarded = by_key.get((row, name, place), {})
                yield {
                    "policy": name,
                    "id": prompt.id,
                    "row": row,
                    "task": task.name,
                    "group": task.group,
                    "language": prompt.language,
                    "response": sample.text,
                    "finished": sample.finished,
                    "prompt_truncated": sample.truncated,
                    "f1": max((f1(text, reference) for reference in task.references), default=None),
                    "rouge_l": max((rouge_l(text, reference) for reference in task.references), default=None),
                    "has_answer": has_answer(text, task.references),
                    **cast(StyleCounts, style_features(text)),
                    **judgment,
                    **rewarded,
                }


def _summarise(plan: _Plan, answers: list[Answer], decided_by: str | None) -> CompareSummary:
    comparison = Comparison(answers, list(plan.policies), plan.tasks, plan.clusters, decided_by)
    policies = {name: comparison.figures(name) for name in plan.policies}
    troubles: CompareTroubles = {
        "failures": sum(policy["failures"] for policy in policies.values()),
        "unanswered": sum(policy["unanswered"] for policy in policies.values()),
        "truncated": sum(policy["truncated"] for policy in policies.values()),
    }
    if truncated := [answer["reward_truncated"] for answer in answers if "reward_truncated" in answer]:
        troubles["scored_truncated"] = sum(truncated)
    verdicts = [comparison.verdict(name, policy) for name, policy in policies.items() if name != BASELINE]
    return {"rows": plan.rows, "prompts": len(plan.prompts), **troubles, "policies": policies, "findings": verdicts}


def _stream(
    config: CompareConfig, plan: _Plan, responses: Responses, run: RunFolder, indices: Sequence[int]
) -> Iterator[Chunk[dict[str, Judgment]]]:
    """Load the judge, and yield these prompts' judgments one prompt at a time, so that each is saved."""
    assert config.judge is not None
    judge = config.judge.load("judge")
    retriever = Retriever(config.retriever, "retriever") if config.judge_checks_facts else None
    judged = as_completed(partial(plan.judged, responses, retriever, judge), indices, config.judge.window)

    def errors(judgments: dict[str, Judgment]) -> list[str | None]:
        return [judgment.get("error") for judgment in judgments.values()]

    return judge.while_answering(judged, errors, run)


def _may_pass(judgments: dict[str, Judgment]) -> bool:
    return any(may_pass(found.get("error")) or may_pass(found.get("facts_error")) for found in judgments.values())


async def _rating(judge: Judge, task: Task, text: str) -> Rating:
    """Rate an answer from 0 to 100, against the reference that it does best on."""
    answers = await answer_all(judge, [task.question(text, reference) for reference in task.references], last_verdict)
    if error := next((answer.error for answer in answers if answer.error), None):
        return {"rating": None, "error": error}
    best = max(answers, key=lambda answer: answer.value)
    return {"rating": task.rubric.percent(best.value), "error": None, "analysis": best.reply.text}


INTRODUCTION = (
    "Ratings, F1 and ROUGE-L against the reference answers, from 0 to 100. The average weighs groups alike, and "
    "the tasks of a group. Changes and win rates are against the baseline on the same prompts. A tie is half a "
    "win. A controlled win rate is the one to expect if both answers were alike in length, or in all their style."
)
JOB = Job(
    "compare", CompareConfig, compare, findings, forecast=forecast, introduction=INTRODUCTION, conclusions=conclusions
)
