"""Conversions between dtypes. Where a target has no exact instruction, integers do the work."""

from __future__ import annotations

from polykern.core.dtypes import DType, bf16, boolean, f16, f32, f64, i32, u16, u32, u64
from polykern.lang.tracer import current, kernel_error
from polykern.lang.values import Value, apply, select


def convert(value: Value, dtype: DType, saturate: bool) -> Value:
    if not isinstance(dtype, DType):
        raise kernel_error(f".to() takes a dtype such as kl.f32 or array.dtype, got {dtype!r}")
    if value.dtype is dtype:
        return value
    if value.dtype.is_half:
        return convert(_widen(value), dtype, saturate)
    if dtype is boolean:
        return value != 0
    if dtype.is_half:
        return _narrow(_to_odd_float32(value), dtype)
    if value.dtype.is_float and dtype.is_integer and saturate:
        low, high = dtype.limits
        # Both limits are exact as floats: one is zero or a power of two, the other one less.
        too_high = value >= float(high + 1)
        inside = select(value > float(low), value, float(low))
        result = apply("convert", select(too_high | (value != value), 0.0, inside), attr=dtype)
        return select(too_high, high, result)
    return apply("convert", value, attr=dtype)


def _to_odd_float32(value: Value) -> Value:
    """float32 with the last bit set if inexact, so that rounding again is like rounding once."""
    if value.dtype is f32 or value.dtype.itemsize <= 2:
        return value.to(f32)
    if value.dtype.is_integer:
        value = _to_odd_float64(value)
    nearest = value.to(f32)
    back = nearest.to(f64)
    toward_zero = nearest.bitcast(u32) - (abs(back) > abs(value)).to(u32)
    return (toward_zero | (back != value).to(u32)).bitcast(f32)


def _to_odd_float64(integer: Value) -> Value:
    if integer.dtype.itemsize == 8:
        # Past 2^53 the low eleven bits matter only as a whole, so they fold into one.
        folded = (integer >> 11 | ((integer & 0x7FF) != 0).to(integer.dtype)) << 11
        integer = select(abs(integer).bitcast(u64) >= 1 << 53, folded, integer)
    return integer.to(f64)


def _widen(half: Value) -> Value:
    if half.dtype is bf16 or "float16" in current().target.features:
        return apply("convert", half, attr=f32)
    bits = half.bitcast(u16).to(i32)
    magnitude = bits & 0x7FFF
    rebias = select(magnitude >= 0x7C00, 224 << 23, 112 << 23).to(i32)
    subnormal = (magnitude.to(f32) * 2.0**-24).bitcast(i32)
    widened = select(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return (widened | (bits & 0x8000) << 16).bitcast(f32)


def _narrow(single: Value, dtype: DType) -> Value:
    if dtype.name in current().target.features:
        return apply("convert", single, attr=dtype)
    return (_float16_bits(single) if dtype is f16 else _bfloat16_bits(single)).bitcast(dtype)


def _bfloat16_bits(single: Value) -> Value:
    bits = single.bitcast(u32)
    rounded = bits + (0x7FFF + (bits >> 16 & 1))
    # Rounding would carry a NaN's low bits into its sign, or leave an infinity.
    return (select(single != single, bits | 0x400000, rounded) >> 16).to(u16)


def _float16_bits(single: Value) -> Value:
    bits = single.bitcast(i32)
    magnitude = bits & 0x7FFFFFFF
    normal = magnitude + (0xFFF - (112 << 23)) + (magnitude >> 13 & 1) >> 13
    # Adding a half leaves the subnormal's bits, rounded, at the bottom of the sum.
    subnormal = (abs(single) + 0.5).bitcast(i32) - 0x3F000000
    finite = select(magnitude < 113 << 23, subnormal, normal)
    special = select(single != single, 0x7E00, 0x7C00).to(i32)
    return (select(magnitude >= 143 << 23, special, finite) | bits >> 16 & 0x8000).to(u16)
