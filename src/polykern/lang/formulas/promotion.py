"""PyTorch's rules for the dtype of a result, with NumPy's for the integer pairs that it refuses."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polykern.core.dtypes import DType, as_dtype, boolean, f32


class Standing(enum.IntEnum):
    """An operand widens one of higher standing only from bool to integer, or either to float."""

    NUMBER = 0
    NO_AXES = 1
    ARRAY = 2


class Kind(NamedTuple):
    dtype: DType
    standing: Standing = Standing.ARRAY


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype is not boolean)


def can_store(result: DType, destination: DType) -> bool:
    return _category(result) <= _category(destination)


def _pair(left: DType, right: DType) -> DType:
    if _category(left) != _category(right):
        return max(left, right, key=_category)
    if left is not right and left.is_half and right.is_half:
        return f32
    if left.is_float:
        return max(left, right, key=lambda dtype: dtype.itemsize)
    return as_dtype(np.promote_types(left.numpy, right.numpy))


def promote(kinds: Sequence[Kind], standing: Standing = Standing.NUMBER) -> Kind:
    """The kind of a result, which has at least the given standing."""
    standing = max(standing, *(kind.standing for kind in kinds))
    dtype = boolean
    for level in sorted({kind.standing for kind in kinds}, reverse=True):
        joined = functools.reduce(_pair, [kind.dtype for kind in kinds if kind.standing == level])
        if level == Standing.NUMBER < standing and joined.is_float:
            joined = f32
        if _category(joined) > _category(dtype):
            dtype = joined
    return Kind(dtype, standing)
