"""Raising to a power."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from typing import Any

from polykern.core.dtypes import f32, f64, signed, u32, unsigned
from polykern.lang import rounding
from polykern.lang.arithmetic import FRACTION_BITS, copysign, fma, real, sqrt
from polykern.lang.control import loop, loop_while, otherwise, var, when
from polykern.lang.exponentials import EXP_RANGE, LN2, limited, scaled, split_exp, split_log
from polykern.lang.polynomials import horner
from polykern.lang.tracer import current, kernel_error, lanewise
from polykern.lang.values import Operand, Value, constant, select, unify
from polykern.lang.vectors import reduce

Pair = tuple[Value, Value]
"""A number as a float and what rounding it to that float left over."""

SHORT_POWERS = (2, 3, 0.5, 1, 4, -1, -0.5, -2, 0)
"""Exponents that take a few instructions, the commonest first."""

_MOST_FACTORS = 64
_TWO_THIRDS = {f32: (0.6666666865348816, -1.9868214925130207e-08),
               f64: (0.6666666666666666, 3.700743415417188e-17)}  # fmt: skip
_ATANH_TERMS = {f32: 5, f64: 11}
_HUGE_EXPONENT = 2.0**80  # overflows any base but 1, yet not its product with a logarithm


@lanewise
def pow(base: Operand, exponent: Operand) -> Value:
    """base ** exponent. Integers wrap, and with a negative exponent are truncated."""
    x, y = unify(base, exponent)
    known: Any = exponent if isinstance(exponent, numbers.Real) else None
    if x.dtype.is_integer:
        return _by_squaring(x, int(known)) if known is not None and known >= 0 else _integer(x, y)
    if not x.dtype.is_float:
        raise kernel_error(f"** is for numbers, not {x.dtype}; convert with .to(dtype)")
    x, y = real(x), real(y)
    if known not in SHORT_POWERS:
        if known is not None and _multiplies_widely(x) and known in range(_MOST_FACTORS + 1):
            return _by_squaring(x.to(f64), int(known)).to(f32)
        return _general(x, y)
    if known in (0.5, -0.5):
        root = select(x == -math.inf, math.inf, sqrt(x + 0.0))  # pow differs at -inf and -0.0
        return root if known > 0 else 1 / root
    return _by_squaring(x if known >= 0 else 1 / x, abs(int(known)))


def uniform_pow(base: Value, exponent: Value) -> Value:
    """`pow` for a scalar exponent that all elements share, so that branching on it costs little."""
    if base.dtype.is_integer:
        power = _by_squaring_loop(base, exponent.bitcast(unsigned(exponent.dtype.itemsize)))
        return select((exponent < 0) & (abs(base) != 1), 0, power)
    result = var(constant(1, base.dtype, base.lanes))
    with contextlib.ExitStack() as branches:
        for known in SHORT_POWERS:
            with when(exponent == known):
                result.set(pow(base, known))
            branches.enter_context(otherwise())
        if _multiplies_widely(base):
            is_small = (exponent > 0) & (exponent <= _MOST_FACTORS)
            with when(is_small & (rounding.round(exponent) == exponent)):
                result.set(_by_squaring_loop(base.to(f64), exponent.to(u32)).to(f32))
            branches.enter_context(otherwise())
        result.set(pow(base, exponent))
    return result.get()


def _multiplies_widely(x: Value) -> bool:
    """Whether a whole power is a product in float64, which many GPUs are slow at."""
    return x.dtype is f32 and current().target.model == "simd"


def _by_squaring_loop(x: Value, exponent: Value) -> Value:
    result, square, rest = var(constant(1, x.dtype, x.lanes)), var(x), var(exponent)
    for _ in loop_while(lambda: rest.get() != 0):
        with when(rest.get() & 1 != 0):
            result.set(result.get() * square.get())
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return result.get()


def _by_squaring(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else constant(1, x.dtype, x.lanes)
    result = _by_squaring(x * x, exponent // 2)
    return result * x if exponent % 2 else result


def _integer(x: Value, y: Value) -> Value:
    result, square, rest = var(constant(1, x.dtype, x.lanes)), var(x), var(y)
    for _ in loop(x.dtype.bits):
        result.set(select(rest.get() & 1 != 0, result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return select((y < 0) & (abs(x) != 1), 0, result.get())


def _general(x: Value, y: Value) -> Value:
    """exp(y log |x|), with the product in two floats, as exp multiplies its error by hundreds."""
    size, (low, high) = abs(x), EXP_RANGE[x.dtype]
    logarithm, logarithm_rest = _precise_log(size)
    finite = limited(y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    product, rest = _product(logarithm, finite)
    rest = select(abs(product) < -low, rest + logarithm_rest * finite, 0.0)
    q, exponent = split_exp(limited(product, low, high), rest)
    power = scaled(1 + q, exponent)
    if current().target.model != "simd":
        return _with_special_cases(x, y, power)
    result = var(power)
    with when(~reduce((x > 0) & (x < math.inf) & (y == y), operator.and_)):
        result.set(_with_special_cases(x, y, power))
    return result.get()


def _with_special_cases(x: Value, y: Value, power: Value) -> Value:
    """`power` is that of |x|, where that is finite and not zero."""
    extreme = select((x == 0) ^ (y < 0), constant(0, x.dtype), math.inf)
    result = select((x == 0) | (abs(x) == math.inf), extreme, power)

    whole = rounding.round(y) == y
    result = select(whole & (rounding.round(y * 0.5) != y * 0.5), copysign(result, x), result)
    undefined = (x != x) | (y != y) | ((x < 0) & (x > -math.inf) & ~whole)
    return select((y == 0) | (x == 1), 1.0, select(undefined, math.nan, result))


def _precise_log(x: Value) -> Pair:
    """n log 2 + 2 atanh(s), where the terms 2 s and 2/3 s^3 need two floats each."""
    f, n = split_log(x)
    divisor, divisor_rest = _sum(constant(2, x.dtype), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    back, back_rest = _product(s, divisor)
    s_rest = (f - back - back_rest - s * divisor_rest) * reciprocal

    square, square_rest = _product(s, s)
    cube, cube_rest = _product(square, s)
    cube_rest += square_rest * s + 3 * square * s_rest
    series = square * horner(square, [2 / (2 * k + 5) for k in range(_ATANH_TERMS[x.dtype])])
    factor, factor_rest = _sum(constant(_TWO_THIRDS[x.dtype][0], x.dtype), series)
    odd, odd_rest = _product(cube, factor)
    odd_rest += cube_rest * factor + cube * (factor_rest + _TWO_THIRDS[x.dtype][1])

    small, small_rest = _sum(2 * s, odd)
    total, rest = _sum(n * LN2[x.dtype][0], small)
    return _sum(total, rest + (small_rest + (odd_rest + 2 * s_rest)) + n * LN2[x.dtype][1])


def _sum(larger: Value, smaller: Value) -> Pair:
    total = larger + smaller
    return total, smaller - (total - larger)


def _product(left: Value, right: Value) -> Pair:
    if current().target.fuses_products:
        product = left * right
        return product, fma(left, right, -product)
    # Dekker's product, since `fma` is not fused here.
    mask = -1 << FRACTION_BITS[left.dtype] // 2 + 1
    bits = signed(left.dtype.itemsize)
    a, b = ((side.bitcast(bits) & mask).bitcast(side.dtype) for side in (left, right))
    a_rest, b_rest, product = left - a, right - b, left * right
    return product, a * b - product + a * b_rest + a_rest * b + a_rest * b_rest
