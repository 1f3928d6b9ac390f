"""Dividing vectors of integers on a CPU, which has an instruction only for one lane at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable

from polykern.core.dtypes import f64, i64
from polykern.lang.arithmetic import maximum, minimum
from polykern.lang.control import otherwise, var, when
from polykern.lang.values import Value, constant, select
from polykern.lang.vectors import reduce

_EXACT_BITS = 47
"""Below this many, a product in float64 errs by far less than the half that is added."""
_SHIFTER = 1.5 * 2.0**52
"""Adding it leaves the nearest integer in the lowest bits."""


def by_reciprocal(
    top: Value, bottom: Value, by_lanes: Callable[[], tuple[Value, Value]]
) -> tuple[Value, Value]:
    """Python's divmod, with (0, 0) for a zero divisor. `by_lanes` serves larger dividends."""
    if top.dtype.bits <= _EXACT_BITS:
        return _divide(top, bottom)
    limit, is_signed = 1 << _EXACT_BITS, top.dtype.kind == "int"
    results = [var(constant(0, top.dtype, top.lanes)) for _ in range(2)]
    is_small = (top < limit) & (top > -limit) if is_signed else top < limit
    with when(reduce(is_small, operator.and_)):
        for result, value in zip(results, _divide(top, bottom), strict=True):
            result.set(value)
    with otherwise():
        for result, value in zip(results, by_lanes(), strict=True):
            result.set(value)
    return results[0].get(), results[1].get()


def _divide(top: Value, bottom: Value) -> tuple[Value, Value]:
    """(top + 1/2) / bottom is never whole, so its floor is what is nearest to it less a half."""
    limit, is_zero = 2.0 ** (_EXACT_BITS + 1), bottom == 0  # any greater divisor gives the same
    reciprocal = select(is_zero, 0.0, 1 / maximum(minimum(bottom.to(f64), limit), -limit))
    addend = select(is_zero, 0.0, abs(reciprocal) * 0.5 - 0.5)
    shifted = top.to(f64) * reciprocal + addend + _SHIFTER
    quotient = (shifted.bitcast(i64) - constant(_SHIFTER, f64).bitcast(i64)).to(top.dtype)
    return quotient, select(is_zero, 0, top - quotient * bottom)
