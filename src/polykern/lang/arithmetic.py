"""Lane-by-lane functions that are one or two instructions."""

from __future__ import annotations

import builtins
from typing import Any

from polykern.core.dtypes import boolean, unsigned
from polykern.lang.values import Condition, Index, Operand, Value, apply, as_value, select, unify


def where(condition: Condition, chosen: Operand, otherwise: Operand) -> Value:
    """`chosen` where the condition holds, else `otherwise`. Both are always computed."""
    if isinstance(condition, Value):
        return select(condition, chosen, otherwise)
    return unify(chosen, otherwise)[0 if condition else 1]


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """left * right + addend, rounded once where the device can. Nothing else is ever fused."""
    return apply("fma", *unify(left, right, addend))


def sqrt(value: Operand) -> Value:
    """The correctly rounded square root."""
    return apply("sqrt", as_value(value))


def abs(value: Operand) -> Value:
    return builtins.abs(as_value(value))


def minimum(left: Operand, right: Operand) -> Value:
    """The lesser operand, or NaN if either is."""
    first, second = unify(left, right)
    if first.dtype.is_float:
        return select((first < second) | (first != first), first, second)
    return first & second if first.dtype is boolean else apply("min", first, second)


def maximum(left: Operand, right: Operand) -> Value:
    """The greater operand, or NaN if either is."""
    first, second = unify(left, right)
    if first.dtype.is_float:
        return select((first > second) | (first != first), first, second)
    return first | second if first.dtype is boolean else apply("max", first, second)


def within(index: Index, size: Index) -> Value:
    """Whether 0 <= index < size, in one comparison."""
    position, limit = unify(index, size)
    as_unsigned = unsigned(position.dtype.itemsize)
    return position.bitcast(as_unsigned) < limit.bitcast(as_unsigned)


def divmod(index: Index, size: Index) -> tuple[Value, Value]:
    """Quotient and remainder for index >= 0 and size > 0: cheaper than // and %."""
    top, bottom = unify(index, size)
    as_unsigned = unsigned(top.dtype.itemsize)
    divisor = bottom.bitcast(as_unsigned)
    if not isinstance(size, int) or size <= 0:
        divisor = maximum(divisor, 1)  # so that a broken promise cannot trap
    quotient = apply("div", top.bitcast(as_unsigned), divisor).bitcast(top.dtype)
    return quotient, top - quotient * bottom


def unravel(index: Index, *sizes: Any) -> list[Value]:
    """The coordinates of a flat index, last fastest. The first is not limited by its size."""
    rest = as_value(index)
    coordinates = []
    for size in reversed(sizes[1:]):
        rest, coordinate = divmod(rest, size)
        coordinates.append(coordinate)
    return [rest, *reversed(coordinates)] if sizes else []
