"""Operators on pyopencl arrays."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from polykern import Operator, View
from polykern.devices import DeviceFrontend

from . import device
from .launches import Addresses, queue_of

NDArray = np.ndarray[Any, Any]

_ALIGNMENT = 16
_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


class _Gathered(Array):
    """The copies of a list's arrays, in one buffer."""


class OpenCLFrontend(DeviceFrontend):
    name = "pyopencl"

    def owns(self, argument: object) -> bool:
        return isinstance(argument, Array)

    def context(self, array: Array) -> tuple[cl.Context | None, cl.Device]:
        return array.context, queue_of(array).device

    def device(self, array: Array) -> tuple[str, int]:
        return "opencl", device.number_of(queue_of(array).device)

    def address(self, array: Array) -> int:
        return int(array.offset) + _start(array.base_data)

    def allocate(self, view: View, like: Array, *, scratch: bool) -> Array:
        queue, allocator = queue_of(like), like.allocator
        if scratch and queue.properties & _OUT_OF_ORDER:
            allocator = None  # a pool would hand the memory out again while it is in use
        dtype = view.dtype.numpy
        strides = tuple([stride * dtype.itemsize for stride in view.strides])
        # As in pyopencl's own operators: the constructor's checks would double a call's cost.
        known: Any = {"_fast": True, "_size": view.size, "_context": like.context, "_queue": queue}
        return Array(None, view.shape, dtype, allocator=allocator, strides=strides, **known)

    def from_host(self, array: NDArray, like: Array, *, wait: bool = True) -> Array:
        """A buffer that is made with its contents waits for no queue, and is ready for all."""
        array = np.require(array, array.dtype.newbyteorder("="), "C")
        kind, queue = Addresses if isinstance(like, _Gathered) else Array, queue_of(like)
        buffer = _holding(array.reshape(-1).view(np.uint8), queue) if array.size else None
        copy = kind(queue, array.shape, array.dtype, data=buffer, allocator=like.allocator)
        if isinstance(copy, Addresses):
            copy.addressed = like
            copy.events += like.events
        return copy

    def to_host(self, array: Any) -> NDArray:
        """pyopencl's own `get` takes only dense arrays."""
        low, high = _extent(array)
        memory = np.empty(high - low, np.uint8)
        if memory.size:
            start, queue = array.offset + low, queue_of(array)
            cl.enqueue_copy(queue, memory, array.base_data, src_offset=start, wait_for=array.events)
        return np.ndarray(array.shape, array.dtype, memory, -low, array.strides)

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """A kernel reaches only the buffers that it is given, so the arrays are copied into one."""
        facts = super().locate(op, arrays)[1]
        first, extents = arrays[0], [_extent(array) for array in arrays]
        starts = np.cumsum([0, *(high - low + (low - high) % _ALIGNMENT for low, high in extents)])
        queue, length = queue_of(first), int(starts[-1]) // first.dtype.itemsize
        whole: Any = _Gathered(queue, (length,), first.dtype, allocator=first.allocator)
        for number, (array, (low, high)) in enumerate(zip(arrays, extents, strict=True)):
            start = int(starts[number])
            facts[number * (1 + 2 * first.ndim)] = start - low
            if high > low:
                part = {"src_offset": array.offset + low, "dst_offset": start}
                part |= {"byte_count": high - low, "wait_for": array.events}
                whole.events.append(
                    cl.enqueue_copy(queue, whole.base_data, array.base_data, **part)
                )
        return [whole] * len(arrays), facts

    def place(self, array: NDArray, number: int) -> Array:
        if math.gcd(array.ctypes.data, *array.strides) % array.itemsize:
            array = array.copy(order="K")
        low, high = _extent(array)
        origin = (array.ctypes.data + low) % _ALIGNMENT - low
        memory = np.zeros(origin + high + 1, np.uint8)
        ctypes.memmove(memory.ctypes.data + origin + low, array.ctypes.data + low, high - low)
        queue = _test_queue(number)
        buffer, strides = _holding(memory, queue), array.strides
        return Array(queue, array.shape, array.dtype, data=buffer, offset=origin, strides=strides)


@functools.cache
def _test_queue(number: int) -> cl.CommandQueue:
    return cl.CommandQueue(device.own_context(device.numbered(number)))


def _holding(memory: NDArray, queue: cl.CommandQueue) -> cl.Buffer:
    return cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory)


def _extent(array: Any) -> tuple[int, int]:
    """The bytes that an array spans, counted from its first element."""
    if not array.size:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    high = sum(reach for reach in reaches if reach > 0) + array.dtype.itemsize
    return int(sum(reach for reach in reaches if reach < 0)), int(high)


def _start(memory: Any) -> int:
    """A number that stands for memory's address: it shows the alignment, and what overlaps."""
    if memory is None:
        return 0
    if hasattr(memory, "svm_ptr"):
        return int(memory.svm_ptr)
    parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    if parent is not None:
        return _start(parent) + int(memory.get_info(cl.mem_info.OFFSET))
    if memory.get_info(cl.mem_info.FLAGS) & cl.mem_flags.USE_HOST_PTR:
        return int(memory.get_host_array((1,), np.uint8).ctypes.data)
    return int(memory.int_ptr) << 64
