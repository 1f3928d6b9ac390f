"""Operators on NumPy arrays."""

from __future__ import annotations

import ctypes
import math
import os
from typing import Any

import numpy as np

from polykern.core.targets import CACHE_LINE
from polykern.core.views import View
from polykern.frontends.strided import StridedFrontend
from polykern.runtime.frontend import Prepared
from polykern.runtime.operators import Operator

NDArray = np.ndarray[Any, Any]

_WORTH_ALIGNING = 1 << 18
_POINTER_AT = ctypes.c_size_t.from_address
_HEADER_BYTES = object.__basicsize__


def _address(array: NDArray) -> int:
    """The field that NumPy's PyArray_DATA reads. `array.ctypes.data` takes ten times as long."""
    return _POINTER_AT(id(array) + _HEADER_BYTES).value


class NumpyFrontend(StridedFrontend):
    name = "NumPy"
    array_types = (np.ndarray, np.generic)

    def addressable(self, op: Operator, position: int, array: Any) -> NDArray:
        """Byte-swapped data and fields of packed records are the only ones copied."""
        plain: NDArray = array
        if type(array) is not np.ndarray:
            if hasattr(array, "mask"):
                name = op.argument_name(position)
                raise TypeError(f"{op.name}: {name} is a masked array; fill it first")
            plain = np.asarray(array)
        if plain.dtype.isnative and not math.gcd(*plain.strides) % (plain.itemsize or 1):
            return plain
        return plain.astype(plain.dtype.newbyteorder("="))

    def require_writable(self, op: Operator, position: int, array: NDArray) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{op.name}: {op.argument_name(position)} is read-only")

    def launch(self, prepared: Prepared, values: list[Any], arguments: list[Any]) -> list[NDArray]:
        arrays = []
        for shape, dtype, axes, size in prepared.allocations:
            small = size < _WORTH_ALIGNING
            allocated = np.empty(shape, dtype) if small else _aligned(shape, dtype, size)
            values.append(_address(allocated))
            arrays.append(allocated if axes is None else allocated.transpose(axes))
        prepared.run(values + prepared.table_addresses, 0)
        return arrays

    def recipe(self, view: View) -> tuple[Any, ...]:
        return *super().recipe(view), view.nbytes

    def copy_back(self, original: NDArray, written: NDArray) -> None:
        if not np.may_share_memory(original, written):
            original[...] = written

    def owns(self, argument: object) -> bool:
        return isinstance(argument, np.ndarray)

    def device(self, array: NDArray) -> tuple[str, int]:
        return "cpu", 0

    address = staticmethod(_address)

    def from_host(self, array: NDArray, like: NDArray, *, wait: bool = True) -> NDArray:
        return array

    def to_host(self, array: NDArray) -> NDArray:
        return np.asarray(array)

    def read_bytes(self, array: NDArray) -> bytes:
        return array.tobytes()

    def random_seed(self, like: NDArray) -> int:
        return int.from_bytes(os.urandom(8), "little")


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray:
    """NumPy aligns to 16 bytes only, so wide stores into a large result would split cache lines."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % CACHE_LINE)


FRONTEND = NumpyFrontend()
