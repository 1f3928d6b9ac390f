"""Scales, means and standard deviations: checking them, and dividing by them as PyTorch does."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polykern import lang as kl
from polykern.core.dtypes import DType, f32, f64, u8, u16
from polykern.core.views import View
from polykern.runtime.frontend import BY_TYPE
from polykern.runtime.plans import Launch, Plan

_ORDINARY = 2.0**30
_SCALES = {u8: 1 / 255, u16: 1 / 65535}
_OVERFLOWS = {f32: 2.0**128 - 2.0**103, f64: math.inf}
_UNDERFLOWS = {f32: 2.0**-150, f64: 0.0}
_MOST_PASSED = 16


class Statistics(NamedTuple):
    """The numbers of (pixel * scale - mean) / std. They are plain, so that a tape can follow them.

    Kernels read them from a table with a column for each channel. Its rows are the mean, the std,
    its reciprocal, `levels` and its reciprocal.
    """

    mean: tuple[float, ...]
    """One for each channel, or one for all, as is the std."""
    std: tuple[float, ...]
    columns: int
    """If there are more than channels, the channels repeat."""
    dtype: DType
    levels: float = 1.0
    """The divisor that the scale stands for, or if it `multiplies`, the scale itself."""
    multiplies: bool = False

    @classmethod
    def of(cls, caller: str, mean: Any, std: Any, channels: int, dtype: DType) -> Statistics:
        means = per_channel(caller, "mean", mean, channels, dtype)
        return cls(means, per_channel(caller, "std", std, channels, dtype), channels, dtype)

    def scaled(self, caller: str, scale: Any) -> Statistics:
        """A scale such as 1 / 255 is inexact, so it is applied as the division it stands for."""
        if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
            raise TypeError(f"{caller}: scale must be a number, got {scale!r}")
        factor = _as_float(scale)
        if not abs(factor) < _OVERFLOWS[self.dtype]:
            raise ValueError(f"{caller}: scale must be finite in {self.dtype}, got {scale!r}")
        if 2.0**-24 <= abs(factor) <= 1 and 1 / (divisor := round(2 / factor) / 2) == factor:
            return self._replace(levels=divisor)
        return self._replace(levels=factor, multiplies=True)

    @property
    def view(self) -> View:
        return View.dense("statistics", self.dtype, (5, self.columns))

    @property
    def ordinary(self) -> bool:
        """Whether normalising an 8-bit pixel stays far from overflow and underflow."""
        sizes = map(abs, (*self.mean, *self.std, self.levels))
        return all(size == 0 or 1 / _ORDINARY < size < _ORDINARY for size in sizes)

    def given_to(self, plan: Plan, passing: bool) -> Plan:
        """With the table as a constant, or for `passing` numbers, written by a launch."""
        if passing and max(len(self.mean), len(self.std)) <= _MOST_PASSED:
            write = Launch(write_statistics(self.view, self.mean, self.std, self.levels), 1)
            launches, scratch = [write, *plan.launches], [*plan.scratch, self.view]
            return replace(plan, launches=launches, scratch=scratch)
        rows = [np.resize(row, self.columns) for row in (self.mean, self.std, self.levels)]
        mean, std, levels = np.array(rows, self.dtype.numpy)
        with np.errstate(over="ignore", divide="ignore"):
            table = np.stack([mean, std, 1 / std, levels, 1 / levels])
        return replace(plan, tables={**plan.tables, self.view: table})


@kl.kernel
def write_statistics(
    table: kl.Out, mean: tuple[kl.Value, ...], std: tuple[kl.Value, ...], levels: kl.Value
) -> None:
    for row, given in (0, mean), (1, std), (3, (levels,)):
        for first, number in enumerate(given):
            value = number.to(table.dtype)
            reciprocal = 1 / value
            for channel in kl.loop(first, table.shape[1], len(given)):
                table.store(row, channel, value)
                if row:
                    table.store(row + 1, channel, reciprocal)


def scale_of(caller: str, given: Any, pixels: DType, name: str = "scale") -> Any:
    """The scale that was given, or else the one that brings the pixels' range to 0 to 1."""
    if given is None and pixels not in _SCALES:
        raise ValueError(
            f"{caller}: {pixels} images have no fixed range, so write {name}=1 if theirs is "
            f"0 to 1, or {name}=1 / 255 if it is 0 to 255"
        )
    return _SCALES[pixels] if given is None else given


def constants(caller: str, given: Any) -> Any:
    """A mean or std with any arrays in it as numbers or lists."""
    if type(given) is float or (type(given) in (tuple, list) and {*map(type, given)} == {float}):
        return given if type(given) is not list else tuple(given)
    front = BY_TYPE.get(type(given))
    if getattr(given, "requires_grad", False) or (front and front.has_tangent(given)):
        raise TypeError(f"{caller}: mean and std get no gradients, so must not require them")
    if isinstance(given, tuple | list):
        return tuple(constants(caller, value) for value in given)
    return given.tolist() if hasattr(given, "tolist") else given


def per_channel(
    caller: str, name: str, given: Any, channels: int, dtype: DType
) -> tuple[float, ...]:
    """`given`, the mean or the std, as one value or one for each channel."""
    values = [_unwrapped(value) for value in (given if isinstance(given, tuple) else (given,))]
    if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
        raise TypeError(f"{caller}: {name} must be a number or one for each channel, got {given!r}")
    if len(values) not in (1, channels):
        raise ValueError(
            f"{caller}: {name} needs one value or {channels}, one a channel, "
            f"got {len(values)}: {given!r}"
        )
    found, least = tuple(map(_as_float, values)), _UNDERFLOWS[dtype] if name == "std" else -1
    if not all(least < abs(value) < _OVERFLOWS[dtype] for value in found):
        rule = "finite and not zero" if name == "std" else "finite"
        raise ValueError(f"{caller}: {name} must be {rule} in {dtype}, got {given!r}")
    return found


def _as_float(value: Any) -> float:
    if not abs(value) <= sys.float_info.max:
        return math.inf
    return value * 1.0 if isinstance(value, int | float) else float(value)  # which would pin a tape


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
        if not bounded or not kl.target().fuses_products:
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
        value = value * levels.value if self.multiplies else levels.divide(value, self.bounded)
        return self.std.divide(value - self.mean, self.bounded)
