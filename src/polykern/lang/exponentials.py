"""exp and log, and the functions built on them. None branches, and none needs a fused `fma`."""

from __future__ import annotations

import math

from polykern.core.dtypes import DType, f32, f64, i32, signed
from polykern.lang import polynomials
from polykern.lang.arithmetic import FRACTION_BITS, copysign, fma, real
from polykern.lang.polynomials import horner
from polykern.lang.tracer import lanewise
from polykern.lang.values import Operand, Value, constant, select

# The first part is short, so that its product with any exponent is exact.
LN2 = {f32: (0.693145751953125, 1.4286068203094173e-06),
       f64: (0.6931471803691238, 1.9082149292705877e-10)}  # fmt: skip
EXP_RANGE = {f32: (-104.0, 89.0), f64: (-746.0, 710.0)}
"""Beyond these, exp is zero or infinite."""
NORMAL_RANGE = 14.45
"""Beyond this, the normal density is zero in float32."""
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)

_RAISED = 64
_EXP2_RANGE = {f32: (-151.0, 128.0), f64: (-1076.0, 1024.0)}
_BIAS = {f32: 127, f64: 1023}
_LOG2_E = 1 / math.log(2)
_SATURATED = {f32: 20.0, f64: 40.0}  # exp(-x) no longer changes 1
_ERF_IS_ONE = {f32: 4.0, f64: 6.0}


def limited(x: Value, low: float | None, high: float | None) -> Value:
    """One instruction a bound, in the form that keeps NaN."""
    x = x if low is None else select(x < low, low, x)
    return x if high is None else select(x > high, high, x)


def nearest_multiple(x: Value, inverse: float) -> tuple[Value, Value]:
    """round(x * inverse), as a float and as an integer. It must be below 2^22 in float32."""
    shift = 1.5 * 2.0 ** FRACTION_BITS[x.dtype]  # adding it leaves the integer in the low bits
    shifted, bits = fma(x, inverse, shift), signed(x.dtype.itemsize)
    return shifted - shift, shifted.bitcast(bits) - constant(shift, x.dtype).bitcast(bits)


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    return (exponent + _BIAS[dtype] << FRACTION_BITS[dtype]).bitcast(dtype)


def scaled(value: Value, exponent: Value) -> Value:
    """value * 2^exponent, in two steps so that it may overflow or be rounded to a subnormal."""
    half = exponent >> 1
    return value * _power_of_two(half, value.dtype) * _power_of_two(exponent - half, value.dtype)


def _small_expm1(r: Value) -> Value:
    return fma(r * r, horner(r, polynomials.EXP[r.dtype]), r)


