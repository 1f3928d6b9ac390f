"""What libraries with NumPy's dtypes and strides share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.core.dtypes import DType, intern_dtype, plain_dtype
from polykern.core.views import ALIGNMENT, View
from polykern.runtime import hooks
from polykern.runtime.frontend import (
    Frontend,
    Prepared,
    plain_scalar,
    slot_value,
)
from polykern.runtime.keys import frozen_options, split_options
from polykern.runtime.operators import Operator
from polykern.runtime.preparing import with_originals

_OPAQUE: dict[DType, np.dtype[Any]] = {}


class StridedFrontend(Frontend):
    array_types: tuple[type, ...]

    @abstractmethod
    def addressable(self, op: Operator, position: int, array: Any) -> Any:
        """The array, or if kernels cannot address its elements, a copy that they can."""

    @abstractmethod
    def launch(self, prepared: Prepared, values: list[Any], arguments: list[Any]) -> list[Any]:
        """Run a call, given its arguments and their values, and give what it allocated."""

    @abstractmethod
    def copy_back(self, original: Any, written: Any) -> None:
        """Update an argument from what `addressable` gave in its place."""

    def require_writable(self, op: Operator, position: int, array: Any) -> None:
        pass

    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kinds, sizes = split_options(options) if options else ([], [])
        values: list[Any] = []
        arrays = list(arguments)
        for position, argument in enumerate(arguments):
            if not isinstance(argument, self.array_types):
                scalar = arrays[position] = plain_scalar(argument)
                kinds.append(type(scalar))
                values.append(slot_value(op, scalar) if type(scalar) is int else scalar)
                continue
            array = arrays[position] = self.addressable(op, position, argument)
            address, device = self.address(array), self.device(array)
            kinds += array.ndim, array.dtype, address % ALIGNMENT, device
            sizes += array.shape
            sizes += array.strides
            values.append(address)
        kinds.append(self)
        prepared = self.find_or_prepare(op, kinds, sizes, arrays, options)
        if prepared is None:
            return self.call(op, arguments, frozen_options(op, options))
        for position in prepared.written:
            self.require_writable(op, position, arguments[position])
        if prepared.clashes is not None and prepared.clashes(values):
            return self._call_on_copies(op, arguments, options, prepared.written)
        if hooks.active:
            hooks.announce_call(prepared.choice)

        arrays += self.launch(prepared, values, arrays)
        for position in prepared.written:
            if arrays[position] is not arguments[position]:
                self.copy_back(arguments[position], arrays[position])
                arrays[position] = arguments[position]
        return prepared.select(arrays)

    def _call_on_copies(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any], written: list[int]
    ) -> Any:
        copies = tuple([a.copy("K") if at in written else a for at, a in enumerate(arguments)])
        results = self.call(op, copies, options)
        for position in written:
            self.copy_back(arguments[position], copies[position])
        return with_originals(results, {id(copies[at]): arguments[at] for at in written})

    def view(self, name: str, array: Any) -> View:
        alignment = math.gcd(self.address(array), ALIGNMENT)
        return View(name, dtype_of(array.dtype), array.shape, self.strides(array), 0, alignment)

    def strides(self, array: Any) -> tuple[int, ...]:
        itemsize = array.itemsize or 1
        return tuple([stride // itemsize for stride in array.strides])

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        plain, facts = [self.addressable(op, 0, array) for array in arrays], list[int]()
        for array in plain:
            facts += self.address(array), *array.shape, *self.strides(array)
        return plain, facts

    def recipe(self, view: View) -> tuple[Any, ...]:
        """The shape in memory order, the dtype, and None or how to transpose the array."""
        order = view.order
        axes = None if order == tuple(range(view.ndim)) else tuple(np.argsort(order).tolist())
        return tuple(view.shape[axis] for axis in order), native_dtype(view.dtype), axes


def dtype_of(native: np.dtype[Any]) -> DType:
    dtype = plain_dtype(native.name)
    if dtype is None:
        if native.hasobject or native.itemsize == 0:
            raise TypeError(f"must hold plain data, got dtype {native}")
        dtype = intern_dtype(f"numpy.{native}", "opaque", native.itemsize)
        _OPAQUE[dtype] = native
    return dtype


def native_dtype(dtype: DType) -> np.dtype[Any]:
    return _OPAQUE[dtype] if dtype.kind == "opaque" else dtype.numpy
