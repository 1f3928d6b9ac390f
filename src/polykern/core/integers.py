"""Integer arithmetic that planners need."""

import math
from typing import Any


class Symbol:
    """Marks a size that a tracer keeps symbolic. It computes and compares as an integer does.

    Turning it into an `int` ties the traced program to its present value.
    """

    def fixed(self) -> Any:
        """Its value as a plain number."""
        return int(self)  # type: ignore[call-overload]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def size_class(size: int) -> int:
    """The size rounded up to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, as a plain integer.

    A planner that weighs its choices on this, and not on the size itself, makes one choice for the
    whole class. A new size then redoes only the arithmetic that follows the choice.
    """
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return int(ceil_div(size, step)) * step


def common_factor(unit: int, *values: int) -> int:
    """The greatest common divisor, which ties a `Symbol` only to its remainder."""
    return math.gcd(unit, *[value % unit for value in values])


def clamp(value: int, low: int, high: int) -> int:
    """`value` limited to [low, high]; `low` wins if the two cross."""
    return max(low, min(value, high))
