"""Eager calls on a CPU whose sizes have seldom come. They run at once, and XLA compiles nothing.

An array on a CPU can be read where it lies, so such a call is planned and run as one on NumPy's is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding, get_abstract_mesh

from polykern.frontends.numpy import FRONTEND as ON_HOST
from polykern.runtime.operators import Operator

_SIZES_BEFORE_PASSING = 2
_CALLS_FOR_A_COMPILE = 64
"""A compile takes as long as several hundred calls save by it."""
_MOST_COUNTED = 4096


class Tally:
    """For the calls of one operator that differ only in their sizes."""

    def __init__(self) -> None:
        self.sites, self.keeps_dtypes = 0, False
        self._calls: dict[tuple[Any, ...], int] = {}

    def is_passing(self, sizes: tuple[Any, ...]) -> bool:
        if self.sites < _SIZES_BEFORE_PASSING:
            return False
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        self._calls[sizes] = count = self._calls.get(sizes, 0) + 1
        return count < _CALLS_FOR_A_COMPILE


def is_plain(arrays: Sequence[Any]) -> bool:
    """Whether JAX would only run the call, on the one CPU that holds all the arrays."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False
    config: Any = jax.config
    place = arrays[0].sharding
    if type(place) is not SingleDeviceSharding or any(a.sharding != place for a in arrays[1:]):
        return False
    if config.jax_debug_nans or config.jax_debug_infs or not get_abstract_mesh().empty:
        return False
    device, is_committed = arrays[0].device, any(array.committed for array in arrays)
    stays = is_committed or device == (config.jax_default_device or jax.local_devices()[0])
    return bool(stays and device.platform == "cpu")


def run(op: Operator, given: Sequence[Any], options: dict[str, Any], tally: Tally) -> Any:
    arguments, device = [*given], None
    for position, each in enumerate(given):
        if isinstance(each, jax.Array):
            arguments[position], device = (
                np.asarray(each),
                each.device if each.committed else device,
            )
    results = ON_HOST.call(op, tuple(arguments), options)
    with jax.enable_x64(True) if tally.keeps_dtypes else contextlib.nullcontext():
        return jax.device_put(results, device)
