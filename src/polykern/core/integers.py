"""Integer arithmetic that planners need."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast


class Symbol:
    """Marks a size that a tracer keeps symbolic. It computes and compares as an integer does.

    Turning it into an `int` ties the traced program to its present value.
    """

    @property
    def keeps_changing(self) -> bool:
        return False

    def fixed(self) -> Any:
        """Its value as a plain number."""
        return int(self)  # type: ignore[call-overload]

    def extreme(self, which: Any, other: Any) -> Any:
        """`which(self, other)`, for `min` or `max` of integers."""
        return which(self, other)

    def typical(self) -> Any:
        return self

    def is_multiple(self, divisor: int) -> bool:
        return bool(cast(int, self) % divisor == 0)


def typical(size: int) -> int:
    """The size on which to weigh a choice that is right for every size, and differs only in speed.

    It is the size itself, unless one plan is to serve sizes that keep changing. Then it is a plain
    integer of the same order of magnitude, which may be larger or smaller.
    """
    return cast(int, size.typical()) if isinstance(size, Symbol) else size


def keeps_changing(size: int) -> bool:
    """Whether one plan is to serve all its values."""
    return isinstance(size, Symbol) and size.keeps_changing


def divides(divisor: int, size: int) -> bool:
    """For a size that keeps changing, it is true only if it holds for all of them."""
    return size.is_multiple(divisor) if isinstance(size, Symbol) else size % divisor == 0


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def floor_power_of_two(value: int) -> int:
    return 1 << (int(value.bit_length()) - 1)


def size_class(size: int, bits: int = 2) -> int:
    """The `typical` size rounded up to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, as a plain integer.

    A planner that weighs its choices on this, and not on the size itself, makes one choice for the
    whole class. A new size then redoes only the arithmetic that follows the choice. Each
    further bit makes the classes half as wide.
    """
    size = typical(size)
    step = 1 << max(int((size - 1).bit_length()) - bits, 0)
    return int(ceil_div(size, step)) * step


def are_round(*sizes: int) -> bool:
    """Whether each is at most 7 times a power of two, as models' usual sizes are."""
    if any(map(keeps_changing, sizes)):
        return False
    return not sum(size % (1 << greater(size.bit_length() - 3, 0)) for size in sizes)


def common_factor(unit: int, *values: int) -> int:
    """The greatest divisor of `unit` that `divides` them all."""
    for value in sorted(values, key=lambda each: isinstance(each, Symbol)):
        if isinstance(value, Symbol):
            divisors = (n for n in range(int(unit), 0, -1) if unit % n == 0)
            value = next(n for n in divisors if n == 1 or value.is_multiple(n))
        unit = math.gcd(unit, value)
    return unit


def clamp(value: int, low: int, high: int) -> int:
    """`value` limited to [low, high]; `low` wins if the two cross."""
    return greater(low, lesser(value, high))


def lesser(one: int, other: int) -> int:
    """`min`, which ties no `Symbol` to the outcome."""
    return cast(int, _extreme(min, one, other))


def greater(one: int, other: int) -> int:
    """`max`, which ties no `Symbol` to the outcome."""
    return cast(int, _extreme(max, one, other))


def best_of(choices: Sequence[int], score: Callable[[int], int], limit: int) -> int:
    """`max(choices, key=score)` of numbers in [0, limit], which ties no `Symbol` to the outcome."""
    ranked = [score(each) * len(choices) - rank for rank, each in enumerate(choices)]
    packed = [rank * (limit + 1) + each for rank, each in zip(ranked, choices, strict=True)]
    return functools.reduce(greater, packed) % (limit + 1)


def _extreme(which: Any, one: Any, other: Any) -> Any:
    if type(one) is not type(other) or type(one) is not int:
        for symbol, second in ((one, other), (other, one)):
            if isinstance(symbol, Symbol) and isinstance(symbol, int) and isinstance(second, int):
                return symbol.extreme(which, second)
    return which(one, other)
