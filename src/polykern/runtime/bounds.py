"""Interval arithmetic on integers, by which a tape drops the conditions that others imply."""

from __future__ import annotations

import math
from typing import Any

Bounds = tuple[Any, Any]
"""The least and the greatest value, which may be infinite."""

ANY: Bounds = -math.inf, math.inf


def floored(bound: Any, divisor: int) -> Any:
    return bound if math.isinf(bound) else bound // divisor


def of_result(sign: str, left: Bounds, right: Bounds = ANY) -> Bounds:
    """Those of the result of an operation on integers."""
    if sign == "bit_length":  # of a number that is known not to be negative
        return max(left[0], 0).bit_length(), left[1] if math.isinf(left[1]) else left[
            1
        ].bit_length()
    if sign == "+":
        return left[0] + right[0], left[1] + right[1]
    if sign == "-":
        return left[0] - right[1], left[1] - right[0]
    if sign == "*":
        corners = [a * b if a and b else 0 for a in left for b in right]
        return min(corners), max(corners)
    if sign in ("min", "max"):
        which = min if sign == "min" else max
        return which(left[0], right[0]), which(left[1], right[1])
    if sign == "%" and right[0] > 0:
        return 0, right[1] - 1
    if sign == "//" and right[0] > 0:
        divisors = right[0], min(right[1], 1 << 256)
        corners = [floored(a, b) for a in left for b in divisors]
        return min(corners), max(corners)
    return ANY
