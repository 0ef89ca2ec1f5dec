"""What the command prints: log lines, the list of recipes, a recipe's keys and a run's results."""

import json
import logging
import os
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from rich.console import Console
from rich.logging import RichHandler
from rich.table import Column, Table

from ..data.progress import console as error_console
from ..eval.findings import caveats, findings, interval, number, sentences
from ..stats.intervals import Estimate
from .membership import is_rank

USAGE = "Usage: prefloop RECIPE [key=value ...] [--help | --cfg job | --multirun]"
COUNTS_SHOWN = ("documents", "rows", "pairs", "lists", "ties", "duplicates", "prompts", "responses", "steps")


def configure_logging() -> None:
    quiet = is_rank() and os.environ["RANK"] != "0"
    # Loading reports would list a reward model's new head as if it were a fault. `models/loading.py` checks them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if quiet or not error_console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Wherever DeepSpeed is installed, accelerate imports it, and it warns of a missing GPU even when it is not used.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "accelerator to CPU" not in record.getMessage())
    logger = logging.getLogger(__name__.partition(".")[0])
    logger.setLevel(logging.ERROR if quiet else logging.INFO)
    if error_console.is_terminal:
        logger.handlers = [RichHandler(console=error_console, show_path=False, show_level=False, log_time_format="%X")]
    else:
        logger.handlers = [logging.StreamHandler()]
        logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%X"))


def print_recipes(recipes: dict[str, str]) -> None:
    print(f"{USAGE}\n\nRECIPE is the path of your own YAML file, or one of:\n")
    for name, purpose in recipes.items():
        print(f"  {name:<{max(map(len, recipes)) + 2}}{purpose}")


def print_keys(config_type: type[BaseModel], recipe: dict[str, Any]) -> None:
    print(f"{USAGE}\n")
    for key, value, meaning in _keys(config_type, recipe):
        print((f"{key} = {value}" if value else key) + (f"\n    {meaning}" if meaning else ""))


def print_result(job: str, summary: dict[str, Any], report: str) -> None:
    table = Table("stage", "measure", box=None, pad_edge=False)
    for heading in ("value", "95% interval", "n"):
        table.add_column(heading, justify="right", no_wrap=True)
    for stage, measure, estimate in findings(job, job, summary):
        table.add_row(stage, measure, number(estimate["value"]), interval(estimate), number(estimate["n"]))
    shown = [key for key in COUNTS_SHOWN if key in summary and (summary[key] or key != "lists")]
    if counts := [f"{key} {number(summary[key])}" for key in shown]:
        print(", ".join(counts))
    if table.row_count:
        _print(table)
    for stage, lines in sentences(job, job, summary).items():
        print("\n".join(f"{stage}: {line}" if job == "loop" else line for line in lines))
    for line in caveats(job, job, summary):
        print(f"Note, {line}")
    print(f"Report: {report}")


def print_forecast(forecast: dict[str, dict[str, Estimate]]) -> None:
    if not forecast:
        print("Dry run: this run calls no server and no judge.")
        return
    table = Table("for", "to expect", box=None, pad_edge=False)
    for heading in ("value", "95% interval", "rows sampled"):
        table.add_column(heading, justify="right", no_wrap=True)
    for key, figures in forecast.items():
        for name, estimate in figures.items():
            value, low, high = (f"{estimate[end]:,.{2 * (name == 'price')}f}" for end in ("value", "low", "high"))
            table.add_row(
                key, name.replace("_", " "), value, "–" if low == high else f"{low} to {high}", number(estimate["n"])
            )
    _print(table)
    for key, figures in forecast.items():
        if not figures:
            print(f"NOT COUNTED: {key}. Its rows come from a stage that has not run, or its job has no dry run.")
        elif "price" not in figures:
            print(f"For a price, set {key}.input_price and {key}.output_price, each for a million tokens.")
    print("Dry run: nothing was sent or written. The intervals cover the sampling of rows alone. Tokens are taken as 4")
    print("bytes each and replies as typical. Retries and what the cache already holds are not counted.")


def print_plan(plan: dict[str, Any]) -> None:
    print(
        "{steps:,} steps of {batch_size:,} groups, over all {processes:,} processes\n"
        "{groups:,} groups, of up to {longest:,} tokens, {truncated:,} truncated; {tokens:,} tokens in all steps\n"
        "{parameters:,} parameters, {trained:,} trained".format(**plan)
    )
    table = Table("on each device", Column("GiB", justify="right"), box=None, pad_edge=False)
    for name, size in (plan["memory"] | {"total": plan["total"], "the device has": plan["device"]}).items():
        table.add_row(name, f"{size:,.1f}")
    _print(table)
    if plan["main_memory"]:
        print(f"Offloading takes {plan['main_memory']:,.0f} GiB of each node's main memory.")
    for line in [*plan["notes"], *(f"WARNING: {warning}" for warning in plan["warnings"])]:
        print(line)
    print("Dry run: memory is calculated from the model's config, and not measured. See launch.device_memory.")


def _print(table: Table) -> None:
    Console(markup=False, emoji=False, highlight=False, width=None if error_console.is_terminal else 120).print(table)


def _keys(config_type: type[BaseModel], recipe: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each dotted key, with its value in the recipe or else its default, and its meaning."""
    for name, field in config_type.model_fields.items():
        key, meaning, value = prefix + name, field.description or "", recipe.get(name, field.default)
        nested = _configs_in(field.annotation)
        own = value if isinstance(value, dict) else {}
        if name == "trainer":
            yield f"{key}.FIELD", "", meaning
            yield from _leaves(key, config_type.check_trainer({}) | own)  # pyright: ignore[reportAttributeAccessIssue]
        elif name == "stages":
            yield f"{key}.NAME.KEY", "", f"{meaning} See each job's --help for its keys."
            yield from _leaves(key, own)
        elif name in ("policies", "parts", "benchmarks"):
            yield f"{key}.NAME", "", meaning
        elif name in ("base", "second_reward", "training_reward"):
            yield key, "", meaning
        elif len(nested) > 1:
            kinds = {kind.model_fields["kind"].default: kind for kind in nested}
            yield key, own.get("kind", "(required)" if field.is_required() else "null"), f"One of {', '.join(kinds)}."
            for kind, kind_type in kinds.items():
                for sub_key, shown, text in _keys(kind_type, own if own.get("kind") == kind else {}, f"{key}."):
                    yield from [] if sub_key == f"{key}.kind" else [(sub_key, shown, f"For {key}={kind}. {text}")]
        elif nested:
            if meaning:
                yield key, "(required)" if field.is_required() and not own else _shown(own.get("path", value)), meaning
            sources = nested[0].model_fields.get("sources")
            yield from _keys(_configs_in(sources.annotation)[0] if sources else nested[0], own, f"{key}.")
        else:
            yield key, "(required)" if field.is_required() and name not in recipe else _shown(value), meaning


def _configs_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [config for argument in get_args(annotation) for config in _configs_in(argument)]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, _shown(value), ""


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
