"""Scales, means and standard deviations: checking them, and dividing by them as PyTorch does."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern import lang as kl
from polykern.core.dtypes import DType, u8, u16
from polykern.core.views import View
from polykern.runtime.frontend import BY_TYPE

NDArray = np.ndarray[Any, Any]

_ORDINARY = 2.0**30
_SCALES = {u8: 1 / 255, u16: 1 / 65535}


class Statistics(NamedTuple):
    """A table whose rows are each channel's mean, its std, and the reciprocal of that.

    With a scale there are two more: the divisor that it stands for, and the scale itself.
    """

    values: NDArray
    dtype: DType
    multiplies: bool = False
    """Whether the scale stands for no division."""

    @classmethod
    def of(cls, caller: str, mean: Any, std: Any, channels: int, dtype: DType) -> Statistics:
        means = per_channel(caller, "mean", mean, channels, dtype)
        stds = per_channel(caller, "std", std, channels, dtype)
        with np.errstate(over="ignore"):
            return cls(np.stack([means, stds, 1 / stds]), dtype)

    def scaled(self, caller: str, scale: Any) -> Statistics:
        """A scale such as 1 / 255 is inexact, so it is applied as the division it stands for."""
        if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
            raise TypeError(f"{caller}: scale must be a number, got {scale!r}")
        factor, real = as_float(scale), self.dtype.numpy
        if not abs(factor) <= float(np.finfo(real).max):
            raise ValueError(f"{caller}: scale must be finite in {self.dtype}, got {scale!r}")
        divisor = round(2 / factor) / 2 if 2.0**-24 <= abs(factor) <= 1 else math.inf
        multiplies = 1 / divisor != factor or factor == 0
        rows = np.empty((2, self.values.shape[1]), real)
        rows[0], rows[1] = 1 if multiplies else divisor, factor
        return Statistics(np.concatenate([self.values, rows]), self.dtype, multiplies)

    @property
    def view(self) -> View:
        return View.dense("statistics", self.dtype, self.values.shape)

    @property
    def ordinary(self) -> bool:
        """Whether normalising an 8-bit pixel stays far from overflow and underflow."""
        sizes = abs(self.values[self.values != 0])
        return bool(((sizes < _ORDINARY) & (sizes > 1 / _ORDINARY)).all())


def scale_of(caller: str, given: Any, pixels: DType) -> Any:
    """The scale that was given, or else the one that brings the pixels' range to 0 to 1."""
    if given is None and pixels not in _SCALES:
        raise ValueError(
            f"{caller}: {pixels} images have no fixed range, so write scale=1 if theirs is 0 to 1, "
            "or scale=1 / 255 if it is 0 to 255"
        )
    return _SCALES[pixels] if given is None else given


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


class Normalizer(NamedTuple):
    """Gives (pixel * scale - mean) / std, with each step rounded."""

    mean: kl.Value
    std: Divisor
    levels: Divisor
    multiplies: bool
    bounded: bool

    @classmethod
    def read(
        cls, table: kl.Array, channels: Sequence[kl.Index], multiplies: bool, bounded: bool
    ) -> Normalizer:
        levels = Divisor(table.load(3, 0), table.load(4, 0))
        return cls(*read_statistics(table, channels), levels, multiplies, bounded)

    def __call__(self, pixel: kl.Value) -> kl.Value:
        value, levels = pixel.to(self.mean.dtype), self.levels
        value = value * levels.reciprocal if self.multiplies else levels.divide(value, self.bounded)
        return self.std.divide(value - self.mean, self.bounded)
