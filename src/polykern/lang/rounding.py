"""Rounding floats to whole numbers, and division with a remainder."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from polykern.lang.arithmetic import FRACTION_BITS, copysign, real
from polykern.lang.control import loop_while, var
from polykern.lang.tracer import lanewise
from polykern.lang.values import Operand, Value, as_value, select
from polykern.lang.vectors import reduce


def _whole(operand: Operand, adjust: Callable[[Value, Value], Value]) -> Value:
    """`adjust(x, nearest)` with the sign of x. Integers stay as they are."""
    value = as_value(operand)
    if not value.dtype.is_float:
        return value
    x = real(value)
    limit = 2.0 ** FRACTION_BITS[x.dtype]  # from here on, a float has no fraction
    nearest = copysign(select(abs(x) < limit, abs(x) + limit - limit, x), x)
    adjusted = adjust(x, nearest)
    return nearest if adjusted is nearest else copysign(adjusted, x)


@lanewise
def round(value: Operand) -> Value:
    """The nearest whole number, with ties to even."""
    return _whole(value, lambda x, nearest: nearest)


@lanewise
def floor(value: Operand) -> Value:
    return _whole(value, lambda x, nearest: select(nearest > x, nearest - 1, nearest))


@lanewise
def ceil(value: Operand) -> Value:
    return _whole(value, lambda x, nearest: select(nearest < x, nearest + 1, nearest))


@lanewise
def trunc(value: Operand) -> Value:
    """The whole number towards zero."""
    return _whole(value, lambda x, near: select(abs(near) > abs(x), abs(near) - 1, near))


def float_divmod(top: Value, bottom: Value) -> tuple[Value, Value]:
    """Python's divmod, except that a zero divisor gives (top / bottom, NaN)."""
    truncated = copysign(_exact_remainder(abs(top), abs(bottom)), top)
    wraps = (truncated != 0) & ((truncated < 0) ^ (bottom < 0))
    quotient = (top - truncated) / bottom
    quotient = select(wraps, quotient - 1, quotient)
    below = floor(quotient)  # the division may have rounded away from the whole number
    quotient = select(quotient - below > 0.5, below + 1, below)
    quotient = select(bottom == 0, top / bottom, copysign(quotient, top / bottom))
    return quotient, copysign(select(wraps, truncated + bottom, truncated), bottom)


def _exact_remainder(top: Value, bottom: Value) -> Value:
    """Long division, one step for each bit of the quotient. Every subtraction is exact."""
    defined = (top < math.inf) & (bottom > 0)
    divisor = select(defined & (bottom <= top), bottom, math.nan)  # NaN ends both loops
    rest, step = var(top), var(divisor)
    for _ in loop_while(lambda: reduce(step.get() * 2 <= top, operator.or_)):
        doubled = step.get() * 2
        step.set(select(doubled <= top, doubled, step.get()))
    for _ in loop_while(lambda: reduce(step.get() >= divisor, operator.or_)):
        size, left = step.get(), rest.get()
        rest.set(select(left >= size, left - size, left))
        step.set(select(size > divisor, size * 0.5, math.nan))
    return select(defined, rest.get(), math.nan)
