"""Many calls' launches, packed once, so that a team of threads runs them back to back."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.backends.cpu import CpuBackend, lack_of_stack, stack_bytes, teams
from polykern.backends.cpu.sharing import END, LOOP, RECORD_SLOTS, STRANDS, header
from polykern.runtime import stacks
from polykern.runtime.backend import Step


class Relative(NamedTuple):
    """An address that is an offset from one of those that each run is given."""

    base: int
    offset: int


Placed = tuple[Step, Sequence[Any]]
"""A step, with a value for each of its call's buffers, as `Step.places` counts them."""


class Strands(NamedTuple):
    """Independent lists of launches. One thread runs a whole list, and waits for no other."""

    lists: Sequence[Sequence[Placed]]


class LaunchSequence:
    def __init__(self, backend: CpuBackend, launches: Sequence[Placed | Strands]) -> None:
        self._backend, self._records = backend, bytearray()
        self._steps: list[Step] = []
        self._kernels: list[object] = []  # to keep them loaded
        self._relative: list[tuple[int, int]] = []
        self._tasks = max(
            self._add_strands(it) if isinstance(it, Strands) else self._add(*it) for it in launches
        )
        self._stack = stack_bytes(self._steps)
        self._slots = np.frombuffer(self._records + END, np.int64)
        self._positions, bases = np.array(self._relative, np.intp).reshape(-1, 2).T.copy()
        used, self._bases = np.unique(bases, return_inverse=True)
        self._used = used.tolist()
        del self._records, self._relative

    def _add(self, step: Step, values: Sequence[Any]) -> int:
        """Gives the record's tasks."""
        kernel = self._backend.entry(step.function)
        self._steps.append(step)
        self._kernels.append(kernel)
        pack, pick, numbers = step.packing("q" * RECORD_SLOTS)
        picked = list(pick(values))
        for at, value in enumerate(picked):
            if isinstance(value, Relative):
                self._relative.append((len(self._records) // 8 + RECORD_SLOTS + at, value.base))
                picked[at] = value.offset
        self._records += (
            pack(kernel.value, step.tasks, len(step.function.params), *picked) + numbers
        )
        return step.tasks

    def _add_strands(self, strands: Strands) -> int:
        records, tasks, starts = self._records, len(strands.lists), []
        own, first = len(records), len(records) // 8 + RECORD_SLOTS
        records += bytes(8 * (RECORD_SLOTS + 1 + tasks))
        for launches in strands.lists:
            starts.append(len(records) // 8 - first)
            records += header(1, give_way=0)
            for launch in launches:
                self._add(*launch)
            records += END
        slots = STRANDS.address, tasks, len(records) // 8 - first, LOOP.address, *starts
        struct.pack_into(f"{len(slots)}q", records, own, *slots)
        return tasks

    def __call__(self, bases: Sequence[int]) -> None:
        if self._stack > stacks.OWN.size:
            raise lack_of_stack(self._stack)
        slots = self._slots.copy()
        slots[self._positions] += np.array([bases[at] for at in self._used], np.int64)[self._bases]
        teams.run(slots.tobytes(), self._tasks)
