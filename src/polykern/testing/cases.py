"""The arguments that an operator is checked with: their values, sizes and layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from polykern.core.dtypes import DType, as_dtype
from polykern.testing.engines import NDArray

EDGE_SIZES = (0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1025)
"""Nothing, and one either side of each vector, warp and block."""


class Case:
    """The arguments of one call: `Case(x, weight, padding=1)`."""

    def __init__(self, /, *arguments: Any, **options: Any) -> None:
        self.arguments, self.options = arguments, options

    def __repr__(self) -> str:
        named = [f"{name}={_describe(value)}" for name, value in self.options.items()]
        return f"({', '.join([*map(_describe, self.arguments), *named])})"


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        strides = [stride // max(value.itemsize, 1) for stride in value.strides]
        return f"{value.dtype}{list(value.shape)} with strides {strides}"
    return f"[{', '.join(map(_describe, value))}]" if isinstance(value, list) else repr(value)


class Draw:
    """`draw(3, size)` is a seeded random array in the dtype being checked, or in `dtype=`.

    Floats are normal and integers cover their range, unless `low` and `high` (excluded) are given.
    `draw.dtype` is the NumPy dtype, and `draw.rng` the generator.
    """

    def __init__(self, dtype: DType, seed: int) -> None:
        self.dtype = dtype.numpy
        self.rng = np.random.default_rng(seed)

    def __call__(
        self, *shape: int, dtype: Any = None, low: Any = None, high: Any = None
    ) -> NDArray:
        wanted = as_dtype(self.dtype if dtype is None else dtype)
        if wanted.is_integer:
            least, most = wanted.limits
            least, end = least if low is None else low, most + 1 if high is None else high
            return np.asarray(self.rng.integers(least, end, shape, wanted.numpy))
        if wanted.kind == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        values: Any = self.rng.standard_normal(shape)
        if low is not None or high is not None:
            low = (0 if high > 0 else high - 1) if low is None else low
            values = self.rng.uniform(low, low + 1 if high is None else high, shape)
        if wanted.kind == "complex":
            values = values + 1j * self.rng.standard_normal(shape)
        return np.asarray(values).astype(wanted.numpy)


def _filler(shape: tuple[int, ...], dtype: np.dtype[Any], lead: int = 0) -> NDArray:
    """All ones, which is NaN in every float, so that reading a gap shows."""
    raw = np.full(lead + int(np.prod(shape)) * dtype.itemsize, 0xFF, np.uint8)
    return raw[lead:].view(dtype).reshape(shape)


def _holding(array: NDArray, window: NDArray) -> NDArray:
    window[...] = array
    return window


def _channels_last(array: NDArray) -> NDArray:
    if array.ndim < 3:
        return array
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def _sliced(array: NDArray) -> NDArray:
    larger = _filler(tuple(size + 3 for size in array.shape), array.dtype)
    return _holding(array, larger[tuple(slice(1, -2) for _ in array.shape)])


def _broadcast(axis: int) -> Callable[[NDArray], NDArray]:
    return lambda array: np.broadcast_to(array.take([0], axis), array.shape)


LAYOUTS: dict[str, Callable[[NDArray], NDArray]] = {
    "transposed": np.asfortranarray,
    "channels_last": _channels_last,
    "sliced": _sliced,
    "stepped": lambda array: _holding(array, _filler((*array.shape, 2), array.dtype)[..., 0]),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": lambda array: _holding(array, _filler(array.shape, array.dtype, lead=1)),
    # These two change the values as well.
    "broadcast_first": _broadcast(0),
    "broadcast_last": _broadcast(-1),
}


def arranged(array: NDArray, layout: str | None) -> NDArray:
    """A read-only array in a layout, or as it was drawn."""
    result = LAYOUTS[layout](array) if layout and array.size and array.ndim else array
    result = result.view()
    result.flags.writeable = False
    return result
