"""Integers as polynomials of unknowns, so that sums and products which are equal look alike."""

from __future__ import annotations

import math
from collections.abc import Iterable

Monomial = tuple[str, ...]
"""The sorted names of the unknowns that it multiplies."""
Polynomial = tuple[tuple[Monomial, int], ...]
"""Sorted, so a constant term comes first. No coefficient is zero."""


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def unknown(name: str) -> Polynomial:
    return (((name,), 1),)


def as_constant(polynomial: Polynomial) -> int | None:
    if not polynomial:
        return 0
    return None if polynomial[-1][0] else polynomial[0][1]


def combined(sign: str, left: Polynomial, right: Polynomial) -> Polynomial | None:
    """None, unless the result is a polynomial too."""
    if sign == "+":
        return _collected((*left, *right))
    if sign == "-":
        return _collected((*left, *[(monomial, -times) for monomial, times in right]))
    if sign == "*":
        return _collected([(tuple(sorted(m + n)), a * b) for m, a in left for n, b in right])
    if sign not in ("//", "%"):
        return None
    if left == right:
        return constant(int(sign == "//"))
    divisor = as_constant(right)
    if not divisor or any([times % divisor for monomial, times in left if monomial]):
        return None
    if sign == "%":
        return constant(dict(left).get((), 0) % divisor)
    return _collected([(monomial, times // divisor) for monomial, times in left])


def factored(polynomial: Polynomial) -> tuple[int, Polynomial, int]:
    """As scale * core + offset. All that differ only in those two numbers have the same core."""
    has_offset = not polynomial[0][0]
    offset, terms = (polynomial[0][1], polynomial[1:]) if has_offset else (0, polynomial)
    if len(terms) == 1:
        return terms[0][1], ((terms[0][0], 1),), offset
    scale = math.gcd(*[times for _, times in terms]) * (1 if terms[0][1] > 0 else -1)
    return scale, tuple([(monomial, times // scale) for monomial, times in terms]), offset


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, times in terms:
        sums[monomial] = sums.get(monomial, 0) + times
    return tuple(sorted([term for term in sums.items() if term[1]]))
