"""Many launches behind one entry point, so that a team of threads runs them back to back.

A sequence's block has the address of `sched_yield`, and then for each launch its entry point, the
length of its record in slots, and its own block. An entry point of 0 ends it.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.backends.cpu import CpuBackend, lack_of_stack, stack_bytes, teams
from polykern.backends.cpu.emitter import HEADER_SLOTS
from polykern.backends.llvm import linker
from polykern.runtime import stacks
from polykern.runtime.backend import Step

_RECORD_SLOTS = 2
_LINE_SLOTS = 8
_POLLS_BEFORE_YIELDING = 200

# A thread that finds no task polls, so it leaves a launch only when all its tasks have finished.
_SOURCE = f"""
define i32 @polykern_sequence(ptr %block) nounwind {{
start:
  %yield = load ptr, ptr %block
  %first = getelementptr i64, ptr %block, i64 1
  br label %next
next:
  %record = phi ptr [%first, %start], [%following, %finished]
  %entry = load ptr, ptr %record
  %own = getelementptr i64, ptr %record, i64 {_RECORD_SLOTS}
  %ended = icmp eq ptr %entry, null
  br i1 %ended, label %leave, label %work
work:
  %polls = phi i64 [0, %next], [%more, %wait], [%more, %give.way]
  %done = call i32 %entry(ptr %own)
  %is.done = icmp ne i32 %done, 0
  br i1 %is.done, label %finished, label %wait
wait:
  %more = add i64 %polls, 1
  %is.long = icmp ugt i64 %more, {_POLLS_BEFORE_YIELDING}
  %can.yield = icmp ne ptr %yield, null
  %yields = and i1 %is.long, %can.yield
  br i1 %yields, label %give.way, label %work
give.way:
  call i32 %yield()
  br label %work
finished:
  %length.slot = getelementptr i64, ptr %record, i64 1
  %length = load i64, ptr %length.slot
  %following = getelementptr i64, ptr %record, i64 %length
  br label %next
leave:
  ret i32 1
}}
"""
_STUB = linker.Stub("polykern_sequence", _SOURCE)


class Relative(NamedTuple):
    """An address that is an offset from one of those that each run is given."""

    base: int
    offset: int


class LaunchSequence:
    """Each step comes with a value for each of its call's buffers, as `Step.places` counts them."""

    def __init__(self, backend: CpuBackend, launches: Sequence[tuple[Step, Sequence[Any]]]) -> None:
        self._entries = [backend.entry(step.function) for step, _ in launches]  # keeps them loaded
        self._tasks = max(step.tasks for step, _ in launches)
        self._stack = stack_bytes([step for step, _ in launches])
        records, positions, bases = [np.array([_yield_address()])], [], []
        start = 1
        for entry, (step, values) in zip(self._entries, launches, strict=True):
            pack, pick, numbers = step.packing("q" * HEADER_SLOTS)
            picked = list(pick(values))
            for at, value in enumerate(picked):
                if isinstance(value, Relative):
                    positions.append(start + _RECORD_SLOTS + HEADER_SLOTS + at)
                    bases.append(value.base)
                    picked[at] = value.offset
            own = np.frombuffer(pack(0, 0, step.tasks, *picked) + numbers, np.int64)
            # The gap keeps one launch's counters out of the cache line of another's parameters.
            length = _RECORD_SLOTS + len(own) + _LINE_SLOTS
            records += [np.array([_address(entry), length]), own, np.zeros(_LINE_SLOTS, np.int64)]
            start += length
        self._slots = np.concatenate([*records, [0]], dtype=np.int64)
        self._positions, self._bases = np.array(positions, np.intp), np.array(bases, np.intp)

    def __call__(self, bases: list[int], stream: int) -> None:
        if self._stack > stacks.OWN.size:
            raise lack_of_stack(self._stack)
        slots = self._slots.copy()
        slots[self._positions] += np.array(bases, np.int64)[self._bases]
        teams.run(_entry(), slots.tobytes(), self._tasks)


@functools.cache
def _entry() -> teams.Entry:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(_STUB.address)


@functools.cache
def _yield_address() -> int:
    return _address(ctypes.CDLL(None).sched_yield) if hasattr(os, "sched_yield") else 0


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
