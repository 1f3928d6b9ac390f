"""The memory that recordings share, and the capture of CUDA graphs into it."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from polykern.backends.cuda import driver
from polykern.frontends.torch import private

Result = TypeVar("Result")

_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class Arena:
    """A private pool of PyTorch's allocator. Its graphs overlay each other, so they take turns."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nbytes = 0
        self.tenant: Callable[[], object] = lambda: None
        """A weak reference to the call whose backward pass still needs what lies here."""
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor: torch.cuda.CUDAGraph | None = None
        self._stream = _own_stream(device)
        weakref.finalize(self, _spare_streams[device.index].append, self._stream)
        self._turn_ended = torch.cuda.Event()
        self._last_stream = torch.cuda.current_stream(device)

    @staticmethod
    def is_capturing() -> bool:
        return bool(private.is_capturing())

    @staticmethod
    def available_bytes(device: torch.device) -> int:
        """What the device and PyTorch's cache have free, the arenas included."""
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached

    def begin_turn(self) -> None:
        if private.current_stream(self.device.index) != self._last_stream.cuda_stream:
            self._last_stream = torch.cuda.current_stream(self.device)
            self._last_stream.wait_event(self._turn_ended)

    def end_turn(self) -> None:
        self._turn_ended.record(self._last_stream)

    def run_uncaptured(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Run autograd nodes that were made during a capture, which keep to its stream."""
        with self._on_own_stream() as callers:
            tensors = work()
        for tensor in tensors:
            if tensor is not None and tensor.layout == torch.strided:
                tensor.record_stream(callers)
        return tensors

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Record `work` without running it. Gives the function that launches it, and its result."""
        graph = torch.cuda.CUDAGraph()
        with self._on_own_stream(), _without_collections():
            # The pool cannot use what the warm-up left in the cache, nor free it during a capture.
            torch.cuda.synchronize(self.device)
            private.clear_cublas_workspaces()
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved(self.device)
            marker = torch.empty(1, device=self.device)
            with torch.inference_mode(False):  # the generator makes tensors that outlive this
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
                self._check_capture()
            except BaseException:
                self._mend_capture(marker)
                raise
            finally:
                graph.capture_end()
                self._anchor = self._anchor or graph  # PyTorch closes a pool with its last graph
                private.clear_cublas_workspaces()  # the capture's lies in the pool
                self.nbytes += max(0, torch.cuda.memory_reserved(self.device) - before)
        return graph.replay, result

    def _check_capture(self) -> None:
        status = driver.checked("cuStreamIsCapturing", self._stream.cuda_stream)
        if status != driver.api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise RuntimeError("the capture was interrupted")

    def _mend_capture(self, marker: torch.Tensor) -> None:
        """Put a trivial capture in the place of one that has failed.

        If `capture_end` raised, PyTorch would leave its allocators and generators capturing.
        """
        api, stream = driver.api(), self._stream.cuda_stream
        status, abandoned = api.cuStreamEndCapture(stream)
        if not status:
            api.cuGraphDestroy(abandoned)
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.checked("cuStreamBeginCapture", stream, relaxed)
        with contextlib.suppress(RuntimeError):  # a launch collects the runtime's last error
            marker.fill_(1)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[torch.cuda.Stream]:
        callers = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield callers
        finally:
            callers.wait_stream(self._stream)


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch deals out 32 streams in turn, and a capture would swallow a sharer's work."""
    if spare := _spare_streams[device.index]:
        return spare.pop()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the context current on this thread
        flags = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
        return torch.cuda.ExternalStream(int(driver.checked("cuStreamCreate", flags)), device)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting some dead CUDA graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
