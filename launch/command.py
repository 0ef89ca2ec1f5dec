"""`prefloop RECIPE [key=value ...]`."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..data.errors import BudgetError, RunError, UserError
from . import overrides, recipes, terminal
from .jobs import as_recipe, job_named, validate


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "prefloop", terminal.USAGE.removeprefix("Usage: "), add_help=False, allow_abbrev=False
    )
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag. Here --cfg always resolves.
    options = parser.parse_intermixed_args(arguments)
    terminal.configure_logging()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(options)
    except (UserError, RunError) as error:
        print(f"prefloop: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 3 if isinstance(error, BudgetError) else 1
    except KeyboardInterrupt:
        print("prefloop: interrupted. The same command goes on from the last saved point.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _run(options: argparse.Namespace) -> None:
    if options.recipe is None:
        terminal.print_recipes(recipes.built_in())
        return
    runs = [
        recipes.resolve(options.recipe, changes) for changes in overrides.parse(options.overrides, options.multirun)
    ]
    if options.help:
        terminal.print_keys(job_named(runs[0].get("job")).config_type(), runs[0])
        return
    if options.cfg:
        print("---\n".join(recipes.to_yaml(_with_defaults(keys)) for keys in runs), end="")
        return
    from .runner import run_job

    configs = [validate(keys) for keys in runs]
    for index, config in enumerate(configs):
        if config.out and sum(other.out == config.out for other in configs) > 1:
            config = config.model_copy(update={"out": str(Path(config.out) / str(index))})
        result = run_job(config, Path(options.recipe).name.removesuffix(".yaml"))
        if "forecast" in result.summary:
            terminal.print_forecast(result.summary["forecast"])
        elif result.job != "serve":
            terminal.print_result(result.job, result.summary, str(result.folder.resolve() / "report.html"))


def _with_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """A recipe that only lacks required keys is shown too, with ??? for them as in Hydra."""
    try:
        return as_recipe(validate(keys))
    except UserError as error:
        if not all("is required" in line for line in str(error).splitlines()):
            raise
    fields = job_named(keys["job"]).config_type().model_fields
    defaults = {
        name: "???" if field.is_required() else to_jsonable_python(field.default) for name, field in fields.items()
    }
    return {"job": keys["job"]} | defaults | keys
