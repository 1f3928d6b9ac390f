"""Processes that prepare trials side by side, and then time them one at a time.

Nearly all of a run is compiling, ours and the peers', and a peer keeps its code only in memory.
"""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from polykern.bench.cliffs.trials import Row, Ticket, Trial
from polykern.runtime.threads import available_cores

_MOST_WORKERS, _GPU_BYTES_OF_A_WORKER = 16, 4 << 30
_TRIALS_OF_A_ROUND = 7
"""For each worker. A run that is stopped keeps the rounds that it has timed."""


def rows(tickets: Sequence[Ticket], progress: Callable[[str], None]) -> Iterator[tuple[int, Row]]:
    """Each ticket's position and its row, in any order."""
    gpu = torch.cuda.current_device() if tickets[0].device == "cuda" else None
    count = min(available_cores(), _MOST_WORKERS, len(tickets) // _TRIALS_OF_A_ROUND)
    if gpu is not None:
        count = min(count, torch.cuda.mem_get_info()[0] // _GPU_BYTES_OF_A_WORKER)
    if count < 2:
        for at, ticket in enumerate(tickets):
            progress(f"call {at + 1} of {len(tickets)}")
            yield at, ticket.trial().row()
        return
    context, crew = multiprocessing.get_context("spawn"), {}
    try:
        for _ in range(count):
            near, far = context.Pipe()
            crew[near] = context.Process(target=_work, args=(far, gpu, torch.get_num_threads()))
            crew[near].start()
            far.close()
        size = count * _TRIALS_OF_A_ROUND
        for first in range(0, len(tickets), size):
            positions = range(len(tickets))[first : first + size]
            for at, worker in _prepared([*crew], tickets, positions, progress).items():
                progress(f"timing call {at + 1} of {len(tickets)}")
                worker.send(None)
                yield at, _answer(worker)
    finally:
        for process in filter(lambda each: each.is_alive(), crew.values()):
            process.kill()


def _prepared(
    workers: list[Any], tickets: Sequence[Ticket], positions: range, progress: Callable[[str], None]
) -> dict[int, Any]:
    """The worker that holds each trial, once all are idle."""
    holders: dict[int, Any] = {}
    idle = [*workers]
    for at in positions:
        progress(f"preparing call {at + 1} of {len(tickets)}")
        if not idle:
            idle = wait(workers)
            for worker in idle:
                _answer(worker)
        holders[at] = idle.pop()
        holders[at].send(tickets[at])
    for worker in set(workers) - set(idle):
        _answer(worker)
    return holders


def _answer(worker: Any) -> Any:
    answer = worker.recv()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _work(leader: Any, gpu: int | None, threads: int) -> None:
    """Prepares each ticket that it is sent. For None, it times the oldest trial."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    trials: list[Trial] = []
    while True:
        ticket = leader.recv()
        torch.set_num_threads(1 if ticket else threads)
        try:
            if ticket:
                trials.append(ticket.trial())
            leader.send(None if ticket else trials.pop(0).row())
        except Exception as error:
            leader.send(error)
