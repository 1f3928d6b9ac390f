"""The pure operations in NumPy. A value has one row for each thread, or one row for all."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from polykern.core.dtypes import unsigned
from polykern.ir.nodes import Node

Rows = np.ndarray[Any, Any]


def _constant(node: Node) -> Any:
    (dtype, lanes, _), bits = node.attr
    held = unsigned(dtype.itemsize) if dtype.is_float else dtype
    return np.full((1, lanes), np.array(bits, held.numpy)).view(dtype.numpy)


def _divide(node: Node, dividend: Rows, divisor: Rows) -> Any:
    if node.type.dtype.is_float:
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _fma(node: Node, left: Rows, right: Rows, addend: Rows) -> Any:
    """Through a wider float, except where that could round twice. There the C library decides."""
    dtype = left.dtype
    product = left.astype(np.float64 if dtype == np.float32 else np.longdouble) * right
    wide = product + addend
    result = wide.astype(dtype)
    if dtype == np.float32:
        # The product is exact, so the sum must have been rounded to a tie: 28 low bits of zero.
        inexact = (wide - product != addend) | (wide - addend != product)
        doubtful = inexact & (wide.view(np.uint64) << 36 == 0) & np.isfinite(wide)
    else:
        slack = (abs(product) + abs(wide)) * np.finfo(wide.dtype).eps
        doubtful = (wide - slack).astype(dtype) < (wide + slack).astype(dtype)
    if doubtful.any():
        operands = (part[doubtful].tolist() for part in np.broadcast_arrays(left, right, addend))
        result[doubtful] = list(map(_exact_fma(dtype.itemsize), *operands))
    return result


@functools.cache
def _exact_fma(itemsize: int) -> Any:
    name, real = ("fmaf", ctypes.c_float) if itemsize == 4 else ("fma", ctypes.c_double)
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    return ctypes.CFUNCTYPE(real, real, real, real)((name, library))


def _flushed(values: Rows) -> Rows:
    return np.where(abs(values) < 2.0**-126, values * 0, values)


def _dot_pairs(node: Node, left: Rows, right: Rows, total: Rows) -> Any:
    for lane in 1, 0:
        factors = (_flushed(side[:, lane::2].astype(np.float32)) for side in (left, right))
        total = _flushed(_fma(node, next(factors), next(factors), _flushed(total)))
    return total


def _approximate(function: Callable[[Rows], Rows]) -> Callable[..., Any]:
    """Subnormals count as zero, as on a GPU. Rounding toward zero stands for its error."""

    def run(node: Node, operand: Rows) -> Any:
        exact = _flushed(function(_flushed(operand).astype(np.float64)))
        return (exact.view(np.uint64) >> 29 << 29).view(np.float64).astype(np.float32)

    return run


def _side_by_side(node: Node, *parts: Rows) -> Rows:
    return parts[0] if len(parts) == 1 else np.concatenate(np.broadcast_arrays(*parts), axis=1)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: function(*operands)


PURE: dict[str, Callable[..., Any]] = {
    "const": _constant,
    "add": _plain(np.add),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    "div": _divide,
    "rem": _plain(np.fmod),
    "shl": _plain(np.left_shift),
    "shr": _plain(np.right_shift),
    "min": _plain(np.minimum),
    "max": _plain(np.maximum),
    "and": _plain(np.bitwise_and),
    "or": _plain(np.bitwise_or),
    "xor": _plain(np.bitwise_xor),
    "neg": _plain(np.negative),
    "abs": _plain(np.abs),
    "sqrt": _plain(np.sqrt),
    "fma": _fma,
    "dot_pairs": _dot_pairs,
    "approximate_exp2": _approximate(np.exp2),
    "approximate_reciprocal": _approximate(np.reciprocal),
    "lt": _plain(np.less),
    "le": _plain(np.less_equal),
    "eq": _plain(np.equal),
    "ne": _plain(np.not_equal),
    "select": _plain(np.where),
    "convert": lambda node, value: value.astype(node.type.dtype.numpy),
    "bitcast": lambda node, value: np.ascontiguousarray(value).view(node.type.dtype.numpy),
    "pick": lambda node, *sources: _side_by_side(node, *sources)[:, list(node.attr)],
    "vector": _side_by_side,
}
