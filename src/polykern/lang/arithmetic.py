"""Lane-by-lane functions that are one or two instructions."""

from __future__ import annotations

import builtins
import math
from typing import Any

from polykern.core.dtypes import boolean, compute_dtype, f32, f64, unsigned
from polykern.lang.tracer import lanewise
from polykern.lang.values import Condition, Index, Operand, Value, apply, as_value, select, unify

FRACTION_BITS = {f32: 23, f64: 52}


def real(operand: Operand) -> Value:
    """As the maths functions take it: float64 stays, and anything else becomes float32."""
    value = as_value(operand, f32)
    return value.to(compute_dtype(value.dtype))


@lanewise
def where(condition: Condition, chosen: Operand, otherwise: Operand) -> Value:
    """`chosen` where the condition holds, else `otherwise`. Both are always computed."""
    if isinstance(condition, Value):
        return select(condition, chosen, otherwise)
    return unify(chosen, otherwise)[0 if condition else 1]


@lanewise
def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """left * right + addend, rounded once where the device can. Nothing else is ever fused."""
    return apply("fma", *unify(left, right, addend))


@lanewise
def sqrt(value: Operand) -> Value:
    """The correctly rounded square root."""
    return apply("sqrt", real(value))


@lanewise
def rsqrt(value: Operand) -> Value:
    """1 / sqrt(value)."""
    return 1 / sqrt(value)


@lanewise
def abs(value: Operand) -> Value:
    return builtins.abs(as_value(value))


@lanewise
def minimum(left: Operand, right: Operand) -> Value:
    """The lesser operand, or NaN if either is."""
    first, second = unify(left, right)
    if first.dtype.is_float:
        return select((first < second) | (first != first), first, second)
    return first & second if first.dtype is boolean else apply("min", first, second)


@lanewise
def maximum(left: Operand, right: Operand) -> Value:
    """The greater operand, or NaN if either is."""
    first, second = unify(left, right)
    if first.dtype.is_float:
        return select((first > second) | (first != first), first, second)
    return first | second if first.dtype is boolean else apply("max", first, second)


@lanewise
def clamp(value: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """`value` limited to [low, high]; `high` wins if the two cross. NaN stays."""
    raised = value if low is None else maximum(value, low)
    return as_value(raised) if high is None else minimum(raised, high)


@lanewise
def sign(value: Operand) -> Value:
    """-1, 0 or 1, in the value's dtype. NaN stays."""
    number = as_value(value)
    if number.dtype is boolean:
        return number
    positive = select(number > 0, 1, number)
    return positive if number.dtype.kind == "uint" else select(number < 0, -1, positive)


@lanewise
def copysign(magnitude: Operand, signed: Operand) -> Value:
    """The first operand with the sign bit of the second."""
    first, second = map(real, unify(magnitude, signed))
    bits = unsigned(first.dtype.itemsize)
    sign_bit = second.bitcast(bits) & 1 << bits.bits - 1
    return (builtins.abs(first).bitcast(bits) | sign_bit).bitcast(first.dtype)


@lanewise
def isnan(value: Operand) -> Value:
    number = real(value)
    return number != number


@lanewise
def isinf(value: Operand) -> Value:
    return builtins.abs(real(value)) == math.inf


@lanewise
def isfinite(value: Operand) -> Value:
    return builtins.abs(real(value)) < math.inf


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
