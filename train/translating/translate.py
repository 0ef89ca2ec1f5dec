"""The `translate` job: an LLM translates a data set's rows, which keep their ids and labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, Self

from pydantic import Field, model_validator

from ...core.config import PaidJobConfig, QuantizationConfig
from ...core.errors import InvalidKeyError, RunError, UserError
from ...core.files import write_jsonl
from ...core.job import Findings, Job, Summary
from ...core.run_folder import RunFolder
from ...core.saved_work import Chunk
from ...core.store import Lazy
from ...data.cases import CASES_FILE, Case, case_of, first_of_each
from ...data.cleaning.similarity import folded
from ...data.records import UNKNOWN_LANGUAGE, Group, clusters
from ...data.sources import DataConfig, Names
from ...data.text.language import detectable
from ...data.text.language_names import display_name, language_key
from ...data.text.segmentation import words
from ...data.turns import REASONING_FIELDS, Message, Turn, as_messages, as_text, reasoning_field, simplest
from ...llm.background import as_completed
from ...llm.failures import may_pass
from ...llm.judges import Judge, JudgeConfig
from ...llm.spending import Forecast
from ...stats.intervals import rate
from ...stats.wording import counted, listed
from .texts import FAILED, SetAside, Translator

SET_ASIDE_FILE = "set_aside.jsonl"
Task = tuple[Group, str]
"""A row, and the language that it is to be in."""
Outcome = dict[str, Any]
"""The translated `prompt`, `responses` and any `query`, or else the `reason` and `cause` for which there are none."""


class TranslateConfig(QuantizationConfig, PaidJobConfig):
    data: DataConfig
    """The rows to translate: preferences, or any others."""
    languages: Names = Field(min_length=1)
    """What to translate into, by name or code, as [de,zho_Hans,Thai]."""
    translator: JudgeConfig
    """The LLM that translates."""
    source_language: str = "en"
    """The language of rows that do not name theirs."""
    keep_source: bool = True
    """Write the rows themselves too, so that a benchmark can compare each language with theirs."""
    instruction: str | None = None
    """A sentence to add to each request, such as a glossary or the form of address."""

    @model_validator(mode="after")
    def _are_languages(self) -> Self:
        for key, names in {"languages": self.languages, "source_language": [self.source_language]}.items():
            if unknown := [name for name in names if not display_name(name)]:
                raise InvalidKeyError(f"{unknown[0]} is not the name or the code of a language", key=key)
        if len(set(map(language_key, self.languages))) < len(self.languages):
            raise InvalidKeyError("names a language twice", key="languages")
        return self


def translate(config: TranslateConfig, run: RunFolder) -> Summary:
    config.translator.check("translator")
    rows, places = _tasks(config)
    tasks = Lazy[Task](lambda place: (rows[place[0]], place[1]), places)
    outcomes = run.resumable(
        "translating", tasks, partial(_translate_all, config, run), retry=lambda one: may_pass(one.get("cause"))
    )
    reasons = [outcome.get("reason") for outcome in outcomes]
    aside = [index for index, reason in enumerate(reasons) if reason]
    counts = dict(Counter(filter(None, reasons)).most_common())
    if len(aside) == len(tasks):
        example = outcomes[0]
        run.forget("translating")
        cause = f"Of {example['translation']!r:.200}, {example['cause']}"
        raise RunError(f"no translation is left: {counts}. {cause}. A stronger translator helps", key="translator")

    def records() -> Iterator[Group]:
        yield from rows if config.keep_source else ()
        yield from (
            _translated(task, outcome) for task, outcome in zip(tasks, outcomes, strict=True) if "reason" not in outcome
        )

    write_jsonl(run.path / "records.jsonl", (row.to_row() for row in records()))
    write_jsonl(
        run.path / SET_ASIDE_FILE,
        ({"id": tasks[index][0].id, "language": places[index][1]} | outcomes[index] for index in aside),
    )
    shown = [aside[place] for place in first_of_each([str(reasons[index]) for index in aside])]
    write_jsonl(run.path / CASES_FILE, (_case(tasks[index], outcomes[index]) for index in shown))

    independent, kept = clusters(rows), {}
    for language in config.languages:
        part = [index for index, place in enumerate(places) if place[1] == language]
        kept[language] = rate([not reasons[index] for index in part], [independent[places[index][0]] for index in part])
    summary: Summary = {"rows": len(rows), "translated": len(tasks) - len(aside), "set_aside": counts, "kept": kept}
    summary["already_in_language"] = len(rows) * len(config.languages) - len(tasks)
    notes = (
        [f"set aside: {', '.join(f'{count} for {reason}' for reason, count in counts.items())}. See {SET_ASIDE_FILE}"]
        if aside
        else []
    )
    if unchecked := [name for name in config.languages if not detectable(name)]:
        notes.append(f"The language was not checked for {listed(unchecked)}, which the detector does not know")
    summary["findings"] = [
        f"records.jsonl has {counted(summary['translated'], 'translations')} of the {len(tasks):,} that were asked for."
    ]
    return summary | ({"note": ". ".join(notes)} if notes else {})


def _tasks(config: TranslateConfig) -> tuple[Sequence[Group], list[tuple[int, str]]]:
    """The rows, each with its language, and the index and the target language of each translation to make."""
    config.data.refuse_repeats("data")
    named = Lazy(
        lambda row: replace(row, language=config.source_language) if row.language == UNKNOWN_LANGUAGE else row,
        config.data.read(),
    )
    keys = [language_key(row.language) for row in named]
    places = [(index, name) for name in config.languages for index, key in enumerate(keys) if key != language_key(name)]
    if not places:
        raise UserError("every row is in that language already", key="languages")
    return named, places


def _translate_all(config: TranslateConfig, run: RunFolder, tasks: Sequence[Task]) -> Iterator[Chunk[Outcome]]:
    # Unguided, a reply that was cut off is no translation.
    judge = config.translator.model_copy(update={"guided": False}).load("translator")
    outcomes = as_completed(partial(_translate_row, config, judge), tasks, config.translator.window)
    return judge.while_answering(outcomes, lambda one: [one["cause"] if one.get("reason") == FAILED else None], run)


async def _translate_row(config: TranslateConfig, judge: Judge, task: Task, checked: bool = True) -> Outcome:
    """Translate a row's texts one after another, so that none is paid for once the row is lost."""
    row, language = task
    translator, outcome = Translator(judge, language, config.instruction, checked), {}
    try:
        parts = row.document_and_query()
        prompt = [await _message(translator, message) for message in row.prompt[: -1 if parts else None]]
        if parts:
            document, query = [await translator.translate(part) for part in parts]
            prompt.append({"role": "user", "content": f"{document}\n\n{query}"})
            outcome["query"] = query
        responses = []
        for response in row.responses:
            responses.append(simplest([await _message(translator, message) for message in as_messages(response)]))
        _check_still_differ(row.responses, responses)
    except SetAside as aside:
        return aside.row
    return outcome | {"prompt": prompt, "responses": responses}


