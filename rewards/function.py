"""`reward=function`: a Python function of the user's."""

import copy
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import field_validator

from ..data.config import Fingerprint
from ..data.errors import UserError
from ..data.files import file_fingerprint
from ..data.records import Group, as_text, digest
from .interface import RewardKind, Score


def _code_fingerprint(target: str) -> str:
    file, _, name = target.rpartition(":")
    own, path = file_fingerprint(file), Path(file).expanduser()
    beside = ModuleFinder([str(path.parent)])
    with suppress(SyntaxError, ImportError):  # Reported when the file is loaded.
        beside.run_script(str(path))
    imported: Any = [module for key, module in sorted(beside.modules.items()) if key != "__main__"]
    return f"{name} in xxh3:{digest([own, *(file_fingerprint(m.__file__) for m in imported if m.__file__)])}"


class FunctionRewardConfig(RewardKind):
    kind: Literal["function"] = "function"
    target: Annotated[str, Fingerprint(_code_fingerprint)]
    """FILE.py:NAME. NAME(prompt, responses) returns a float, or None, for each. It gets `meta` if it declares it."""

    @field_validator("target")
    @classmethod
    def _file_and_name(cls, target: str) -> str:
        file, _, name = target.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise ValueError("must have the form FILE.py:NAME")
        return target

    @property
    def sees_order(self) -> bool:
        return True

    def check(self, groups: Sequence[Group]) -> None:
        self.load()

    def load(self) -> "FunctionReward":
        file, _, name = self.target.rpartition(":")
        path = Path(file).expanduser().resolve()
        try:
            module = _import(path, file_fingerprint(path))
        except Exception as error:
            raise UserError(f"reward.target: {file} did not load: {_describe(error)}") from error
        if not callable(function := getattr(module, name, None)):
            raise UserError(f"reward.target: {file} has no function {name}")
        return FunctionReward(function)


class FunctionReward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._wants_meta = "meta" in inspect.signature(function).parameters

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [self._score(group) for group in groups]

    def _score(self, group: Group) -> list[Score]:
        texts = [as_text(response) for response in group.responses]
        meta = {"meta": copy.deepcopy(group.meta)} if self._wants_meta else {}
        try:
            values = self._function(copy.deepcopy(group.prompt), texts, **meta)
        except Exception as error:
            raise UserError(f"reward.target: failed on row {group.id}: {_describe(error)}") from error
        try:
            scores = [Score(None, "the function returned None") if v is None else Score.of(float(v)) for v in values]
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(group.responses) or isinstance(values, str | dict):
            raise UserError(
                f"reward.target: must return a number or None for each of the {len(group.responses)} responses "
                f"of row {group.id}, and returned {values!r:.80}"
            )
        return scores


@cache
def _import(path: Path, fingerprint: str) -> ModuleType:
    module = ModuleType(f"prefloop_reward_{digest([str(path), fingerprint])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # It may import the files beside it, as a script can.
    # Not importlib, whose cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
