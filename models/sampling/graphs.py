"""Replaying a decoding step as a CUDA graph, in place of launching its kernels one by one. Imports only torch."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..kernels.chosen import difference, failure


class GraphedStep:
    """Calls `step`, whose inputs are tensors that the caller changes in place. Calling it twice must do no harm.

    The first call runs the step and captures it. The second holds the graph against the step, on the inputs as they
    are by then, and later ones replay it. After any `problem`, every call is the step itself.
    """

    def __init__(self, step: Callable[[], Tensor], is_static: Callable[[], bool], device: torch.device) -> None:
        """`is_static` says, after a step, whether that read nothing but those tensors."""
        self._step, self._is_static, self._device = step, is_static, device
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self.is_proven = False
        self.problem: str | None = None

    def __call__(self) -> Tensor:
        """Run or replay the step. The result is valid until the next call."""
        if self.problem:
            return self._step()
        if self._captured is None:
            return self._run_and_capture()
        graph, output = self._captured
        if self.is_proven:
            graph.replay()
            return output
        try:
            graph.replay()
        except Exception as error:
            self.problem = failure(error)
        expected = self._step()  # Last, so that it is the step's own keys and values that stay.
        self.problem = self.problem or difference([output], [expected])
        self.is_proven = not self.problem
        return expected

    def _run_and_capture(self) -> Tensor:
        main, side = torch.cuda.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):  # Libraries set up their buffers for a stream at its first use.
            result, has_waited = _noting_waits(self._step)
            # A capture that fails can leave CUDA's generator unusable, so none is tried that is known to fail.
            if has_waited:
                self.problem = "the model waits for the GPU within a step"
            elif not self._is_static():
                self.problem = "its attention is not fused"
            else:
                self._capture(side)
        main.wait_stream(side)
        return result

    def _capture(self, stream: torch.cuda.Stream) -> None:
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = self._step()
            self._captured = graph, output
        except Exception as error:
            self.problem = failure(error)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _noting_waits(step: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Run a step, and say whether it waited for the GPU.

    torch's debug mode holds for all threads, so it must only warn: a retriever may be at work in another.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, any("called a synchronizing" in str(warning.message) for warning in caught)