async def _message(translator: Translator, message: Message) -> Message:
    """The message with its content and reasoning translated. Tool calls and their results stay as they are."""
    if message["role"] == "tool":
        return message
    turn = Turn.of(message)
    if message["role"] == "assistant" and turn.reasoning and not reasoning_field(message):
        inline = Turn(await translator.translate(turn.answer), await translator.translate(turn.reasoning)).inline()
        return message | {"content": inline}
    fields = [name for name in ("content", *REASONING_FIELDS) if message.get(name)]
    return message | {name: await translator.translate(message[name]) for name in fields}


def _check_still_differ(sources: Sequence[Any], translations: Sequence[Any]) -> None:
    """Raise SetAside if two responses differed in their words, or else in anything, and no longer do."""
    texts = [[as_text(response, reasoning=True) for response in side] for side in (sources, translations)]
    for compared in (lambda text: words(folded(text)), str):
        before, after = (list(map(compared, side)) for side in texts)
        for a, b in combinations(range(len(before)), 2):
            if before[a] != before[b] and after[a] == after[b]:
                cause = "two responses that differed have become alike"
                raise SetAside("alike", cause, f"{texts[0][a]}\n\n---\n\n{texts[0][b]}", texts[1][a])


def _translated(task: Task, outcome: Outcome) -> Group:
    row, language = task
    meta = row.meta | {"translated_from": row.language} | ({"query": outcome["query"]} if "query" in outcome else {})
    return replace(
        row, prompt=outcome["prompt"], responses=outcome["responses"], language=language, meta=meta, sampled_ids=()
    )


def _case(task: Task, outcome: Outcome) -> Case:
    row, language = task
    texts = {"Source": outcome["source"], "Translation": outcome["translation"]}
    return case_of(replace(row, language=language), "Set aside", f"{outcome['reason']}, {outcome['cause']}", texts)


def forecast(config: TranslateConfig) -> dict[str, Forecast]:
    """The stand-in for a translation is its source, which would fail the check of its language."""
    rows, places = _tasks(config)

    async def rehearse(judge: Judge, place: tuple[int, str]) -> None:
        await _translate_row(config, judge, (rows[place[0]], place[1]), checked=False)

    return {"translator": config.translator.forecast(places, rehearse)}


def findings(summary: Summary) -> Findings:
    for language, share in summary["kept"].items():
        yield f"share kept in {language}", share


INTRODUCTION = "Translations that kept their code, numbers, markdown and length, and that are in the right language."
JOB = Job("translate", TranslateConfig, translate, findings, forecast=forecast, introduction=INTRODUCTION)
