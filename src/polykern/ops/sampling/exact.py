"""Exponentials and logarithms that give the same bits on every device.

Those of `polykern.lang` use multiply-adds, which not every CPU fuses. These use only operations
that IEEE 754 defines to the last bit, and are within a few units in the last place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import DType, f32, f64, u32, u64

LN2 = 0.6931471805599453


class Format(NamedTuple):
    word: DType
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


FORMATS = {f32: Format(u32, 23, 127, 7, 5), f64: Format(u64, 52, 1023, 13, 10)}


def any_lane(condition: kl.Value) -> kl.Value:
    return kl.reduce(condition, operator.or_)


def polynomial(x: kl.Value, coefficients: Sequence[float]) -> kl.Value:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def exp2(x: kl.Value) -> kl.Value:
    """2^x for x <= 0, or NaN for NaN. Results too small to be normal become zero."""
    word, fraction_bits, bias, terms, _ = FORMATS[x.dtype]
    x = kl.where(x < -bias, float(-bias), x)
    # Adding this leaves the nearest integer, biased, in the lowest bits.
    shifter: float = 1.5 * 2**fraction_bits + bias
    shifted = x + shifter
    series = [1.0]
    for power in range(1, terms):
        series.append(series[-1] * LN2 / power)
    scale = (shifted.bitcast(word) << fraction_bits).bitcast(x.dtype)
    return polynomial(x - (shifted - shifter), series) * scale


def log2_parts(x: kl.Value) -> tuple[kl.Value, kl.Value]:
    """log2 of a finite x >= 0, as a whole number (or minus infinity) and the rest."""
    word, fraction_bits, bias, _, terms = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - bias)
    normal = kl.where(subnormal, x * 2.0**fraction_bits, x)
    one, root_half, shifter = (
        kl.constant(number, x.dtype).bitcast(word)
        for number in (1.0, math.sqrt(0.5), 2.0**fraction_bits)
    )
    bits = normal.bitcast(word) + (one - root_half)
    whole = (bits >> fraction_bits | shifter).bitcast(x.dtype) - (2.0**fraction_bits + bias)
    whole = kl.where(subnormal, kl.where(x == 0, -math.inf, whole - fraction_bits), whole)
    near_one = ((bits & (1 << fraction_bits) - 1) + root_half).bitcast(x.dtype)
    ratio = (near_one - 1) / (near_one + 1)
    return whole, ratio * polynomial(ratio * ratio, [2 / LN2 / (2 * n + 1) for n in range(terms)])


def log2(x: kl.Value) -> kl.Value:
    whole, rest = log2_parts(x)
    return whole + rest


def log2_of_one_plus(x: kl.Value) -> kl.Value:
    """Accurate for small x too: the second term makes up for the rounding of the sum."""
    total = 1 + x
    return log2(total) + (x - (total - 1)) / (total * LN2)


def ordered_bits(x: kl.Value) -> kl.Value:
    """An unsigned integer that orders as the float does."""
    bits = (x + 0.0).bitcast(FORMATS[x.dtype].word)  # the sum turns -0.0 into 0.0
    return kl.where(x < 0, ~bits, bits | 1 << x.dtype.bits - 1)


def from_ordered_bits(bits: kl.Value, dtype: DType) -> kl.Value:
    sign = 1 << dtype.bits - 1
    return kl.where(bits >= sign, bits ^ sign, ~bits).bitcast(dtype)


def rounded_up(x: kl.Value, dtype: DType) -> kl.Value:
    near = x.to(dtype)
    bits = near.bitcast(FORMATS[dtype].word)
    return kl.where(
        near.to(x.dtype) < x, kl.where(near < 0, bits - 1, bits + 1).bitcast(dtype), near
    )


def floor_power_of_two(count: kl.Value) -> kl.Value:
    """The highest set bit of a positive integer below 2^53."""
    return (count.to(f64).bitcast(u64) >> 52 << 52).bitcast(f64).to(count.dtype, saturate=False)


def take_lowest_bit(bits: kl.Variable) -> kl.Value:
    """Clear it, and give its place, which is negative if no bit is set."""
    lowest = bits.get() & -bits.get()
    bits.set(bits.get() ^ lowest)
    return (lowest.to(f32).bitcast(kl.i32) >> 23) - 127
