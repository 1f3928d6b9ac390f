"""Depthwise convolution in plain float64 NumPy, to check kernels against. Channels come first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polykern.ops.depthwise.geometry import Axis, spatial_axes, transposed_axes

NDArray = np.ndarray[Any, Any]


def _sigmoid(z: NDArray) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _normal_mass(z: NDArray) -> Any:
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)) / 2


# Each function, and its slope.
ACTIVATIONS: dict[str | None, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    None: (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda z: ~(z <= 0)),  # as in PyTorch, a NaN passes
    "relu6": (lambda z: np.clip(z, 0, 6), lambda z: ~((z <= 0) | (z >= 6))),
    "silu": (lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z))),
    "gelu": (
        lambda z: z * _normal_mass(z),
        lambda z: _normal_mass(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    ),
    "hardswish": (
        lambda z: z * np.clip(z + 3, 0, 6) / 6,
        lambda z: np.where(abs(z) >= 3, z > 0, z / 3 + 0.5),
    ),
}


def convolve(
    x: NDArray,
    weight: NDArray,
    bias: NDArray | None = None,
    activation: str | None = None,
    **geometry: Any,
) -> Any:
    axes = _axes(x, weight, **geometry)
    padded = _padded(x, weight, axes)
    y = np.zeros((len(x), len(weight), *(axis.out for axis in axes)))
    for tap, window in _windows(axes):
        y += padded[window] * _per_channel(weight[tap][:, 0], axes)
    return ACTIVATIONS[activation][0](y if bias is None else y + _per_channel(bias, axes))


def gradients(
    dy: NDArray,
    x: NDArray,
    weight: NDArray,
    bias: NDArray | None = None,
    activation: str | None = None,
    **geometry: Any,
) -> tuple[NDArray, NDArray, NDArray]:
    """(dx, dw, db)."""
    axes = _axes(x, weight, **geometry)
    dy, padded = dy.astype(np.float64), _padded(x, weight, axes)
    if activation is not None:
        dy = dy * ACTIVATIONS[activation][1](convolve(x, weight, bias, **geometry))
    spread, dw = np.zeros_like(padded), np.zeros(weight.shape)
    all_but_channels = (0, *range(2, dy.ndim))
    for tap, window in _windows(axes):
        spread[window] += dy * _per_channel(weight[tap][:, 0], axes)
        dw[tap][:, 0] = (dy * padded[window]).sum(all_but_channels)
    inside = spread[_unpadded(axes)]
    dx = inside.reshape(*x.shape[:2], _multiplier(x, weight), *x.shape[2:]).sum(2)
    return dx, dw, dy.sum(all_but_channels)


def transpose(x: NDArray, weight: NDArray, bias: NDArray | None = None, **geometry: Any) -> Any:
    axes, whole, kept = _uncut(x, weight, **geometry)
    repeated, filters = _one_filter_each(x, weight)
    for tap, window in _windows(axes):
        whole[window] += repeated * _per_channel(filters[tap], axes)
    return whole[kept] if bias is None else whole[kept] + _per_channel(bias, axes)


def transpose_gradients(
    dy: NDArray, x: NDArray, weight: NDArray, bias: NDArray | None = None, **geometry: Any
) -> tuple[NDArray, NDArray, NDArray]:
    """(dx, dw, db)."""
    axes, whole, kept = _uncut(x, weight, **geometry)
    whole[kept] = dy
    repeated, filters = _one_filter_each(x, weight)
    terms, dw = np.zeros_like(repeated), np.zeros(filters.shape)
    all_but_channels = (0, *range(2, dy.ndim))
    for tap, window in _windows(axes):
        terms += whole[window] * _per_channel(filters[tap], axes)
        dw[tap] = (whole[window] * repeated).sum(all_but_channels)
    dx = terms.reshape(len(x), *weight.shape[:2], *x.shape[2:]).sum(2)
    return dx, dw.reshape(weight.shape), whole.sum(all_but_channels)


def _uncut(
    x: NDArray,
    weight: NDArray,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    output_padding: object = 0,
) -> tuple[tuple[Axis, ...], NDArray, Any]:
    """A transposed convolution's axes, zeros for all that its taps reach, and the part kept."""
    geometry = stride, padding, dilation, output_padding
    axes = transposed_axes("reference", x.shape[2:], weight.shape[2:], *geometry)
    sizes = [axis.before + axis.size + max(axis.after, 0) for axis in axes]
    return axes, np.zeros((len(x), math.prod(weight.shape[:2]), *sizes)), _unpadded(axes)


def _one_filter_each(x: NDArray, weight: NDArray) -> tuple[NDArray, NDArray]:
    repeated = np.repeat(x.astype(np.float64), weight.shape[1], axis=1)
    return repeated, weight.reshape(repeated.shape[1], *weight.shape[2:])


def _unpadded(axes: tuple[Axis, ...]) -> Any:
    return ..., *(slice(axis.before, axis.before + axis.size) for axis in axes)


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
