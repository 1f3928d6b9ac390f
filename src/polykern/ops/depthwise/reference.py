"""Depthwise convolution in plain float64 NumPy, to check kernels against. Channels come first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from polykern.ops.depthwise.geometry import Axis, spatial_axes

NDArray = np.ndarray[Any, Any]


def convolve(x: NDArray, weight: NDArray, bias: NDArray | None = None, **geometry: Any) -> NDArray:
    axes = _axes(x, weight, **geometry)
    padded = _padded(x, weight, axes)
    y = np.zeros((len(x), len(weight), *(axis.out for axis in axes)))
    for tap, window in _windows(axes):
        y += padded[window] * _per_channel(weight[tap][:, 0], axes)
    return y if bias is None else y + _per_channel(bias, axes)


def gradients(
    dy: NDArray, x: NDArray, weight: NDArray, **geometry: Any
) -> tuple[NDArray, NDArray, NDArray]:
    """(dx, dw, db)."""
    axes = _axes(x, weight, **geometry)
    dy, padded = dy.astype(np.float64), _padded(x, weight, axes)
    spread, dw = np.zeros_like(padded), np.zeros(weight.shape)
    all_but_channels = (0, *range(2, dy.ndim))
    for tap, window in _windows(axes):
        spread[window] += dy * _per_channel(weight[tap][:, 0], axes)
        dw[tap][:, 0] = (dy * padded[window]).sum(all_but_channels)
    unpadded: Any = (..., *(slice(axis.before, axis.before + axis.size) for axis in axes))
    inside = spread[unpadded]
    dx = inside.reshape(*x.shape[:2], _multiplier(x, weight), *x.shape[2:]).sum(2)
    return dx, dw, dy.sum(all_but_channels)


def _axes(
    x: NDArray, weight: NDArray, stride: object = 1, padding: object = 0, dilation: object = 1
) -> tuple[Axis, ...]:
    return spatial_axes("reference", x.shape[2:], weight.shape[2:], stride, padding, dilation)


def _multiplier(x: NDArray, weight: NDArray) -> int:
    return len(weight) // max(int(x.shape[1]), 1)


def _padded(x: NDArray, weight: NDArray, axes: tuple[Axis, ...]) -> NDArray:
    repeated = np.repeat(x.astype(np.float64), _multiplier(x, weight), axis=1)
    return np.pad(repeated, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)])


def _per_channel(values: NDArray, axes: tuple[Axis, ...]) -> NDArray:
    return values.astype(np.float64).reshape(len(values), *[1] * len(axes))


def _windows(axes: tuple[Axis, ...]) -> Iterator[tuple[Any, Any]]:
    """For each tap, the padded pixels that it multiplies."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        starts = [place * axis.dilation for place, axis in zip(tap, axes, strict=True)]
        pairs = zip(starts, axes, strict=True)
        yield (..., *tap), (..., *(slice(at, at + a.out * a.stride, a.stride) for at, a in pairs))
