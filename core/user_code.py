"""A function in a file of the user's, named in a recipe as FILE.py:NAME."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from .caching.held_inputs import held_value, hold_value
from .config import Fingerprint
from .errors import RunError, UserCodeError, UserError
from .files import digest, file_fingerprint

MODULE_PREFIX = "prefloop_user_"  # Of the name that a user's file has in sys.modules.


class _Finder(ModuleFinder):
    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        try:
            return super().import_module(partname, fqname, parent)
        except AttributeError:  # It does not know folders without an __init__.py.
            module: Any = self.add_module(fqname)
            module.__path__ = [str(Path(place, partname)) for place in (parent.__path__ if parent else self.path)]
            return module


def _imported_beside(path: Path) -> dict[str, str]:
    """The file of each module that this file imports from its own folder, directly or not."""
    finder: Any = _Finder([str(path.parent)])
    with suppress(SyntaxError, ImportError, FileNotFoundError):  # Reported when the file is loaded.
        finder.run_script(str(path))
    files = {name: module.__file__ for name, module in sorted(finder.modules.items())}
    return {name: file for name, file in files.items() if file and name != "__main__"}


def _code_digest(path: Path) -> str:
    """A hash of the file, and of the files that it imports from its folder."""
    found = digest([file_fingerprint(path), *map(file_fingerprint, _imported_beside(path).values())])
    hold_value(_as_input(path), found)
    return found


def _held_digest(path: Path) -> str:
    """The hash that the code had when the run began, whatever has become of its files."""
    return held_value(_as_input(path)) or _code_digest(path)


def _as_input(path: Path) -> str:
    return f"The code of {path.resolve()}"


def _fingerprint(target: str) -> str:
    file, _, name = target.rpartition(":")
    return f"{name} in xxh3:{_held_digest(Path(file).expanduser())}"


def _file_and_name(target: str) -> str:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("must have the form FILE.py:NAME")
    return target


CODE = Fingerprint(_fingerprint)
Target = Annotated[str, AfterValidator(_file_and_name)]


def load_function(key: str, target: str) -> Callable[..., Any]:
    """Import the function that `target` names. `key` is the recipe key that holds it, for messages."""
    file, _, name = target.rpartition(":")
    path = Path(file).expanduser().resolve()
    try:
        module = _import(path)
    except RunError:
        raise
    except Exception as error:
        raise UserCodeError(f"{file} did not load: {describe(error)}", key=key) from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{file} has no function {name}", key=key)
    return function


def _import(path: Path) -> ModuleType:
    """Import a user's file, which may import the files beside it as a script can. It runs again only after an edit.

    A run keeps the code that it began with. If that was not imported before an edit, the run stops.
    """
    name, folder = MODULE_PREFIX + digest([str(path), _held_digest(path)]), str(path.parent)
    other_folders = _user_folders() - {folder}
    _search_before(folder, other_folders)
    if getattr(sys.modules.get(name), "__prefloop_loaded__", False):
        _forget_namesakes(path, other_folders)
        return sys.modules[name]
    _code_digest(path)  # Stops the run if the files are no longer those that it began with.
    _forget_namesakes(path, other_folders | {folder})  # The edit may have been to a file beside it.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Not importlib, whose cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    vars(module)["__prefloop_loaded__"] = True
    return module


def _user_folders() -> set[str]:
    """The folders of the users' files that this process has imported, or has tried to."""
    files = [module.__file__ for name, module in sys.modules.copy().items() if name.startswith(MODULE_PREFIX)]
    return {str(Path(file).parent) for file in files if file}


def _search_before(folder: str, other_folders: set[str]) -> None:
    """Put a folder on sys.path: after the installed packages, and before the folders of other users' files."""
    others = [place for place in sys.path if place in other_folders]
    rest = [place for place in sys.path if place not in other_folders]
    sys.path[:] = dict.fromkeys([*rest, folder, *others])


def _forget_namesakes(path: Path, folders: set[str]) -> None:
    """Unload the modules from `folders` that have the name of one which the file imports from beside it."""
    top_names = {name.partition(".")[0] for name in _imported_beside(path)}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in top_names and _is_from(folders, name, module):
            del sys.modules[name]


def _is_from(folders: set[str], name: str, module: ModuleType) -> bool:
    """Whether a module was found in one of the folders. An installed package may lie deeper in one, in a .venv."""
    expected = {Path(folder, *name.split(".")) for folder in folders}
    places = filter(None, [getattr(module, "__file__", None), *getattr(module, "__path__", ())])
    return any(expected & {Path(place).with_suffix(""), Path(place).parent} for place in places)


def describe(error: Exception) -> str:
    """An error of a user's code in one line, with the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
