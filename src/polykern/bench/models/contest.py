"""Checking and timing several contenders on several workloads.

Compiling, and cuDNN's search, take far longer than timing, so each team of each workload has a
process of its own. They prepare together, as many as the machine holds, and are then timed one at a
time. On a CPU only inductor takes long enough to repay the start of a process.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from polykern.bench.models import agreement, floors
from polykern.bench.models.networks import Contender, Network, Results
from polykern.bench.models.zoo import Workload
from polykern.bench.tables import LAYOUT_NAMES, Settings
from polykern.bench.timing import race, synchronised_time
from polykern.runtime.threads import available_cores

Teams = Sequence[Sequence[Contender]]
"""The contenders of a team share a process."""

STOCK = [Contender("PyTorch", layout) for layout in LAYOUT_NAMES]

_GPU_BYTES_FOR_AN_IMAGE = {True: 110 << 20, False: 30 << 20}
"""What all the contenders of a workload hold together, in training and in inference."""
_INDUCTOR = ("torch.compile", "max-autotune")
_ROUNDS = {"cuda": 2, "cpu": 8}
"""A virtual machine's cores share a cache in some seconds and not in others, which changes the time
of two threads by half. So contenders take many short turns, and all meet both conditions."""
_GPU_CALLS, _GPU_CALLS_OF_ONE_IMAGE, _CPU_SECONDS = 10, 50, 0.08

_networks: dict[tuple[Workload, Contender], Network] = {}
"""Those of this process."""


class _Prepared(NamedTuple):
    results: Results
    first_seconds: float
    peak_bytes: int


@dataclass
class Figures:
    first_seconds: float
    peak_bytes: int
    ms: float = float("inf")


@dataclass
class Outcome:
    workload: Workload
    floor_ms: float = 0.0
    figures: dict[Contender, Figures] = field(default_factory=dict)
    faults: dict[Contender, str] = field(default_factory=dict)
    """Of the contenders that were not timed."""


class Here(Executor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def hold(teams: Mapping[Workload, Teams], settings: Settings) -> Generator[Outcome, None, None]:
    """Stock PyTorch always takes part."""
    cores, threads = available_cores(), torch.get_num_threads()
    for wave in _waves(list(teams), max(1, cores // max(map(len, teams.values())))):
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, threads)
            stack.callback(_forget)
            settings.progress(f"preparing {', '.join(dict.fromkeys(it.model for it in wave))}")
            spawn, helpers = multiprocessing.get_context("spawn"), max(1, 2 * cores // len(wave))
            homes: dict[Workload, dict[Contender, Executor]] = {}
            for workload in wave:
                homes[workload] = {}
                for team in (*teams[workload], STOCK):
                    is_slow = workload.device == "cuda" or team[0].engine in _INDUCTOR
                    is_apart = is_slow and not settings.quick
                    home = ProcessPoolExecutor(1, spawn) if is_apart else Here()
                    homes[workload] |= dict.fromkeys(team, home)
            stack.callback(shut_down, {home for each in homes.values() for home in each.values()})
            yield from _hold_wave(homes, helpers, settings)


def shut_down(homes: set[Executor]) -> None:
    """All at once, since a process that holds a GPU takes seconds to end."""
    with ThreadPoolExecutor(len(homes)) as waiters:
        for home in homes:
            waiters.submit(home.shutdown, cancel_futures=True)


def _waves(workloads: Sequence[Workload], most: int) -> Iterator[list[Workload]]:
    on_gpu = workloads[0].device == "cuda"
    wave, room = list[Workload](), torch.cuda.mem_get_info()[0] if on_gpu else float("inf")
    for workload in workloads:
        need = sum(
            _GPU_BYTES_FOR_AN_IMAGE[it.training] * it.batch_size * it.dtype.itemsize / 2
            for it in (*wave, workload)
        )
        if wave and (len(wave) == most or need > room):
            yield wave
            wave = []
        wave.append(workload)
    yield wave


def _hold_wave(
    homes: dict[Workload, dict[Contender, Executor]], helpers: int, settings: Settings
) -> Iterator[Outcome]:
    preparing = {
        (workload, contender): home.submit(_prepare, workload, contender, helpers)
        for workload, its_homes in homes.items()
        for contender, home in its_homes.items()
    }
    references = {workload: agreement.reference(_task(workload)) for workload in homes}
    outcomes = [Outcome(workload) for workload in homes]
    for outcome in outcomes:
        workload = outcome.workload
        stock = preparing[workload, STOCK[-1]].result().results
        for contender in homes[workload]:
            _check(outcome, contender, preparing[workload, contender], stock, references[workload])
    for outcome in outcomes:  # only now is the machine quiet
        workload = outcome.workload
        settings.progress(f"timing {workload.model}")
        torch.set_num_threads(workload.threads)
        outcome.floor_ms = floors.floor_ms(_task(workload))
        for _ in range(1 if settings.quick else _ROUNDS[workload.device]):
            for contender, figures in outcome.figures.items():
                timing = homes[workload][contender].submit(_ms, workload, contender, settings.quick)
                figures.ms = min(figures.ms, timing.result())
        yield outcome


def _check(
    outcome: Outcome, contender: Contender, future: Future[_Prepared], *standards: Results
) -> None:
    if (error := future.exception()) is not None:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        outcome.faults[contender] = f"fails with {cause}"
        return
    prepared, (stock, exact) = future.result(), standards
    if fault := agreement.judge(prepared.results, stock, exact, outcome.workload.dtype).fault:
        outcome.faults[contender] = fault
    else:
        outcome.figures[contender] = Figures(prepared.first_seconds, prepared.peak_bytes)


_task = functools.cache(Workload.task)


def _forget() -> None:
    _networks.clear()
    _task.cache_clear()
    torch.compiler.reset()


def _prepare(workload: Workload, contender: Contender, helpers: int) -> _Prepared:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(helpers))
    torch.set_num_threads(workload.threads)
    with _at_its_best():
        network = _networks[workload, contender] = Network(_task(workload), contender)
        first = network.warm_up()
        peak = network.peak_bytes()
        prepared = _Prepared(network.results(), first, peak)
    if workload.device == "cuda":
        torch.cuda.empty_cache()
    return prepared


def _ms(workload: Workload, contender: Contender, quick: bool) -> float:
    step = _networks[workload, contender].step
    if workload.device == "cpu":
        return race({"step": step}, 1e-4 if quick else _CPU_SECONDS)["step"] / 1e3
    with _at_its_best():
        if workload.batch_size == 1:  # a server waits for each result
            return synchronised_time(step, 1, _GPU_CALLS_OF_ONE_IMAGE) / 1e3
        taken = synchronised_time(step, _GPU_CALLS, 1) / 1e3
    torch.cuda.empty_cache()
    return taken


def _at_its_best() -> contextlib.AbstractContextManager[Any]:
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)