def split_exp(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """q and n such that exp(x + correction) = (1 + q) * 2^n, for x within EXP_RANGE."""
    n, exponent = nearest_multiple(x, _LOG2_E)
    high, low = LN2[x.dtype]
    r = fma(n, -high, x)
    r = fma(n, -low, r) if correction is None else r + fma(n, -low, correction)
    return _small_expm1(r), exponent


@lanewise
def exp(value: Operand) -> Value:
    x = real(value)
    q, exponent = split_exp(limited(x, *EXP_RANGE[x.dtype]))
    return scaled(1 + q, exponent)


@lanewise
def exp2(value: Operand) -> Value:
    """2 ** value."""
    x = real(value)
    x = limited(x, *_EXP2_RANGE[x.dtype])
    n, exponent = nearest_multiple(x, 1.0)
    return scaled(1 + _small_expm1((x - n) * math.log(2)), exponent)


@lanewise
def expm1(value: Operand) -> Value:
    """exp(value) - 1, accurate near zero."""
    x = real(value)
    q, exponent = split_exp(limited(x, -_SATURATED[x.dtype], EXP_RANGE[x.dtype][1]))
    half = _power_of_two(exponent - 1, x.dtype)  # the whole power may overflow too soon
    return select(abs(x) < 2.0**-60, x, fma(half, q, half - 0.5) * 2)


@lanewise
def tanh(value: Operand) -> Value:
    x = real(value)
    q, exponent = split_exp(limited(abs(x) * 2, None, _SATURATED[x.dtype]))
    power = _power_of_two(exponent, x.dtype)
    grown = fma(power, q, power - 1)
    return copysign(grown / (grown + 2), x)


@lanewise
def sigmoid(value: Operand) -> Value:
    """1 / (1 + exp(-value)). Both terms are lowered, so that the second never overflows."""
    x = real(value)
    dtype, fraction, one = x.dtype, FRACTION_BITS[x.dtype], 2.0**-_RAISED
    x = limited(x, EXP_RANGE[dtype][0], _SATURATED[dtype])
    shift = 1.5 * 2.0**fraction + _BIAS[dtype] - _RAISED  # leaves the power's bits at the low end
    shifted = fma(x, -_LOG2_E, shift)
    n, (high, low) = shifted - shift, LN2[dtype]
    r = fma(n, -low, fma(n, -high, -x))
    power = (shifted.bitcast(signed(dtype.itemsize)) << fraction).bitcast(dtype)
    return one / fma(horner(r, (1.0, 1.0, *polynomials.EXP[dtype])), power, one)


def _raised_exp(x: Value) -> Value:
    """exp(x) * 2^_RAISED for x <= 0, which is never subnormal and so takes one scaling."""
    q, exponent = split_exp(x)
    power = _power_of_two(exponent + _RAISED, x.dtype)
    return fma(q, power, power)


@lanewise
def normal_cdf(value: Operand) -> Value:
    """P(X < value) for a standard normal X. In float32 its lower tail does not cancel."""
    x = real(value)
    if x.dtype is f64:
        return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    size = limited(abs(x), None, NORMAL_RANGE)
    t = 1 / fma(size, polynomials.NORMAL_TAIL_SCALE, 1)
    lowered = [term * 2.0**-_RAISED for term in polynomials.NORMAL_TAIL]
    tail = horner(t, lowered) * t * _raised_exp(size * size * -0.5)
    return select(x < 0, tail, 1 - tail)


@lanewise
def normal_pdf(value: Operand) -> Value:
    """The slope of `normal_cdf`. In float32 the two share their exponential."""
    x = real(value)
    if x.dtype is f64:
        return exp(x * x * -0.5) * NORMAL_PEAK
    size = limited(abs(x), None, NORMAL_RANGE)
    return _raised_exp(size * size * -0.5) * (NORMAL_PEAK * 2.0**-_RAISED)


@lanewise
def erf(value: Operand) -> Value:
    x = real(value)
    size = limited(abs(x), None, _ERF_IS_ONE[x.dtype])
    near = fma(size, horner(size * size, polynomials.ERF[x.dtype]), size)
    q, exponent = split_exp(horner(size - 1, polynomials.ERF_TAIL[x.dtype]))
    far = fma(-1 - q, _power_of_two(exponent, x.dtype), 1.0)
    return copysign(select(size > 1, far, near), x)


def split_log(x: Value) -> tuple[Value, Value]:
    """f and n such that x = (1 + f) * 2^n, with 1 + f within a factor of sqrt(2) of 1."""
    dtype, bits, fraction = x.dtype, signed(x.dtype.itemsize), FRACTION_BITS[x.dtype]
    subnormal = x < 2.0 ** (1 - _BIAS[dtype])
    pattern = select(subnormal, x * 2.0**fraction, x).bitcast(bits)
    exponent = pattern - constant(math.sqrt(0.5), dtype).bitcast(bits) >> fraction
    n = exponent.to(i32).to(dtype)
    return (pattern - (exponent << fraction)).bitcast(dtype) - 1, select(subnormal, n - fraction, n)


def _small_log1p(f: Value) -> Value:
    """2 atanh(s), written around f, which is exact."""
    s = f / (2 + f)
    square = s * s
    return fma(s, fma(square, horner(square, polynomials.LOG[f.dtype]), -f), f)


def _with_log_limits(x: Value, result: Value) -> Value:
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def _log(x: Value, correction: Value | None = None) -> Value:
    f, n = split_log(x)
    high, low = LN2[x.dtype]
    small = _small_log1p(f) if correction is None else _small_log1p(f) + correction
    return _with_log_limits(x, fma(n, high, fma(n, low, small)))


@lanewise
def log(value: Operand) -> Value:
    return _log(real(value))


@lanewise
def log2(value: Operand) -> Value:
    x = real(value)
    f, n = split_log(x)
    return _with_log_limits(x, fma(_small_log1p(f), _LOG2_E, n))


@lanewise
def log1p(value: Operand) -> Value:
    """log(1 + value), accurate near zero."""
    x = real(value)
    total = 1 + x
    return select(total == 1, x, _log(total, (x - (total - 1)) / total))
