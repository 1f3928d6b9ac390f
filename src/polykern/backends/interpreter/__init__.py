"""Runs any target's kernels on NumPy, slowly, and checks them as it goes. It is only for tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polykern.backends.interpreter.machine import Machine, Pointer
from polykern.backends.interpreter.memory import Buffer, GlobalSpace
from polykern.core.errors import KernelError
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ir.nodes import Function
from polykern.ir.verifier import verify
from polykern.runtime.backend import Backend, Memory, Runner, Step

_MOST_THREADS_AT_ONCE = 1 << 14
_MOST_TASKS_AT_ONCE = 64


class Interpreter(Backend):
    """Raises KernelError, with the kernel's line, for an access that is out of bounds or
    misaligned, a read of uninitialised memory, a race, or a barrier that some threads miss.
    It also raises if an element of an output is never written.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.description = f"interpreter for {target.name}"
        self.functions: set[Function] = set()
        """Every function that it has been asked to run."""

    def forms(self, function: Function) -> dict[str, Callable[[], str]]:
        if self.target.device != "cuda":
            return {}
        from polykern.backends.cuda import ptx  # loads LLVM, which nothing else here needs

        return ptx.forms(function, self.target)

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        for function in {step.function for step in steps} - self.functions:
            verify(function, self.target)
            self.dump(function)
            self.functions.add(function)
        cell_bytes = _cell_bytes(steps)
        outputs = range(memory.arguments, memory.arguments + memory.outputs)
        uninitialised = range(memory.arguments, outputs.stop + memory.scratch)

        def run(values: list[Any], stream: int) -> None:
            buffers = {
                place: Buffer(
                    view, values[place], place not in uninitialised, cell_bytes.get(place)
                )
                for place, view in enumerate(memory.buffers)
                if isinstance(view, View)
            }
            for step in steps:
                _launch(step, values, buffers)
            for place in outputs:
                ledger = buffers[place].ledger
                if ledger is not None and not ledger.initialised.all():
                    raise KernelError(f"part of the output {ledger.name} is never written")

        return run


def _cell_bytes(steps: Sequence[Step]) -> dict[int, int]:
    """For each buffer that is written, the size of the narrowest element it is seen as."""
    sizes: dict[int, int] = {}
    written = set()
    for step in steps:
        for param, place in zip(step.function.params, step.places, strict=False):
            sizes[place] = min(sizes.get(place, 8), param.type.dtype.itemsize)
            if param in step.function.written:
                written.add(place)
    return {place: sizes[place] for place in written}


def _launch(step: Step, values: list[Any], buffers: dict[int, Buffer]) -> None:
    function = step.function
    for buffer in buffers.values():
        if buffer.ledger is not None:
            buffer.ledger.begin_launch(function.threads)
    slots = [*(buffers.get(place, values[place]) for place in step.places), *step.numbers]
    params = [
        Pointer(GlobalSpace(slot, param.type.dtype), np.zeros((1, 1), np.int64))
        if isinstance(slot, Buffer)
        else np.array([[slot]]).astype(param.type.dtype.numpy)
        for param, slot in zip(function.params, slots, strict=True)
    ]
    group = (
        _MOST_TASKS_AT_ONCE if function.threads == 1 else _MOST_THREADS_AT_ONCE // function.threads
    )
    for first in range(0, step.tasks, group):
        Machine(function, params, range(first, min(first + group, step.tasks))).run()
