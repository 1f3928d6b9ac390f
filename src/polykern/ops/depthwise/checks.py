"""The rules for the dtypes and shapes of a call."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from polykern.core import options
from polykern.core.dtypes import FLOATS, DType, f32, f64
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Axis, spatial_axes, transposed_axes

_SIZE_NAMES = {1: ["L"], 2: ["H", "W"], 3: ["D", "H", "W"]}
_MOST_TAPS = 1 << 30

Geometry = tuple[Any, ...]
"""Stride, padding, dilation and data format, as given. One option is looked up faster.

A transposed convolution's ends with its output padding.
"""


class Layer(NamedTuple):
    axes: tuple[Axis, ...]
    out_shape: tuple[int, ...]
    """Of y, in the caller's axes."""
    channels_last: bool

    def new_bias(self, dtype: DType | None) -> View | None:
        features = self.out_shape[-1 if self.channels_last else 1]
        return View.dense("db", dtype, [features]) if dtype else None

    def check_dy(self, caller: str, dy: View) -> None:
        if dy.shape != self.out_shape:
            raise ValueError(
                f"{caller}: dy must have the output's shape {self.out_shape}, got {dy.shape}"
            )


def check_dtypes(
    caller: str,
    data: dict[str, View | None],
    parameters: dict[str, View | None],
    optional: tuple[str, ...],
    mixed: bool,
) -> None:
    """With `mixed`, as under autocast, any floats narrower than float64 go together."""
    first = next(iter(data))
    for name, view in (data | parameters).items():
        if view is None and name in optional:
            continue
        if not isinstance(view, View):
            raise TypeError(
                f"{caller}: {name} must be an array, got {'a number' if view else None}"
            )
        options.dtype(caller, f"the dtype of {name}", view.dtype, FLOATS)
        leading = data[first].dtype  # type: ignore[union-attr]
        may_widen = name in parameters and leading.is_half
        if view.dtype is leading or (may_widen and view.dtype is f32):
            continue
        if not mixed or f64 in (view.dtype, leading):
            raise TypeError(
                f"{caller}: {name} must be {leading} like {first}"
                f"{', or float32' if may_widen else ''}, got {view.dtype}"
            )


def result_dtype(caller: str, x: View, autocast: Any) -> DType:
    if autocast is None or x.dtype is f64:
        return x.dtype
    return options.dtype(caller, "the autocast dtype", autocast, FLOATS)


def check_bias(caller: str, bias: View | None, features: int) -> None:
    if bias is not None and bias.shape != (features,):
        raise ValueError(f"{caller}: bias must have shape ({features},), got {bias.shape}")


def check_layer(
    caller: str, x: tuple[int, ...], weight: tuple[int, ...], bias: View | None, geometry: Geometry
) -> Layer:
    stride, padding, dilation, data_format, *transposed = geometry
    last = options.is_last(caller, data_format)
    _check_rank(caller, x, weight, last)
    sizes = x[1:-1] if last else x[2:]
    kernel, features = _filters(caller, x, weight, last, bool(transposed))
    if 0 in kernel:
        raise ValueError(f"{caller}: the filter needs a tap on every axis, got size {kernel}")
    if math.prod(kernel) > _MOST_TAPS:
        raise ValueError(f"{caller}: a filter has at most 2^30 taps, got size {kernel}")
    check_bias(caller, bias, features)
    if transposed:
        axes = transposed_axes(caller, sizes, kernel, stride, padding, dilation, *transposed)
    else:
        axes = spatial_axes(caller, sizes, kernel, stride, padding, dilation)
    out = [axis.size if transposed else axis.out for axis in axes]
    return Layer(axes, (x[0], *out, features) if last else (x[0], features, *out), last)


def _check_rank(caller: str, x: tuple[int, ...], weight: tuple[int, ...], last: bool) -> None:
    """Where the two disagree, the weight is taken to be right."""
    ranks = [len(weight) - 2] if len(weight) - 2 in _SIZE_NAMES else list(_SIZE_NAMES)
    if len(x) - 2 not in ranks:
        sizes = [", ".join(_SIZE_NAMES[rank]) for rank in ranks]
        wanted = " or ".join(f"(N, {size}, C)" if last else f"(N, C, {size})" for size in sizes)
        raise ValueError(
            f"{caller}: for weight of shape {weight}, x must have shape {wanted}, got {x}"
        )


def has_filter_rows(weight: tuple[int, ...], channels: int) -> bool:
    """Whether a shape starts with (channels * M, 1)."""
    is_multiple = weight[0] > 0 and weight[0] % channels == 0 if channels else not weight[0]
    return is_multiple and weight[1] == 1


def _filters(
    caller: str, x: tuple[int, ...], weight: tuple[int, ...], last: bool, transposed: bool
) -> tuple[tuple[int, ...], int]:
    """The size of a filter, and the number of filters."""
    channels = x[-1 if last else 1]
    taps = ", ".join(f"K{name}" for name in _SIZE_NAMES[len(x) - 2])
    fits = len(weight) == len(x)
    if last:
        wanted = f"({taps}, {channels}, M)"
        fits = fits and weight[-2] == channels and weight[-1] > 0
    elif transposed:
        wanted = f"({channels}, M, {taps})"
        fits = fits and weight[0] == channels and weight[1] > 0
    else:
        wanted = f"({channels} * M, 1, {taps})"
        fits = fits and has_filter_rows(weight, channels)
    if not fits:
        raise ValueError(
            f"{caller}: for x of shape {x} and data_format {options.DATA_FORMATS[last]!r}, "
            f"weight must have shape {wanted}, got {weight}"
        )
    return (weight[:-2], channels * weight[-1]) if last else (weight[2:], weight[0] * weight[1])
