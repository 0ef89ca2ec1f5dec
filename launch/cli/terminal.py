"""What the command prints of a run: its results, or a dry run's figures."""

import sys
from pathlib import Path
from shutil import get_terminal_size
from textwrap import fill
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ...core.files import read_jsonl
from ...core.job import Job
from ...core.progress import console as error_console
from ...eval.findings import caveats, conclusions, findings, interval, number, sentences
from ...eval.summaries import SHOWN_ROWS_FILE, ShownRow, is_report
from ...models.chat.display import as_lines, on_one_line
from ...stats.intervals import Estimate
from ...stats.wording import counted, figure

PROSE_WIDTH = 100
COUNTS_SHOWN = (
    "documents",
    "rows",
    "pairs",
    "lists",
    "ties",
    "disliked",
    "duplicates",
    "prompts",
    "responses",
    "steps",
)


def print_result(job: Job, summary: dict[str, Any], folder: Path) -> None:
    for row in read_jsonl(folder / SHOWN_ROWS_FILE):
        _print_row(row)
    _print_side_by_side(summary)
    if "conclusions" not in summary:
        _print_findings(job, summary)
    for line in caveats(job.name, job.name, summary):
        print(f"Note, {on_one_line(line)}")
    if paragraphs := conclusions(summary):
        width = min(get_terminal_size().columns, PROSE_WIDTH)
        print("\n" + "\n\n".join(fill(paragraph, width) for paragraph in paragraphs) + "\n")
    if (folder / "model").is_dir():
        print(f"Model: {folder / 'model'}")
    print(f"Report: {folder / 'report.html'}")


def _print_side_by_side(summary: dict[str, Any]) -> None:
    """A table for each job among a report's runs, with a column for each run."""
    if not is_report(summary):
        return
    for job, measures in summary["measures"].items():
        runs = [name for name, run in summary["runs"].items() if run["job"] == job]
        columns = (Column(name.replace(" ", "\n"), justify="right", overflow="fold") for name in runs)
        table = Table(job, *columns, box=None, pad_edge=False)
        for measure, by_run in measures.items():
            table.add_row(measure, *(figure(by_run[run], ".3f") if run in by_run else "–" for run in runs))
        _print(table)


def _print_findings(job: Job, summary: dict[str, Any]) -> None:
    table = Table("stage", "measure", box=None, pad_edge=False)
    for heading in ("value", "95% interval", "n"):
        table.add_column(heading, justify="right", no_wrap=True)
    for stage, measure, estimate in findings(job.name, job.name, summary):
        table.add_row(stage, measure, number(estimate["value"]), interval(estimate), number(estimate["n"]))
    shown = [key for key in COUNTS_SHOWN if key in summary and (summary[key] or key != "lists")]
    if counts := [f"{key} {number(summary[key])}" for key in shown]:
        print(", ".join(counts))
    if table.row_count:
        _print(table)
    for stage, lines in sentences(job.name, job.name, summary).items():
        print("\n".join(f"{stage}: {line}" if job.stages else line for line in lines))


def _print_row(row: ShownRow) -> None:
    lines = [on_one_line(f"Row {row['id']} ({row['why']}), for a {row['reader']}")]
    lines += [f"  {note}" for note in row["notes"]]
    if "refusal" in row:
        lines.append(f"  REFUSED: {on_one_line(row['refusal'])}")
    text, encoding = "\n".join([*lines, *as_lines(row["parts"]), ""]), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))  # A locale may lack the row's script.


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
    where = "in one process" if plan["processes"] == 1 else f"over all {plan['processes']:,} processes"
    print(f"{counted(plan['steps'], 'steps')} of {counted(plan['batch_size'], 'groups')}, {where}")
    print(
        "{groups:,} groups, of up to {longest:,} tokens, {truncated:,} truncated; {tokens:,} tokens in all steps\n"
        "{parameters:,} parameters, {trained:,} trained".format(**plan)
    )
    table = Table("on each device", Column("GiB", justify="right"), box=None, pad_edge=False)
    for name, size in (plan["memory"] | {"total": plan["total"], "the device has": plan["device"]}).items():
        table.add_row(name, f"{size:,.1f}")
    _print(table)
    print("A checkpoint takes {checkpoint:,.1f} GiB of disk, and the run up to {disk:,.1f}.".format(**plan))
    if plan["main_memory"]:
        print(f"Offloading takes {plan['main_memory']:,.0f} GiB of each node's main memory.")
    for line in [*plan["notes"], *(f"WARNING: {warning}" for warning in plan["warnings"])]:
        print(line)
    print("Dry run: memory is calculated from the model's config, and not measured. See launch.device_memory.")


def print_checks(checks: list[dict[str, Any]]) -> None:
    table = Table("check", "", "found", Column("times as fast", justify="right"), box=None, pad_edge=False)
    for check in checks:
        status = "FAILED" if check["status"] == "failed" else check["status"]
        table.add_row(check["name"], status, check["found"], f"{check['speed']:.1f}" if check["speed"] else "")
    _print(table)
    for check in checks:
        if check["advice"]:
            print(f"{check['name']}: {check['advice']}")


def _print(table: Table) -> None:
    Console(markup=False, emoji=False, highlight=False, width=None if error_console.is_terminal else 120).print(table)
