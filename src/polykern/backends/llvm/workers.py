"""Compiling many kernels at once. llvmlite has one lock, so each thread gets a process to use."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from polykern.backends.llvm import compiler
from polykern.runtime.threads import available_cores

T = TypeVar("T")

_MOST_WORKERS = 12
_KERNELS_PER_WORKER = 3  # starting one takes about as long as compiling two
_SERVE = f"from {__name__} import serve; serve()"


def compile_each(compile_one: Callable[[T], bytes], kernels: Sequence[T]) -> Iterator[bytes]:
    count = min(available_cores(), _MOST_WORKERS, len(kernels) // _KERNELS_PER_WORKER)
    if count < 2 or not os.path.basename(sys.executable or "").lower().startswith("python"):
        yield from map(compile_one, kernels)  # an embedding program could not be a worker
        return
    workers: list[_Worker] = []

    def start() -> None:
        with contextlib.suppress(OSError):
            workers.append(worker := _Worker())
            compiler.DELEGATE.generate = worker.generate

    pool = ThreadPoolExecutor(count, "polykern-compiler", start)
    try:
        yield from pool.map(compile_one, kernels)
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    def generate(self, *request: Any) -> Any:
        """If the worker fails, this process does the work, and so reports any real fault."""
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            return compiler.generate_here(*request)

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()


def serve() -> None:
    """Runs in a worker, until its input ends."""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(compiler.generate_here(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
