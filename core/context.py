"""The settings that hold throughout a job, for code that is too far from its config to be passed them.

They are scoped to a `with` block and to its thread. Coroutines inherit them, as do the threads of `thread_pool`.
"""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol


class ShardedModels(Protocol):
    """The models of a job under ZeRO-3. `models/loading/sharding.py` implements and explains it."""

    def loading(self, dtype: Any) -> AbstractContextManager[None]: ...
    def register(self, model: Any) -> None: ...
    def weights_on_demand(self) -> AbstractContextManager[None]: ...
    def bytes_still_to_gather(self) -> int: ...


@dataclass(frozen=True)
class Engines:
    """The vLLM servers that a job uses. `llm/vllm/` starts them."""

    folder: Path = Path("vllm")
    """For their logs, and for weights on their way to them."""
    training_gpus: int = 0
    """How many of each node's GPUs, from the first on, a trainer has."""
    judges: dict[str, Any] = field(default_factory=dict)
    """Those that judge, so that two uses of one model share one."""
    ends: list[Callable[[], None]] = field(default_factory=list)
    """What ends each, or leaves one that is not ours as it was found."""

    def end(self) -> None:
        """End them all. A judge's starts again when it is asked."""
        with ExitStack() as stack:
            for end in self.ends:
                stack.callback(end)


@dataclass(frozen=True)
class Activity:
    """What a job is doing, for its log and its report. Each entry says one thing in a few words."""

    under_way: list[Callable[[], str]] = field(default_factory=list)
    spending: list[Callable[[], str]] = field(default_factory=list)


@dataclass(frozen=True)
class JobContext:
    """The defaults hold outside any job."""

    trust_remote_code: bool = False
    """Whether the code that comes with a model may run."""
    devices: int = 1
    """How many GPUs the layers of a frozen model are spread over."""
    quantization: str | None = None
    """The key of that name, in a job that trains nothing. It then holds for every model that loads."""
    model_format: int | None = None
    """The `format_version` of the checkpoint from which a training job resumes."""
    started: datetime | None = None
    """When the run first started. Chat templates write this date, so a run resumed later has the same prompts."""
    read_only_caches: bool = False
    """Whether the caches on disk are only read, as in a dry run."""
    sharded_models: ShardedModels | None = None
    """Set under ZeRO-3."""
    deepspeed_cleanup: ExitStack | None = None
    """Under DeepSpeed: what to undo when the job ends, so that the same ranks can run another."""
    engines: Engines = field(default_factory=Engines)
    before_sampling: list[Callable[[bool], None]] | None = None
    """The checks of servers that wait until a policy is about to sample. See `llm.endpoint.before_sampling`."""
    held_inputs: dict[str, str] = field(default_factory=dict)
    """What the run's inputs were when it began. See `core/caching/held_inputs.py`."""
    records_inputs: bool = False
    activity: Activity = field(default_factory=Activity)


_context = ContextVar("job context", default=JobContext())  # noqa: B039 (it is frozen)


def current_context() -> JobContext:
    return _context.get()


@contextmanager
def changed_context(**fields: Any) -> Generator[None]:
    """Give these fields of the `JobContext` new values for the block."""
    token = _context.set(replace(_context.get(), **fields))
    try:
        yield
    finally:
        _context.reset(token)


def thread_pool(threads: int, name: str = "") -> ThreadPoolExecutor:
    """Make a pool whose threads have the present context. Those of a plain pool would have the defaults."""
    return ThreadPoolExecutor(threads, name, initializer=_context.set, initargs=(_context.get(),))
