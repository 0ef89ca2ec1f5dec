"""A process as one rank of a job, whoever started it: joining the others, and ending together with them."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from ...core import ranks
from ...core.errors import JobError, RunError, UserError, exit_status, message_of
from .. import tracebacks
from ..jobs import trainer_options
from .failure import Failure

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from ...core.config import JobConfig

FOREVER = timedelta(days=365)
SECONDS_BETWEEN_BEATS = 0.2
SILENCE = timedelta(minutes=15)  # After which a rank that still has its connections counts as lost.
SECONDS_TO_STOP = 10  # For a rank to come to an end by itself, once another has failed.
LOST = "Another process of this job was killed, or its node was lost. One cause is running out of main memory."
# With these, accelerate would shard the model by settings that are in no recipe.
FOREIGN_SETTINGS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")


def report(error: BaseException) -> int:
    """Show the error that ended the command, once on each node, and give the exit status."""
    if not ranks.connected() or os.environ["LOCAL_RANK"] == "0":
        if tracebacks.are_shown():
            traceback.print_exception(error)
        print(f"prefloop: {message_of(error)}", file=sys.stderr, flush=True)
    return exit_status(error)


@dataclass
class _ThisRank:
    """What lasts as long as the process, like torch's process groups: a rank joins once, and may then run many jobs."""

    heartbeats: Any = None
    """The process group in which the ranks' watches talk."""
    report: Callable[[BaseException], int] = report
    """Makes an error known, and gives the exit status, when this rank has to be stopped."""
    is_watched: bool = False
    """Whether it is inside `together`. Two watches would mix up each other's heartbeats."""


_this_rank = _ThisRank()


def join(config: JobConfig, report: Callable[[BaseException], int] = report) -> None:
    """Take this rank's device and connect to the others. A rank that has to be stopped exits as `report` says."""
    if ranks.connected():
        return
    if foreign := [name for name in FOREIGN_SETTINGS if os.environ.get(name, "").lower() == "true"]:
        raise UserError(f"is set in the recipe, and not in accelerate's config ({foreign[0]} is set)", key="deepspeed")
    import torch
    import torch.distributed as dist

    options = trainer_options(config)
    if on_gpu := not options.get("use_cpu") and torch.cuda.is_available():
        first, devices = int(os.environ["LOCAL_RANK"]) * config.launch.devices, config.launch.devices
        if first + devices > (visible := torch.cuda.device_count()):
            raise UserError(f"this node has more processes than its {visible} GPUs can take", key="launch.processes")
        torch.cuda.set_device(first)
    else:
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    if not dist.is_initialized():
        backend = options.get("ddp_backend") or ("nccl" if on_gpu else "gloo")
        dist.init_process_group(backend, timeout=timedelta(seconds=options.get("ddp_timeout", 1800)))
    ranks.connect(dist.new_group(backend="gloo", timeout=FOREVER))
    _this_rank.heartbeats = dist.new_group(backend="gloo", timeout=SILENCE)
    _this_rank.report = report


@contextmanager
def together(before_exit: Callable[[BaseException], None] = lambda _: None) -> Generator[None]:
    """Wait at the end of the block for all ranks. If it fails on one, raise that error on all.

    A rank that is then stuck, in a collective or in long work, calls `before_exit`, and its process ends.
    """
    if not ranks.connected() or _this_rank.is_watched:
        yield
        return
    _this_rank.is_watched = True
    watch = _Watch(before_exit)
    watch.start()
    try:
        yield
    except BaseException as error:
        watch.failure = _failure_here(error)
    watch.ended.set()
    while watch.is_alive():
        with suppress(KeyboardInterrupt):  # A launcher signals all ranks when it sees one fail.
            watch.join()
    _this_rank.is_watched = False
    if watch.outcome:
        raise watch.outcome


class _Watch(threading.Thread):
    """Tells the other ranks several times a second how this one is doing. A dead rank's connections close at once."""

    def __init__(self, before_exit: Callable[[BaseException], None]) -> None:
        super().__init__(daemon=True)
        self._before_exit, self.ended = before_exit, threading.Event()
        self.failure: Failure | None = None
        self.outcome: BaseException | None = None

    def run(self) -> None:
        try:
            self.outcome = self._first_failure()
        except RuntimeError as error:
            self.outcome = RunError(LOST)
            self.outcome.__cause__ = error
        if self.outcome and not self.ended.wait(SECONDS_TO_STOP):
            try:
                self._before_exit(self.outcome)
            finally:
                leave(_this_rank.report(self.outcome))

    def _first_failure(self) -> BaseException | None:
        """Exchange heartbeats until a rank has failed, or all have ended."""
        import torch
        import torch.distributed as dist

        while True:
            working = not self.ended.wait(SECONDS_BETWEEN_BEATS)
            # While ZeRO-3 loads a model, a tensor without a device goes to the GPU, in every thread.
            flags = torch.tensor([int(working), int(self.failure is not None)], device="cpu")
            dist.all_reduce(flags, dist.ReduceOp.MAX, _this_rank.heartbeats)
            any_working, any_failed = flags.tolist()
            if any_failed:
                failures: list[Any] = [None] * ranks.count()
                dist.all_gather_object(failures, self.failure, _this_rank.heartbeats)
                return next(filter(None, failures)).as_error()
            if not any_working:
                return None


def _failure_here(error: BaseException) -> Failure:
    """The error as the other ranks get it. A job's error on a later rank says which."""
    failure = Failure.of(error, ranks.index())
    if isinstance(error, JobError) and not ranks.is_first():
        return replace(failure, message=f"{failure.message} (on rank {ranks.index()})")
    return failure


def leave(status: int) -> NoReturn:
    """End this rank without taking its connections down in order, which would wait for ranks that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def outlive_launcher() -> None:
    """Go on in a child process, which may finish a checkpoint after the launcher has killed this one.

    torchrun kills its ranks 30 seconds after it has passed SIGTERM on. Killed without that warning, the child ends too.
    """
    reader, writer = os.pipe()
    if child := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.write(writer, b"!"))
        signal.signal(signal.SIGINT, lambda *_: os.kill(child, signal.SIGINT))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.close(writer)
    os.setsid()

    def follow() -> None:
        os.kill(os.getpid(), signal.SIGTERM if os.read(reader, 1) else signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()
