"""Runs a kernel's tasks on several threads: PyTorch's OpenMP team, or else a pool of our own."""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from polykern.runtime import stacks
from polykern.runtime.threads import get_num_threads, has_openmp_threads

Entry = Callable[[bytes], int]

_jobs: queue.SimpleQueue[tuple[Entry, bytes]] = queue.SimpleQueue()
_workers: list[threading.Thread] = []
_give_way = getattr(os, "sched_yield", None) or functools.partial(time.sleep, 0)


def run(entry: Entry, block: bytes, tasks: int) -> None:
    """Return once every task has finished. The block's counters are written in place."""
    threads = 1 if tasks == 1 else get_num_threads()
    if threads == 1:
        entry(block)
    elif "torch" in sys.modules and (parallel := _openmp_parallel()) is not None:
        # Always the whole team: libgomp ends and restarts threads when its size changes.
        parallel(entry, block, threads, 0)
    else:
        _run_on_pool(entry, block, min(threads, tasks) - 1)


@functools.cache
def _openmp_parallel() -> Any:
    """GOMP_parallel of the OpenMP runtime that PyTorch is linked to, if its team can serve."""
    if not has_openmp_threads() or stacks.of_openmp() < stacks.AMPLE:
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__, os.RTLD_NOLOAD | os.RTLD_LAZY)
        parallel = library.GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _run_on_pool(entry: Entry, block: bytes, helpers: int) -> None:
    """The caller works too. A helper that wakes late finds no task, and touches only the block."""
    try:
        _grow_pool(helpers)
        for _ in range(min(helpers, len(_workers))):
            _jobs.put((entry, block))
        while not entry(block):
            _give_way()
    except BaseException:
        # After Ctrl-C the arrays may be freed, so no helper may still be inside the kernel.
        while not entry(block):
            _give_way()
        raise


def _grow_pool(size: int) -> None:
    while len(_workers) < size:
        worker = threading.Thread(target=_serve, name="polykern", daemon=True)
        try:
            stacks.with_ample_stack(worker.start)
        except RuntimeError:  # at a thread limit or at exit, the caller does the work
            return
        _workers.append(worker)


def _serve() -> None:
    while True:
        entry, block = _jobs.get()
        entry(block)


def _forget_threads() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _workers.clear()
    _openmp_parallel.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
