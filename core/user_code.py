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
from .files import digest, file_fingerprint

_folders: set[str] = set()  # Those that this module has put on sys.path.


class _Finder(ModuleFinder):
    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        try:
            return super().import_module(partname, fqname, parent)
        except AttributeError:  # It does not know folders without an __init__.py.
            module: Any = self.add_module(fqname)
            module.__path__ = [str(Path(place, partname)) for place in (parent.__path__ if parent else self.path)]
            return module


def _imported_beside(path: Path) -> dict[str, str]:
    """The file of each module that it imports from its own folder, directly or not."""
    finder: Any = _Finder([str(path.parent)])
    with suppress(SyntaxError, ImportError):  # Reported when the file is loaded.
        finder.run_script(str(path))
    return {name: own.__file__ for name, own in sorted(finder.modules.items()) if name != "__main__" and own.__file__}


def _code_digest(path: Path) -> str:
    own = file_fingerprint(path)
    return digest([own, *map(file_fingerprint, _imported_beside(path).values())])


def _fingerprint(target: str) -> str:
    file, _, name = target.rpartition(":")
    return f"{name} in xxh3:{_code_digest(Path(file).expanduser())}"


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
        module = _import(path, _code_digest(path))
    except Exception as error:
        raise UserError(f"{file} did not load: {describe(error)}", key=key) from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{file} has no function {name}", key=key)
    return function


@cache
def _import(path: Path, fingerprint: str) -> ModuleType:
    module = ModuleType(f"prefloop_user_{digest([str(path), fingerprint])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # It may import the files beside it, as a script can. Another user's file may have had namesakes of those.
    _folders.add(folder := str(path.parent))
    others = [place for place in _folders - {folder} if place in sys.path]
    sys.path[:] = dict.fromkeys([*(place for place in sys.path if place not in others), folder, *others])
    tops = {name.partition(".")[0] for name in _imported_beside(path)}
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        places = [getattr(loaded := sys.modules[name], "__file__", None), *getattr(loaded, "__path__", ())]
        if any(place and _is_users(place, name) for place in places):
            del sys.modules[name]
    # Not importlib, whose cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _is_users(place: str, module: str) -> bool:
    """An installed package may also lie below a user's folder, in a .venv."""
    own = Path(place).with_suffix("")
    return any(Path(folder, *module.split(".")) in (own, own.parent) for folder in _folders)


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
