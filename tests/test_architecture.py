"""The rules that keep the source easy to find one's way in."""

import ast
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
from transformers import Trainer

from prefloop.core.job import MODULES

ROOT = Path(__file__).parents[1]
LEVELS = {"launch": 7, "train": 6, "eval": 6, "rewards": 5, "llm": 4, "models": 3, "data": 2, "core": 1, "stats": 0}
LEVELS |= {"recipes": -1}
EMBEDDABLE = ["attention", "logits", "verification", "passes", "batching", "uploads", "recurrence"]
EMBEDDABLE += ["mixers", "kernels/recurrences"]
EMBEDDABLE += [f"kernels/{name}" for name in ("chosen", "checks", "flash", "fused_attention", "norms", "lora", "tiles")]
EMBEDDABLE += [f"sampling/{name}" for name in ("sampler", "branch_cache", "prefill", "decoding", "graphs", "plain")]
EMBEDDABLE += [f"private/of_{name}" for name in ("torch", "transformers", "peft", "accelerate", "deepspeed")]
SOURCE = sorted(file for package in LEVELS for file in (ROOT / package).rglob("*.py"))


def module_name(file):
    return ".".join(["prefloop", *file.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def imports(file):
    """The modules that a file imports anywhere, also inside functions and for type checking."""
    package = ".".join(["prefloop", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            is_our_package = module.startswith("prefloop") and ROOT.joinpath(*module.split(".")[1:]).is_dir()
            yield from [f"{module}.{alias.name}" for alias in node.names] if is_our_package else [module]


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_down(package):
    files = set((ROOT / package).rglob("*.py")) - {ROOT / "data/inspection.py"}  # Only a public name's home.
    files -= set((ROOT / "recipes/demo_data").glob("*.py"))  # Rewards, which are loaded as a user's are.
    names = [name.split(".") for file in files for name in imports(file)]
    others = {name[1] for name in names if name[0] == "prefloop"} - {package}
    assert [other for other in others if LEVELS[other] >= LEVELS[package]] == []
    assert package == "launch" or not {"hydra", "omegaconf"} & {name[0] for name in names}


@pytest.mark.parametrize("path", [*(f"models/{name}.py" for name in EMBEDDABLE), "train/losses.py"])
def test_the_tensor_code_needs_only_torch_transformers_and_peft(path):
    allowed = {"torch", "transformers", "peft", *sys.stdlib_module_names}
    foreign = {name for name in imports(ROOT / path) if name.split(".")[0] not in allowed}
    assert foreign <= {f"prefloop.models.{name.replace('/', '.')}" for name in EMBEDDABLE}


def test_no_folder_holds_more_than_15_modules():
    counts = Counter(file.parent.relative_to(ROOT) for file in SOURCE if file.name != "__init__.py")
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}


def test_imports_make_no_circle():
    try:
        TopologicalSorter({module_name(file): set(imports(file)) for file in SOURCE}).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def places(files, is_wrong):
    """FILE:LINE of each node of these files' syntax for which `is_wrong` holds."""
    found = set()
    for file in files:
        wrong = filter(is_wrong, ast.walk(ast.parse(file.read_bytes())))
        found |= {f"{file.relative_to(ROOT)}:{node.lineno}" for node in wrong}
    return sorted(found)


def test_nothing_is_called_own():
    def is_called_own(node):
        return any(getattr(node, field, None) in ("own", "_own") for field in ("id", "arg", "attr", "name", "asname"))

    files = [*SOURCE, *(ROOT / "benchmarks").rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    assert places(files, is_called_own) == []


@pytest.fixture(scope="module")
def trainers():
    """Our subclasses of the Trainer, each with those of its ancestors that are ours too."""
    ancestors = {}
    for file in (ROOT / "train").rglob("*.py"):
        for value in vars(import_module(module_name(file))).values():
            if isinstance(value, type) and Trainer in value.__mro__ and value.__module__.startswith("prefloop."):
                ancestors[value] = [base for base in value.__mro__ if base.__module__.startswith("prefloop.")]
    assert ancestors
    return ancestors


def test_a_trainer_is_at_most_two_of_our_classes_deep(trainers):
    assert [classes for classes in trainers.values() if len(classes) > 2] == []


def test_one_file_at_most_overrides_private_methods_of_the_trainer(trainers):
    overriding = set()
    for trainer, classes in trainers.items():
        libraries_classes = [base for base in trainer.__mro__ if base not in classes]
        for ours in classes:
            private = [name for name in vars(ours) if name.startswith("_") and not name.endswith("__")]
            if any(name in vars(base) for base in libraries_classes for name in private):
                overriding.add(ours.__module__)
    assert len(overriding) <= 1, sorted(overriding)


def is_job_name(node):
    return isinstance(node, ast.Constant) and node.value in MODULES


def asks_for_a_jobs_name(node):
    """Whether it compares a job with a name, or is a table of jobs' names.

    Words such as "score" and "dpo" also name columns and losses, so one of them alone counts only beside `job`.
    """
    match node:
        case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Dict(items):
            return len(items) > 1 and all(map(is_job_name, items))
        case ast.Compare():
            sides = [node.left, *node.comparators]
        case ast.Match():
            sides = [node.subject, *(case.pattern for case in node.cases)]
        case _:
            return False
    has_name = any(is_job_name(part) for side in sides for part in literals(side))
    return has_name and any("job" in ast.unparse(side).lower() for side in sides)


def literals(side):
    """What one side of a comparison is or lists. The key in `summary["pairs"]` is neither."""
    match side:
        case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.MatchOr(items):
            return [part for item in items for part in literals(item)]
        case ast.MatchValue(value):
            return [value]
    return [side]


@pytest.mark.parametrize(
    ("code", "is_found"),
    [
        ('job == "score"', True),
        ('job_of(config).name != "loop"', True),
        ('(record["job"], record["status"]) == ("loop", "finished")', True),
        ('match run.job:\n case "rm" | "dpo": pass', True),
        ('ALIGNING = ("dpo", "ppo")', True),
        ('{"bench": bench_table, "style": style_table}', True),
        ('config.loss == "dpo"', False),
        ('"score" in row', False),
        ('job.summary["pairs"] > 0', False),
        ('("pairs", "ties")', False),
    ],
)
def test_the_search_for_jobs_names_tells_them_from_other_words(code, is_found):
    assert any(map(asks_for_a_jobs_name, ast.walk(ast.parse(code)))) == is_found


def test_nothing_branches_on_a_jobs_name():
    assert places([file for file in SOURCE if file != ROOT / "core/job.py"], asks_for_a_jobs_name) == []
