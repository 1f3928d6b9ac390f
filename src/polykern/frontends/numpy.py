"""Operators on NumPy arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.core.dtypes import DType, intern_dtype, plain_dtype
from polykern.core.targets import CACHE_LINE
from polykern.core.views import ALIGNMENT, View
from polykern.runtime import hooks
from polykern.runtime.frontend import (
    Frontend,
    frozen_options,
    key_parts,
    plain_scalar,
    slot_value,
)
from polykern.runtime.operators import Operator

NDArray = np.ndarray[Any, Any]

_WORTH_ALIGNING = 1 << 18

_OPAQUE: dict[DType, np.dtype[Any]] = {}


class NumpyFrontend(Frontend):
    name = "NumPy"

    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        parts = key_parts(op, options)
        values: list[Any] = []
        arrays = list(arguments)
        for position, argument in enumerate(arguments):
            if not isinstance(argument, np.ndarray | np.generic):
                scalar = arrays[position] = plain_scalar(argument)
                parts.append(type(scalar))
                values.append(slot_value(op, scalar) if type(scalar) is int else scalar)
                continue
            array = argument
            if type(array) is not np.ndarray or not _is_plain(array):
                array = arrays[position] = _addressable(op, position, argument)
            address = array.ctypes.data
            parts.append((array.shape, array.strides, array.dtype, address % ALIGNMENT))
            values.append(address)
        prepared = self.find_or_prepare(parts, op, arrays, options)
        if prepared is None:
            return self.call(op, arguments, frozen_options(op, options))
        for position in prepared.written:
            if not arguments[position].flags.writeable:
                raise ValueError(f"{op.name}: {op.argument_name(position)} is read-only")
        if hooks.active:
            hooks.announce_call(prepared.choice)

        for shape, dtype, axes in prepared.allocations:
            allocated = _empty(shape, dtype)
            values.append(allocated.ctypes.data)
            arrays.append(allocated if axes is None else allocated.transpose(axes))
        prepared.run(values + prepared.table_addresses, 0)
        for position in prepared.written:
            _copy_back(arguments[position], arrays[position])
            arrays[position] = arguments[position]
        return prepared.select(arrays)

    def owns(self, argument: object) -> bool:
        return isinstance(argument, np.ndarray)

    def view(self, name: str, array: NDArray) -> View:
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        alignment = math.gcd(self.address(array), ALIGNMENT)
        return View(name, _dtype(array.dtype), array.shape, strides, 0, alignment)

    def device(self, array: NDArray) -> tuple[str, int]:
        return "cpu", 0

    def address(self, array: NDArray) -> int:
        return int(array.ctypes.data)

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        plain, facts = list(arrays), list[int]()
        for position, array in enumerate(arrays):
            if type(array) is not np.ndarray or not _is_plain(array):
                array = plain[position] = _addressable(op, 0, array)
            facts += array.ctypes.data, *array.shape, *[s // array.itemsize for s in array.strides]
        return plain, facts

    def recipe(self, view: View) -> tuple[Any, ...]:
        order = view.order
        axes = None if order == tuple(range(view.ndim)) else tuple(np.argsort(order).tolist())
        dtype = _OPAQUE[view.dtype] if view.dtype.kind == "opaque" else view.dtype.numpy
        return tuple(view.shape[axis] for axis in order), dtype, axes

    def from_host(self, array: NDArray, like: NDArray, *, wait: bool = True) -> NDArray:
        return array

    def to_host(self, array: NDArray) -> NDArray:
        return np.asarray(array)

    def random_seed(self, like: NDArray) -> int:
        return int.from_bytes(os.urandom(8), "little")


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray:
    """NumPy aligns to 16 bytes only, so wide stores into a large result would split cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def _dtype(native: np.dtype[Any]) -> DType:
    dtype = plain_dtype(native.name)
    if dtype is None:
        if native.hasobject or native.itemsize == 0:
            raise TypeError(f"must hold plain data, got dtype {native}")
        dtype = intern_dtype(f"numpy.{native}", "opaque", native.itemsize)
        _OPAQUE[dtype] = native
    return dtype


def _is_plain(array: NDArray) -> bool:
    """Whether kernels can address it: in this machine's byte order, with whole-element strides."""
    return array.dtype.isnative and not math.gcd(*array.strides) % (array.itemsize or 1)


def _addressable(op: Operator, position: int, array: Any) -> NDArray:
    """A plain array. Byte-swapped data and fields of packed records are the only ones copied."""
    if hasattr(array, "mask"):
        raise TypeError(f"{op.name}: {op.argument_name(position)} is a masked array; fill it first")
    plain = np.asarray(array)
    return plain if _is_plain(plain) else plain.astype(plain.dtype.newbyteorder("="))


def _copy_back(original: NDArray, written: NDArray) -> None:
    if written is not original and not np.may_share_memory(original, written):
        original[...] = written


FRONTEND = NumpyFrontend()
