"""Enqueuing kernels on the arrays' own queue, ordered by the arrays' events."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from polykern import DeviceError
from polykern.devices import Function, Runner, Step

from .parameters import Parameters

_PROCESS = os.getpid()
_MOST_CONTEXTS = 16  # a built kernel keeps its context alive


class Addresses(Array):
    """A table of addresses, which count from the start of `addressed`: a buffer has none itself."""

    addressed: Array


def queue_of(array: Array) -> cl.CommandQueue:
    if os.getpid() != _PROCESS:  # where a launch would hang
        raise DeviceError("OpenCL does not survive a fork; start processes with the spawn method")
    if array.queue is None:
        raise ValueError("polykern needs a pyopencl array with a queue; write x.with_queue(queue)")
    return array.queue


class Kernel:
    """Compiled code, which is loaded into each context that runs it."""

    def __init__(self, function: Function, build: Callable[[cl.Context], cl.Kernel]) -> None:
        self.parameters = Parameters(function)
        self._function = function
        self.built_for = functools.lru_cache(_MOST_CONTEXTS)(build)
        self._setting_arguments = threading.Lock()

    def enqueue(
        self, queue: cl.CommandQueue, tasks: int, arguments: list[Any], after: list[cl.Event]
    ) -> cl.Event:
        threads, context = self._function.threads, queue.context
        try:
            with self._setting_arguments:
                kernel = self.built_for(context)
                for place, argument in enumerate(arguments):
                    kernel.set_arg(place, argument)
                return cl.enqueue_nd_range_kernel(
                    queue, kernel, (tasks * threads,), (threads,), None, after
                )
        except cl.Error as error:
            raise DeviceError(f"launching {self._function.name} failed: {error}") from error


def runner(steps: Sequence[tuple[Step, Kernel]]) -> Runner:
    written = {place for step, _ in steps for place in step.written}

    def run(values: list[Any], stream: int) -> None:
        arrays = [value for value in values if isinstance(value, Array)]
        queue = queue_of(arrays[0])
        after = [event for array in arrays for event in array.events]
        for step, kernel in steps:
            operands = [values[place] for place in step.places]
            arguments: list[Any] = [each.base_data for each in operands if isinstance(each, Array)]
            if kernel.parameters.reads_addresses:
                arguments.append(_addressed(step.function, arrays))
            numbers = [each.offset if isinstance(each, Array) else each for each in operands]
            arguments.append(kernel.parameters.pack(numbers + step.numbers))
            after = [kernel.enqueue(queue, step.tasks, arguments, after)]
        for place in written:
            values[place].add_event(after[0])

    return run


def _addressed(function: Function, arrays: Sequence[Array]) -> Any:
    for array in arrays:
        if isinstance(array, Addresses):
            return array.addressed.base_data
    raise DeviceError(f"{function.name} uses kl.array_at, and an OpenCL buffer has no address")
