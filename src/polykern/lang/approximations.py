"""Cheap float32 functions, each within one unit in the last place of a 16-bit result.

That holds for bfloat16's subnormals too, which the two instructions beneath would flush to zero.
"""

from __future__ import annotations

import math

from polykern.core.dtypes import f32, i32
from polykern.lang import polynomials
from polykern.lang.arithmetic import copysign, fma
from polykern.lang.exponentials import NORMAL_PEAK, limited
from polykern.lang.polynomials import horner
from polykern.lang.tracer import current
from polykern.lang.values import Operand, Value, apply, as_value, select, unify

_LOG2_E = 1 / math.log(2)
_LOWERED = 16  # powers of two, which keep a sigmoid's denominator finite until its result is zero
_TANH_IS_LINEAR = 2.0**-6


def _in_hardware() -> bool:
    return "approximations" in current().target.features


def approximate_exp2(value: Operand) -> Value:
    """2 ** value in float32, to 4e-6 or better. Results near the ends of the range may saturate."""
    x = as_value(value, f32).to(f32)
    if _in_hardware():
        return apply("approximate_exp2", x)
    x = limited(x, -127.0, 128.0)  # whose powers have the bits of zero and of infinity
    shift = 1.5 * 2.0**23 + 127  # adding it leaves the biased exponent in the low bits
    shifted = x + shift
    r = x - (shifted - shift)
    return horner(r, (1.0, *polynomials.ROUGH_EXP2)) * (shifted.bitcast(i32) << 23).bitcast(f32)


def approximate_reciprocal(value: Operand) -> Value:
    """1 / value in float32, to 1 ulp. A GPU takes a subnormal operand or result as zero."""
    x = as_value(value, f32).to(f32)
    return apply("approximate_reciprocal", x) if _in_hardware() else 1 / x


def divide(dividend: Operand, divisor: Operand) -> Value:
    if isinstance(divisor, float) and 2.0**-126 < abs(divisor) < 2.0**126:
        return as_value(dividend, f32) * (1 / divisor)
    top, bottom = unify(dividend, divisor)
    if not _in_hardware():
        return top / bottom
    scale = select(abs(bottom) > 2.0**64, 2.0**-8, select(abs(bottom) < 2.0**-64, 2.0**24, 1.0))
    return top * scale * approximate_reciprocal(bottom * scale)


def exp(x: Value) -> Value:
    root = approximate_exp2(x * (_LOG2_E / 2))
    return root * root


def sigmoid(x: Value) -> Value:
    one = 2.0**-_LOWERED
    denominator = approximate_exp2(fma(x, -_LOG2_E, -_LOWERED)) + one
    return approximate_reciprocal(denominator) * one if _in_hardware() else one / denominator


def tanh(x: Value) -> Value:
    grown = approximate_exp2(abs(x) * (2 * _LOG2_E))
    far = copysign(fma(approximate_reciprocal(grown + 1), -2.0, 1.0), x)
    return select(abs(x) < _TANH_IS_LINEAR, x, far)


def normal_cdf(x: Value) -> Value:
    root = approximate_exp2(horner(abs(x), polynomials.ROUGH_NORMAL_TAIL))
    tail = root * root
    return select(x < 0, tail, 1 - tail)


def normal_pdf(x: Value) -> Value:
    root = approximate_exp2(fma(x * x, -_LOG2_E / 4, math.log2(NORMAL_PEAK) / 2))
    return root * root
