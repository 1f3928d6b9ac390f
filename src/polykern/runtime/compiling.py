"""Keeps compilation safe from other threads, from forks, from signals and from the exit."""

from __future__ import annotations

import _imp
import _thread
import atexit
import contextlib
import functools
import gc
import logging  # noqa: F401 - so that a fork takes its lock after ours: an import may need it
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from polykern.runtime import imports, stacks

P = ParamSpec("P")
T = TypeVar("T")

COMPILING = threading.RLock()
"""Held while a kernel is looked up, built and loaded, so that each is built once."""

_IN_LLVM = threading.RLock()
_RELEASES = (_imp.release_lock, _IN_LLVM.release, COMPILING.release)
_MOST_SECONDS_FOR_IMPORTS = 30  # the importing thread may be waiting for the one that forks
_exiting = _collections_paused = False


def calls_llvm(function: Callable[P, T]) -> Callable[P, T]:
    """Runs one such function at a time, where no signal handler can raise inside it.

    llvmlite takes its lock and frees its objects in Python code, so Ctrl-C there could leave the
    lock held for ever. Only the main thread runs handlers: it waits while another does the work.
    The function must not take `COMPILING`, or let an object of llvmlite's reach its caller.
    """

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        def work() -> T:
            with _IN_LLVM:
                return function(*args, **kwargs)

        is_main = threading.get_ident() == threading.main_thread().ident
        is_fit = not is_main and stacks.OWN.size >= stacks.AMPLE
        if is_fit or _exiting or _holds_llvmlite_s_lock():
            return work()
        # A finaliser that ran on the other thread could wait for a lock that this one holds.
        return without_collections(lambda: _on_another_thread(work))

    return shielded


def _holds_llvmlite_s_lock() -> bool:
    """Ctrl-C in another of its users, such as Numba, may have left it with this thread."""
    try:
        return bool(sys.modules["llvmlite.binding.ffi"].lib._lock._lock._is_owned())
    except (KeyError, AttributeError):
        return False


def without_collections(work: Callable[[], T]) -> T:
    global _collections_paused
    if not gc.isenabled():
        return work()
    try:
        _collections_paused = True
        gc.disable()
        return work()
    finally:
        _collections_paused = False
        gc.enable()


def _on_another_thread(work: Callable[[], T]) -> T:
    # `Thread` and `Future` also handle their locks in Python code. These two are written in C.
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def report() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    try:
        stacks.with_ample_stack(lambda: _thread.start_new_thread(report, ()))
    except RuntimeError:  # at a thread limit
        return work()
    result: T
    result, error = outcome.get()
    if error is not None:
        raise error
    return result


@atexit.register
def _let_compiles_finish() -> None:
    """At exit LLVM destroys its tables, and would crash a daemon thread that was using them."""
    global _exiting
    _exiting = True
    COMPILING.acquire()
    _IN_LLVM.acquire()


def _acquire_despite_signals(lock: Any) -> None:
    """Python would ignore what a handler raises here, and fork without the lock."""
    taken: list[bool] = []
    while not taken:
        try:  # noqa: SIM105 - `suppress` is Python code, where a handler could run too
            taken.extend(map(lock.acquire, [True]))  # no handler runs between taking and noting
        except BaseException:
            pass


def _before_fork() -> None:
    """A child would inherit a held lock for ever. Python's own lock keeps new imports back."""
    end = time.monotonic() + _MOST_SECONDS_FOR_IMPORTS
    while True:
        _acquire_despite_signals(COMPILING)
        _acquire_despite_signals(_IN_LLVM)
        _imp.acquire_lock()
        if not imports.in_progress_elsewhere() or time.monotonic() > end:
            return
        for release in _RELEASES:
            release()
        with contextlib.suppress(BaseException):
            time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: gc.enable() if _collections_paused else None)
    os.register_at_fork(before=_before_fork)
    for _release in _RELEASES:  # one by one, so that no signal handler runs among them
        os.register_at_fork(after_in_parent=_release, after_in_child=_release)
