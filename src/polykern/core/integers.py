"""Integer arithmetic that planners need."""

import math


class Symbol:
    """Marks a size that a tracer keeps symbolic. It computes and compares as an integer does.

    Turning it into an `int` ties the traced program to its present value.
    """


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def common_factor(unit: int, *values: int) -> int:
    """The greatest common divisor, which ties a `Symbol` only to its remainder."""
    return math.gcd(unit, *[value % unit for value in values])


def clamp(value: int, low: int, high: int) -> int:
    """`value` limited to [low, high]; `low` wins if the two cross."""
    return max(low, min(value, high))
