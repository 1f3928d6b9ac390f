"""Making vectors, rearranging their lanes and reducing them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from polykern.core.dtypes import DType
from polykern.lang.values import Operand, Value, apply, constant, unify

Combine = Callable[[Value, Value], Value]


def zeros(dtype: DType, lanes: int = 1) -> Value:
    return constant(0, dtype, lanes)


def iota(dtype: DType, lanes: int) -> Value:
    """The vector 0, 1, 2, ..."""
    return constant(range(lanes), dtype)


def vector(scalars: Sequence[Operand]) -> Value:
    """One lane for each scalar."""
    values = unify(*scalars)
    return values[0] if len(values) == 1 else apply("vector", *values)


def concat(parts: Sequence[Value]) -> Value:
    """The lanes of all the parts, end to end."""
    if all(part.lanes == 1 for part in parts):
        return vector(parts)
    if len(parts) == 1:
        return parts[0]
    middle = (len(parts) + 1) // 2
    left, right = concat(parts[:middle]), concat(parts[middle:])
    width = max(left.lanes, right.lanes)
    padded = [side.pick([min(i, side.lanes - 1) for i in range(width)]) for side in (left, right)]
    return apply("pick", *padded, attr=(*range(left.lanes), *range(width, width + right.lanes)))


def interleave(parts: Sequence[Value]) -> Value:
    """The first lane of each part, then the second of each, and so on."""
    lanes = parts[0].lanes
    order = [part * lanes + lane for lane in range(lanes) for part in range(len(parts))]
    return concat(parts).pick(order)


def reduce(value: Value, combine: Combine) -> Value:
    """Combine the lanes pairwise, in a fixed order."""
    if value.lanes == 1:
        return value
    if value.lanes % 2:
        return combine(reduce(value[:-1], combine), value[-1])
    half = value.lanes // 2
    return reduce(combine(value[:half], value[half:]), combine)


def sum(value: Value) -> Value:
    """The sum of a vector's lanes."""
    return reduce(value, operator.add)
