"""A function in a file of the user's, named in a recipe as FILE.py:NAME."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from .config import Fingerprint
from .errors import UserError
from .files import file_fingerprint
from .records import digest


def _fingerprint(target: str) -> str:
    file, _, name = target.rpartition(":")
    own, path = file_fingerprint(file), Path(file).expanduser()
    beside = ModuleFinder([str(path.parent)])
    with suppress(SyntaxError, ImportError):  # Reported when the file is loaded.
        beside.run_script(str(path))
    imported: Any = [module for key, module in sorted(beside.modules.items()) if key != "__main__"]
    return f"{name} in xxh3:{digest([own, *(file_fingerprint(m.__file__) for m in imported if m.__file__)])}"


def _file_and_name(target: str) -> str:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("must have the form FILE.py:NAME")
    return target


CODE = Fingerprint(_fingerprint)
Target = Annotated[str, AfterValidator(_file_and_name)]


def load_function(key: str, target: str) -> Callable[..., Any]:
    file, _, name = target.rpartition(":")
    path = Path(file).expanduser().resolve()
    try:
        module = _import(path, file_fingerprint(path))
    except Exception as error:
        raise UserError(f"{key}: {file} did not load: {describe(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{key}: {file} has no function {name}")
    return function


@cache
def _import(path: Path, fingerprint: str) -> ModuleType:
    module = ModuleType(f"prefloop_user_{digest([str(path), fingerprint])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # It may import the files beside it, as a script can.
    # Not importlib, whose cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
