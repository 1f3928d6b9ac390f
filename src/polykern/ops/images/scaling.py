"""Means and standard deviations: checking them, and dividing by them as PyTorch does."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern import lang as kl
from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.runtime.frontend import BY_TYPE

NDArray = np.ndarray[Any, Any]

_ORDINARY = 2.0**30


class Statistics(NamedTuple):
    """A table whose rows are each channel's mean, its std, and the reciprocal of that."""

    values: NDArray
    dtype: DType

    @classmethod
    def of(cls, caller: str, mean: Any, std: Any, channels: int, dtype: DType) -> Statistics:
        means = per_channel(caller, "mean", mean, channels, dtype)
        stds = per_channel(caller, "std", std, channels, dtype)
        with np.errstate(over="ignore"):
            return cls(np.stack([means, stds, 1 / stds]), dtype)

    @property
    def view(self) -> View:
        return View.dense("statistics", self.dtype, self.values.shape)

    @property
    def ordinary(self) -> bool:
        """Whether normalising an 8-bit pixel stays far from overflow and underflow."""
        sizes = abs(self.values[self.values != 0])
        return bool(((sizes < _ORDINARY) & (sizes > 1 / _ORDINARY)).all())


def constants(caller: str, given: Any) -> Any:
    """A mean or std with any arrays in it as numbers or lists."""
    front = BY_TYPE.get(type(given))
    if getattr(given, "requires_grad", False) or (front and front.has_tangent(given)):
        raise TypeError(f"{caller}: mean and std get no gradients, so must not require them")
    if isinstance(given, tuple | list) and not all(type(value) is float for value in given):
        return tuple(constants(caller, value) for value in given)
    return given.tolist() if hasattr(given, "tolist") else given


def per_channel(caller: str, name: str, given: Any, channels: int, dtype: DType) -> NDArray:
    """`given`, the mean or the std, as a value for each channel."""
    values = [_unwrapped(value) for value in (given if isinstance(given, tuple) else (given,))]
    if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
        raise TypeError(f"{caller}: {name} must be a number or one for each channel, got {given!r}")
    if len(values) not in (1, channels):
        raise ValueError(
            f"{caller}: {name} needs one value or {channels}, one a channel, "
            f"got {len(values)}: {given!r}"
        )
    with np.errstate(over="ignore"):
        rounded = np.array([as_float(value) for value in values]).astype(dtype.numpy)
    if not np.isfinite(rounded).all() or (name == "std" and not rounded.all()):
        rule = "finite and not zero" if name == "std" else "finite"
        raise ValueError(f"{caller}: {name} must be {rule} in {dtype}, got {given!r}")
    return np.broadcast_to(rounded, channels)


def as_float(value: Any) -> float:
    return float(value) if abs(value) <= sys.float_info.max else math.inf


def _unwrapped(value: Any) -> Any:
    """So that statistics of shape (C, 1, 1) will do."""
    while isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    return value


class Divisor(NamedTuple):
    value: kl.Value
    reciprocal: kl.Value

    def divide(self, dividend: kl.Value, bounded: bool) -> kl.Value:
        """The correctly rounded quotient. `bounded` promises no overflow, underflow or NaN."""
        if not bounded or kl.target().name == "sse2":  # which has no fused multiply-add
            return dividend / self.value
        # One step of Newton's method from a rounded reciprocal gives the same bits for less work.
        estimate = dividend * self.reciprocal
        return kl.fma(kl.fma(-estimate, self.value, dividend), self.reciprocal, estimate)


def read_statistics(table: kl.Array, channels: Sequence[kl.Index]) -> tuple[kl.Value, Divisor]:
    """The mean and the std, with a lane for each of `channels`."""
    mean, *std = (kl.vector([table.load(row, c) for c in channels]) for row in range(3))
    return mean, Divisor(*std)
