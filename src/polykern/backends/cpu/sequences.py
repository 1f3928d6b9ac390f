"""Many calls' launches, packed once, so that a team of threads runs them back to back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.backends.cpu import CpuBackend, lack_of_stack, stack_bytes, teams
from polykern.backends.cpu.sharing import END, RECORD_SLOTS
from polykern.runtime import stacks
from polykern.runtime.backend import Step


class Relative(NamedTuple):
    """An address that is an offset from one of those that each run is given."""

    base: int
    offset: int


class LaunchSequence:
    """Each step comes with a value for each of its call's buffers, as `Step.places` counts them."""

    def __init__(self, backend: CpuBackend, launches: Sequence[tuple[Step, Sequence[Any]]]) -> None:
        self._kernels = [backend.entry(step.function) for step, _ in launches]  # keeps them loaded
        self._tasks = max(step.tasks for step, _ in launches)
        self._stack = stack_bytes([step for step, _ in launches])
        records, positions, bases = bytearray(), [], []
        for kernel, (step, values) in zip(self._kernels, launches, strict=True):
            pack, pick, numbers = step.packing("q" * RECORD_SLOTS)
            picked = list(pick(values))
            for at, value in enumerate(picked):
                if isinstance(value, Relative):
                    positions.append(len(records) // 8 + RECORD_SLOTS + at)
                    bases.append(value.base)
                    picked[at] = value.offset
            records += pack(kernel.value, step.tasks, len(step.function.params), *picked) + numbers
        self._slots = np.frombuffer(records + END, np.int64)
        self._positions, self._bases = np.array(positions, np.intp), np.array(bases, np.intp)

    def __call__(self, bases: list[int], stream: int) -> None:
        if self._stack > stacks.OWN.size:
            raise lack_of_stack(self._stack)
        slots = self._slots.copy()
        slots[self._positions] += np.array(bases, np.int64)[self._bases]
        teams.run(slots.tobytes(), self._tasks)
