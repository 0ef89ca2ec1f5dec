"""`prefloop RECIPE [key=value ...]`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rich.console import Console

from ..core import ranks
from ..core.errors import IncompleteRecipeError, UserError
from ..core.job import job_of, load_job
from ..core.signals import interruptible
from . import overrides, recipes, tracebacks
from .cli.help import USAGE, key_lines, recipe_lines, suggestion
from .cluster import membership
from .cluster.failure import KINDS
from .jobs import as_recipe, job_name, validate
from .logs import configure_logging

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from ..core.config import JobConfig


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("prefloop", USAGE, add_help=False, allow_abbrev=False)
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument(tracebacks.FLAG, action="store_true")
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag. Here --cfg always resolves.
    parser.add_argument("--local_rank", "--local-rank")  # `deepspeed` passes it. The environment says the same.
    options, options.flags = parser.parse_known_intermixed_args(arguments)
    if not ranks.is_launched():
        return guarded(lambda: _run(options), options.traceback)
    membership.outlive_launcher()
    membership.leave(guarded(lambda: _run(options), options.traceback))


def guarded(work: Callable[[], None], show_traceback: bool) -> int:
    """Do the command's work, show a job's error as a message, and return the exit status."""
    configure_logging()
    with tracebacks.switched_on(show_traceback):
        try:
            with interruptible():
                work()
        except KINDS as error:
            return membership.report(error)
    return 0


def _run(options: argparse.Namespace) -> None:
    if options.flags:
        _refuse_flag(options.flags[0], options.recipe)
    if options.recipe is None:
        _show(recipe_lines(recipes.built_in()))
        return
    runs = [
        recipes.resolve(options.recipe, changes) for changes in overrides.parse(options.overrides, options.multirun)
    ]
    if options.help:
        _show(key_lines(job_name(runs[0]), runs[0]))
        return
    if options.cfg:
        _show(["\n---\n".join(recipes.to_yaml(_with_defaults(keys)).removesuffix("\n") for keys in runs)])
        return
    configs = [validate(keys) for keys in runs]
    name, folders = Path(options.recipe).name.removesuffix(".yaml"), []
    for index, config in enumerate(configs):
        if config.out and sum(other.out == config.out for other in configs) > 1:
            config = config.model_copy(update={"out": str(Path(config.out) / str(index))})
        folders.append(run_and_print(config, name))
    if len(finished := list(dict.fromkeys(filter(None, folders)))) > 1 and not job_of(configs[0]).only_shows_runs:
        _report_sweep(finished, configs[0].out if len({config.out for config in configs}) == 1 else None, name)


def _report_sweep(folders: list[Path], out: str | None, name: str) -> None:
    """End a sweep with one table and one page."""
    from ..eval.sweeps import SWEEP_REPORT, named_by_values

    if ranks.is_launched():  # A report has no ranks.
        print(f"For one table and one page, run: prefloop report 'runs=[{','.join(map(str, folders))}]'")
        return
    keys = {"job": "report", "runs": named_by_values(folders), "out": out and str(Path(out) / SWEEP_REPORT)}
    run_and_print(validate(keys), f"{name}-sweep")


def _refuse_flag(flag: str, recipe: str | None) -> NoReturn:
    """Refuse an unknown flag, and name the key that it may have meant."""
    name = flag.lstrip("-").partition("=")[0].replace("-", "_")
    job = recipes.resolve(recipe).get("job") if recipe in recipes.built_in() else None
    meant = suggestion(job, name) if job else None
    raise UserError(f"{flag}: is no flag. Settings are given as {meant or name}=VALUE")


def _show(lines: Iterable[str]) -> None:
    Console().out("\n".join(lines), highlight=False)  # Unlike print, it ends quietly when `head` closes the pipe.


def run_and_print(config: JobConfig, name: str | None = None) -> Path | None:
    """Run a job and print its result. Returns its folder, if it has finished there and this rank prints."""
    from .cli import terminal  # These take seconds to import, and --help needs neither.
    from .runner import run_job

    job, result = job_of(config), run_job(config, name)
    if not ranks.is_first():
        return None
    if not job.has_folder:
        job.show(result.summary)
    elif "plan" in result.summary:
        terminal.print_plan(result.summary["plan"])
    elif "forecast" in result.summary:
        terminal.print_forecast(result.summary["forecast"])
    elif slurm := result.summary.get("slurm"):
        print(f"Slurm job {slurm['job']} will write {result.folder}" if "job" in slurm else slurm["script"].rstrip())
    else:
        terminal.print_result(job, result.summary, result.folder.resolve())
        return result.folder
    return None


def _with_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Every key of a recipe with its value. A required key that it lacks is shown as ???, as in Hydra."""
    from pydantic_core import to_jsonable_python

    with suppress(IncompleteRecipeError):
        return as_recipe(validate(keys))
    fields = load_job(keys["job"]).config.model_fields
    defaults = {
        name: "???" if field.is_required() else to_jsonable_python(field.default) for name, field in fields.items()
    }
    return {"job": keys["job"]} | defaults | keys
