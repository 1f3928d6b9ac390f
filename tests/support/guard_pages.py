"""An engine whose kernels find each array hard against memory that ends the process if touched."""

import ctypes
import mmap

import numpy as np

from polykern.backends.cpu import CpuBackend
from polykern.core.targets import CPU_TARGETS
from polykern.core.views import View
from polykern.testing import Engine

SIDES = ("start", "end")

_GUARD_BYTES = 1 << 24  # wide enough for an overrun by a whole row or plane to land in it
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _fenced(size, side):
    """Bytes of all ones, which are NaN in every float, with a guard directly at one side."""
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, inside + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    for guard in (whole, whole[_GUARD_BYTES + inside :]):
        assert _mprotect(guard.ctypes.data, _GUARD_BYTES, 0) == 0
    whole[_GUARD_BYTES : _GUARD_BYTES + inside] = 0xFF
    return whole[_GUARD_BYTES + (inside - size) * (side == "end") :][:size]


class _GuardedBackend(CpuBackend):
    side = "end"

    def bind(self, steps, memory):
        run = super().bind(steps, memory)
        new = range(memory.arguments, memory.arguments + memory.outputs + memory.scratch)
        written = {place for step in steps for place in step.written}

        def run_on_copies(values, stream):
            moved, copies = list(values), {}
            for place, view in enumerate(memory.buffers):
                if isinstance(view, View):
                    low, high = (values[place] + edge * view.dtype.itemsize for edge in view.extent)
                    copy = _fenced(high - low, self.side)
                    if place not in new:
                        ctypes.memmove(copy.ctypes.data, low, copy.size)
                    moved[place] += copy.ctypes.data - low
                    copies[place] = low, copy
            run(moved, stream)
            for low, copy in map(copies.get, written):
                ctypes.memmove(low, copy.ctypes.data, copy.size)

        return run_on_copies


class GuardedEngine(Engine):
    """Guards inputs, outputs, scratch and tables, at the side that `stand_in.side` names."""

    def __init__(self, level):
        super().__init__("cpu")
        self.stand_in = _GuardedBackend(CPU_TARGETS[level])

    def place(self, array):
        """Images in a list reach a kernel by their addresses, which the back end does not see."""
        if not array.size:
            return array
        low, high = np.lib.array_utils.byte_bounds(array)
        copy = _fenced(high - low, self.stand_in.side)
        ctypes.memmove(copy.ctypes.data, low, copy.size)
        return np.ndarray(array.shape, array.dtype, copy, array.ctypes.data - low, array.strides)
