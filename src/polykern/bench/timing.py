"""Clocks and floors. Times are microseconds, and always include allocating the result."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from polykern.core.integers import clamp

Job = Callable[[], object]

_LARGER_THAN_L2 = 300_000_000
_ENOUGH_MICROSECONDS = 100_000
_BATCH_MICROSECONDS = 8000
_GPU_CALLS, _LEAST_GPU_ROUNDS = 8, 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def _keep_heap_mapped() -> None:
    """Otherwise glibc returns large blocks to the system, and page faults swamp every contender."""
    library = ctypes.CDLL(None)
    if hasattr(library, "mallopt"):
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def race(jobs: Mapping[str, Job], seconds: float = 0.25, rounds: int = 7) -> dict[str, float]:
    """The least wall time of each CPU job, taking turns so that noise falls on all alike.

    A job stops after `seconds`, once a run besides its first has spent little time in the system,
    which faults pages in while the heap grows. Otherwise it stops after ten times as long.
    """
    _keep_heap_mapped()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    settled = set()
    for _ in range(rounds):
        for name, job in jobs.items():
            for _ in range(5):
                if sum(times[name]) > seconds * (1 if name in settled else 10):
                    break
                system, start = _system_seconds(), time.perf_counter()
                job()
                times[name].append(time.perf_counter() - start)
                if len(times[name]) > 1 and _system_seconds() - system < times[name][-1] / 4:
                    settled.add(name)
    return {name: min(taken) * 1e6 for name, taken in times.items()}


def _system_seconds() -> float:
    return os.times().system


def copies_beyond_cache(nbytes: int) -> int:
    """How many sets of inputs together overflow a GPU's L2 cache."""
    return clamp(_LARGER_THAN_L2 // max(nbytes, 1) + 1, 3, 24)


def graph_time(jobs: Sequence[Job], repeats: int = 7) -> float:
    """Device time a job: the median replay of a CUDA graph of them all, each on its own inputs."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        jobs[0]()
        side.synchronize()
        # torch.cuda.graph() would also collect garbage and empty the allocator, for each figure.
        # In a stricter mode, JAX's threads or a finaliser could break it by freeing memory.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            results = [job() for job in jobs]
        finally:  # a capture left open would fail most later GPU calls of the process
            graph.capture_end()
    (once,) = _replay_times(graph, 1)
    times = _replay_times(graph, 1 + clamp(int(_ENOUGH_MICROSECONDS / max(once, 1)), 1, repeats))
    return float(statistics.median(times[1:])) / len(results)


def _replay_times(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    """The replays are queued together, so only the first includes the host's time to launch it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def synchronised_time(job: Job, calls: int = 20, repeats: int = 3) -> float:
    """Wall time a call of a GPU job, host work and waits included: the best of some batches."""
    job()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            job()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return min(times)


def synchronised_race(jobs: Mapping[str, Job], seconds: float = 0.3) -> dict[str, float]:
    """`synchronised_time` of each job, taking turns so that the host's noise falls on all alike."""
    times = {name: synchronised_time(job, 1, 1) for name, job in jobs.items()}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, job in jobs.items():
            calls = clamp(int(_BATCH_MICROSECONDS / times[name]), 1, 100)
            times[name] = min(times[name], synchronised_time(job, calls, 1))
    return times


def wall_times(jobs: Mapping[str, Job], device: str, seconds: float) -> dict[str, float]:
    """Each job's best time in milliseconds, host work included.

    On a CPU each gets `seconds`. On a GPU they share them, in turns of a few queued calls.
    """
    if device == "cpu":
        return {name: taken / 1e3 for name, taken in race(jobs, seconds).items()}
    rounds, end = list[dict[str, float]](), time.perf_counter() + seconds
    while len(rounds) < _LEAST_GPU_ROUNDS or time.perf_counter() < end:
        rounds.append({name: synchronised_time(job, _GPU_CALLS, 1) for name, job in jobs.items()})
    return {name: min(times[name] for times in rounds) / 1e3 for name in jobs}


@functools.cache
def _gpu_bytes_per_microsecond() -> float:
    # An elementwise kernel, because a captured copy runs on the slower copy engine.
    sources = [torch.rand(1 << 26, device="cuda") for _ in range(3)]
    return 2 * sources[0].nbytes / graph_time([source.neg for source in sources])


def memory_floor(nbytes: int, device: str) -> float:
    """The time to move `nbytes`, reads and writes together, at this machine's measured speed."""
    if device == "cuda":
        return nbytes / _gpu_bytes_per_microsecond()
    source = torch.ones(max(nbytes // 8, 1))
    destination = torch.empty_like(source)
    return race({"copy": lambda: destination.copy_(source)}, seconds=0.05)["copy"]
