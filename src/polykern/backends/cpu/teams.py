"""Runs launches on several threads: PyTorch's OpenMP team, or else a pool of our own."""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from polykern.backends.cpu import sharing
from polykern.runtime import stacks
from polykern.runtime.threads import get_num_threads, has_openmp_threads

_jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
_workers: list[threading.Thread] = []


def run(records: bytes, most_tasks: int) -> None:
    """Return once every launch has finished. The records are as `sharing` describes them."""
    threads = 1 if most_tasks <= 1 else get_num_threads()
    if threads == 1:
        _loop()(_header(1) + records)
    elif "torch" in sys.modules and (openmp := _openmp()) is not None:
        # Always the whole team: libgomp ends and restarts threads when its size changes.
        parallel, rank = openmp
        parallel(_loop(), _header(threads, rank) + records, threads, 0)
    else:
        threads = min(threads, most_tasks)
        _run_on_pool(_header(threads) + records, threads - 1)


def address_of(held: Any) -> int:
    """Of bytes, or of a ctypes array or function. An integer is an address already."""
    return ctypes.cast(held, ctypes.c_void_p).value or 0


@functools.cache
def give_way() -> int:
    """The address of a function that lets another thread have this core."""
    if sys.platform == "win32":
        return address_of(ctypes.WinDLL("kernel32").SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


@functools.cache
def _header(threads: int, rank: int = 0) -> bytes:
    return sharing.header(threads, give_way(), rank)


@functools.cache
def _loop() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(sharing.LOOP.address)


@functools.cache
def _openmp() -> tuple[Any, int] | None:
    """GOMP_parallel and omp_get_thread_num of PyTorch's OpenMP runtime, if its team can serve."""
    if not has_openmp_threads() or stacks.of_openmp() < stacks.AMPLE:
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__, os.RTLD_NOLOAD | os.RTLD_LAZY)
        parallel, rank = library.GOMP_parallel, library.omp_get_thread_num
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel, address_of(rank)


def _run_on_pool(block: bytes, helpers: int) -> None:
    """The caller works too. A helper that wakes late finds no task, and touches only the block."""
    loop = _loop()
    try:
        _grow_pool(helpers)
        for _ in range(min(helpers, len(_workers))):
            _jobs.put(block)
        loop(block)
    except BaseException:
        # After Ctrl-C the arrays may be freed, so no helper may still be inside a kernel.
        loop(block)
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
        _loop()(_jobs.get())


def _forget_threads() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _workers.clear()
    _openmp.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
