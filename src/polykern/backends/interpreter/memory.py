"""Memory that notices stray accesses, uninitialised reads and races."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from polykern.backends.interpreter.arithmetic import Rows
from polykern.core.dtypes import DType, boolean
from polykern.core.errors import KernelError
from polykern.core.views import View

_NOBODY, _SEVERAL = -1, -2


class Touch(NamedTuple):
    """Flat lists with one entry for each element accessed."""

    offsets: Rows
    threads: Rows
    """Numbered across the whole launch."""
    rows: Rows
    """The same threads, numbered within the group of tasks being run."""
    phases: Rows
    """How many barriers the thread's task has passed."""


def _host_bytes(address: int, size: int) -> Rows:
    if size == 0:
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class _History:
    """Each cell's last access. NumPy indexes two flat arrays much faster than one of two rows."""

    def __init__(self, cells: int) -> None:
        self.threads, self.phases = np.full(cells, _NOBODY), np.full(cells, _NOBODY)

    def record(self, cells: Rows, touch: Touch) -> Rows:
        """Returns where another thread of the same access took the cell."""
        self.threads[cells], self.phases[cells] = touch.threads, touch.phases
        return np.asarray(self.threads[cells] != touch.threads)


class Ledger:
    """For each cell, who last wrote it and who has read it, and between which barriers."""

    def __init__(self, name: str, cells: int, initialised: bool, threads: int = 1) -> None:
        self.name = name
        self.initialised = np.full(cells, initialised)
        self.begin_launch(threads)

    def begin_launch(self, threads: int) -> None:
        self._threads = threads
        self._writers, self._readers = (_History(len(self.initialised)) for _ in range(2))

    def _unordered(self, history: _History, cells: Rows, touch: Touch) -> Rows:
        """Where another thread's earlier access has no barrier between it and this one."""
        thread = history.threads[cells]
        other: Rows = (thread != _NOBODY) & (thread != touch.threads)
        if np.count_nonzero(other):
            elsewhere = (thread >= 0) & (thread // self._threads != touch.threads // self._threads)
            other &= elsewhere | (history.phases[cells] == touch.phases)
        return other

    def _refuse(self, faulty: Rows, touch: Touch, fault: str) -> None:
        if np.count_nonzero(faulty):
            raise KernelError(f"{fault}, at offset {touch.offsets[faulty][0]} of {self.name}")

    def read(self, cells: Rows, touch: Touch) -> None:
        self._refuse(~self.initialised[cells], touch, "read of uninitialised memory")
        self._refuse(self._unordered(self._writers, cells, touch), touch, "race: read after write")
        shared = self._unordered(self._readers, cells, touch)
        shared |= self._readers.record(cells, touch)
        self._readers.threads[cells[shared]] = _SEVERAL

    def write(self, cells: Rows, touch: Touch) -> None:
        self._refuse(self._unordered(self._readers, cells, touch), touch, "race: write after read")
        clash = self._unordered(self._writers, cells, touch)
        self._refuse(clash | self._writers.record(cells, touch), touch, "race: two writes")
        self.initialised[cells] = True

    def update(self, cells: Rows, touch: Touch) -> None:
        """Atomics race with plain accesses, but not with each other."""
        self._refuse(~self.initialised[cells], touch, "atomic on uninitialised memory")
        plain = self._writers.threads[cells] != _SEVERAL
        clash = self._unordered(self._writers, cells, touch) & plain
        clash |= self._unordered(self._readers, cells, touch)
        self._refuse(clash, touch, "race: atomic beside a plain access")
        self._writers.threads[cells], self._writers.phases[cells] = _SEVERAL, touch.phases


class Space(ABC):
    """What a pointer points into."""

    @abstractmethod
    def read(self, touch: Touch) -> Rows: ...

    @abstractmethod
    def addresses(self, touch: Touch) -> Rows:
        """Enough of each element's address to judge its alignment."""

    def write(self, touch: Touch, values: Rows) -> None:
        raise KernelError("write to a read-only array")

    def reserve(self, touch: Touch) -> None:
        """Begin a write that lands later. Until then the elements may not be read."""
        raise KernelError("write to a read-only array")

    def atomic(self, kind: str, touch: Touch, values: Rows) -> Rows:
        raise KernelError("atomic on a read-only array")


class _Elements(Space):
    """A flat array, with a ledger if it is ever written."""

    name: str
    data: Rows
    ledger: Ledger | None
    bounds: tuple[int, int]
    cells_per_element = 1

    @abstractmethod
    def _places(self, touch: Touch) -> Rows: ...

    def _checked(self, touch: Touch, action: str) -> Rows:
        low, high = self.bounds
        outside = (touch.offsets < low) | (touch.offsets >= high)
        if np.count_nonzero(outside):
            raise KernelError(
                f"{action} out of bounds, at offset {touch.offsets[outside][0]} of {self.name}, "
                f"which spans [{low}, {high})"
            )
        places = self._places(touch)
        if self.ledger is not None:
            for cell in range(self.cells_per_element):
                getattr(self.ledger, action)(places * self.cells_per_element + cell, touch)
        return places

    def read(self, touch: Touch) -> Rows:
        return np.asarray(self.data[self._checked(touch, "read")])

    def write(self, touch: Touch, values: Rows) -> None:
        self.data[self._checked(touch, "write")] = values

    def atomic(self, kind: str, touch: Touch, values: Rows) -> Rows:
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[kind]
        places, old = self._checked(touch, "update"), np.empty_like(values)
        # Last thread first, so that a kernel which counts on the natural order shows it.
        for entry in reversed(range(len(places))):
            old[entry] = self.data[places[entry]]
            self.data[places[entry]] = combine(old[entry], values[entry])
        return old


class Buffer:
    """One of a call's arrays, which kernels may see as several dtypes."""

    def __init__(self, view: View, address: int, initialised: bool, cell_bytes: int | None) -> None:
        """`cell_bytes` is the narrowest element that kernels use, or None if none writes."""
        self.view, self.address, self.cell_bytes = view, address, cell_bytes
        self.low, self.high = (view.byte_offset + n * view.dtype.itemsize for n in view.extent)
        self.bytes = _host_bytes(address + self.low, self.high - self.low)
        self.ledger = None
        if cell_bytes is not None or not initialised:
            cells = len(self.bytes) // (cell_bytes or view.dtype.itemsize)
            self.ledger = Ledger(view.buffer, cells, initialised)


class GlobalSpace(_Elements):
    def __init__(self, buffer: Buffer, dtype: DType) -> None:
        self._buffer, self._itemsize = buffer, dtype.itemsize
        self.name, self.ledger = buffer.view.buffer, buffer.ledger
        self.data = buffer.bytes if dtype is boolean else buffer.bytes.view(dtype.numpy)
        self.bounds = buffer.low // dtype.itemsize, buffer.high // dtype.itemsize
        self.cells_per_element = dtype.itemsize // (buffer.cell_bytes or dtype.itemsize)

    def _places(self, touch: Touch) -> Rows:
        return touch.offsets - self.bounds[0]

    def addresses(self, touch: Touch) -> Rows:
        return np.asarray(self._buffer.address + touch.offsets * self._itemsize)


class LocalSpace(_Elements):
    """One array for each task of the group."""

    def __init__(self, dtype: DType, size: int, tasks: int, threads: int) -> None:
        self.name, self.bounds, self._threads = "a local array", (0, size), threads
        self.data = np.zeros(tasks * size, dtype.numpy)
        self.ledger: Ledger = Ledger(self.name, tasks * size, False, threads)

    def reserve(self, touch: Touch) -> None:
        self.ledger.initialised[self._checked(touch, "write")] = False

    def _places(self, touch: Touch) -> Rows:
        return np.asarray(touch.rows // self._threads * self.bounds[1] + touch.offsets)

    def addresses(self, touch: Touch) -> Rows:
        return np.asarray(touch.offsets * self.data.itemsize)


class AddressedSpace(Space):
    """Arrays named by raw addresses, one for each thread, with the bounds that they declare."""

    def __init__(self, dtype: DType, origins: Rows, lows: Rows, highs: Rows) -> None:
        self._dtype, self._origins, self._lows, self._highs = dtype, origins, lows, highs

    def addresses(self, touch: Touch) -> Rows:
        return np.asarray(self._origins[touch.rows] + touch.offsets * self._dtype.itemsize)

    def read(self, touch: Touch) -> Rows:
        offsets, itemsize = touch.offsets, self._dtype.itemsize
        outside = (offsets < self._lows[touch.rows]) | (offsets >= self._highs[touch.rows])
        if outside.any():
            raise KernelError(f"read out of bounds, at offset {offsets[outside][0]} of kl.array_at")
        values, origins = np.empty(len(offsets), self._dtype.numpy), self._origins[touch.rows]
        for origin in np.unique(origins):
            chosen = origins == origin
            low, high = int(offsets[chosen].min()), int(offsets[chosen].max()) + 1
            window = _host_bytes(int(origin) + low * itemsize, (high - low) * itemsize)
            values[chosen] = window.view(values.dtype)[offsets[chosen] - low]
        return values
