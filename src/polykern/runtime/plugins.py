"""The front end of a plug-in device, less what only its array library knows."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from polykern.core.dtypes import plain_dtype
from polykern.core.views import ALIGNMENT, View
from polykern.runtime import hooks
from polykern.runtime.frontend import (
    Frontend,
    plain_scalar,
    slot_value,
)
from polykern.runtime.keys import frozen_options, split_options
from polykern.runtime.operators import Operator


class DeviceFrontend(Frontend):
    """Runs operators on arrays that have NumPy's `shape`, `strides` and `dtype`.

    The back end's runner is given the arrays themselves, where other front ends give addresses.
    """

    @abstractmethod
    def context(self, array: Any) -> Hashable:
        """What a call's arrays must share, and what its tables are kept for."""

    @abstractmethod
    def allocate(self, view: View, like: Any, *, scratch: bool) -> Any:
        """A dense array beside `like`, at a multiple of 16 bytes. Scratch is dropped at launch."""

    @abstractmethod
    def place(self, array: np.ndarray[Any, Any], number: int) -> Any:
        """For `polykern.testing`: a copy on that device, with the same strides if it can."""

    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        (kinds, sizes), values, arrays = split_options(options), list(arguments), []
        for position, argument in enumerate(arguments):
            if self.owns(argument):
                arrays.append(argument)
                alignment = self.address(argument) % ALIGNMENT
                kinds += len(argument.shape), argument.dtype, alignment
                sizes += *argument.shape, *argument.strides
            else:
                scalar = plain_scalar(argument)
                kinds.append(type(scalar))
                values[position] = slot_value(op, scalar) if type(scalar) is int else scalar
        kinds.append(self._shared_context(op, arrays))
        prepared = self.find_or_prepare(op, kinds, sizes, values, options)
        if prepared is None:
            return self.call(op, arguments, frozen_options(op, options))
        if hooks.active:
            hooks.announce_call(prepared.choice)
        outputs = len(prepared.allocations) - len(prepared.choice.plan.scratch)
        for number, view in enumerate(prepared.allocations):
            values.append(self.allocate(view, arrays[0], scratch=number >= outputs))
        prepared.run(values + prepared.tables, 0)
        return prepared.select(values)

    def _shared_context(self, op: Operator, arrays: Sequence[Any]) -> Hashable:
        first, *others = dict.fromkeys(map(self.context, arrays))
        if others:
            raise ValueError(
                f"{op.name}: the arrays must be on one device and in one context, "
                f"got {first} and {others[0]}"
            )
        return first

    def view(self, name: str, array: Any) -> View:
        dtype, address = plain_dtype(array.dtype.name), self.address(array)
        if dtype is None or not array.dtype.isnative:
            raise TypeError(f"must hold numbers or bools in native byte order, got {array.dtype}")
        if math.gcd(address, *array.strides) % dtype.itemsize:
            raise TypeError(f"must have each {dtype} at a multiple of {dtype.itemsize} bytes")
        shape = tuple(map(int, array.shape))
        strides = tuple(int(stride) // dtype.itemsize for stride in array.strides)
        return View(name, dtype, shape, strides, 0, math.gcd(address, ALIGNMENT))

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        self._shared_context(op, arrays)
        facts: list[int] = []
        for number, array in enumerate(arrays):
            try:
                view = self.view("", array)
            except TypeError as error:
                raise TypeError(f"{op.name}: array {number} of the list {error}") from None
            facts += self.address(array), *view.shape, *view.strides
        return list(arrays), facts

    def recipe(self, view: View) -> View:
        return view

    def random_seed(self, like: Any) -> int:
        return int.from_bytes(os.urandom(8), "little")
