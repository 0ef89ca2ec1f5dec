"""CUDA graphs, which replay the kernels that were captured, on the same memory."""

from contextlib import contextmanager
from itertools import count

from . import activity, capture, faults, memory, streams

_pools = count(1)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._recording, self._pool = None, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}.")
        if self._recording or capture.active:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph, or a capture is under way.")
        if isinstance(streams.current_stream(), streams.DefaultStream):
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        capture.active, self._pool = capture.Recording(), pool or graph_pool_handle()

    def capture_end(self):
        recording, capture.active = capture.active, None
        if recording is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a capture under way.")
        recording.undo()
        if recording.error:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._recording = recording

    def replay(self):
        if not self._recording:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        activity.launch("graph")
        if not faults.strikes("graph"):
            self._recording.replay()

    def reset(self):
        self._recording = None

    def pool(self):
        return self._pool


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    memory.empty_cache()
    with streams.stream(stream or streams.Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def graph_pool_handle():
    return 0, next(_pools)


def is_current_stream_capturing():
    return capture.active is not None
