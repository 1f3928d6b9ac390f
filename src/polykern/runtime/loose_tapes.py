"""Tapes with as few conditions as can be, so that one recording serves sizes that keep changing.

Choices are weighed on a typical size, and a divisor counts only if it divides every size. So a
replay gives a plan that is right for its size, though not always the one that a planner would give.

Sizes and strides are mostly products of a few unknowns. They are kept in that form, so equal
products are one number, and most quotients and comparisons need no arithmetic.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from polykern.runtime.tapes import Tape, Taped

Terms = tuple[int, list[Taped]]
"""A coefficient, and the unknowns that it multiplies."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"//": operator.floordiv, "%": operator.mod, "min": min, "max": max},
    **{"&": operator.and_, "|": operator.or_, "<<": operator.lshift},
}


class LooseTape(Tape):
    """`typical` has a value for each input."""

    is_loose = True

    def __init__(
        self, inputs: Sequence[Any], varying: Sequence[bool], typical: Sequence[Any]
    ) -> None:
        super().__init__(inputs, varying)
        self._given = tuple(inputs)
        self._products: dict[int, Terms] = {}
        self._compared: set[tuple[str, ...]] = set()
        self._factors: dict[int, int] = {}
        self._typical: dict[int, Any] = {}
        for each, value in zip(self.inputs, typical, strict=True):
            if type(each) is Taped:
                self._typical[each.number] = value
                if type(each.value) is int and each.value > 1:
                    each.limit(2, math.inf)

    def replaying(self, result: Any) -> Callable[[Sequence[Any]], Any]:
        """Close it. The function gives `result` for other inputs, or None if they do not suit."""
        function, fixed = self.close(result)
        if not fixed:
            return function
        pick = operator.itemgetter(*fixed)
        due = pick(self._given)
        return lambda inputs: function(inputs) if pick(inputs) == due else None

    def terms(self, number: Any) -> Terms:
        number = self.resolve(number)
        if type(number) is not Taped:
            return number, []
        if number.number not in self._products:
            return 1, [number]
        coefficient, unknowns = self._products[number.number]
        found = []
        for each in map(self.resolve, unknowns):
            if type(each) is Taped:
                found.append(each)
            else:
                coefficient *= each
        return coefficient, found

    def combine(self, value: Any, sign: str, left: Any, right: Any) -> Any:
        if type(value) is int:
            (a, ours), (b, theirs) = self.terms(left), self.terms(right)
            if sign == "*":
                return self._product(a * b, ours + theirs)
            if sign in ("+", "-") and (not a or _numbers(ours) == _numbers(theirs)):
                return self._product(_FUNCTIONS[sign](a, b), theirs)
            if sign == "%" and not theirs and self.is_multiple(left, b):
                return 0
            if sign in ("//", "%"):
                (a, ours), (b, theirs) = _cancelled((a, ours), (b, theirs))
                if b == 1 and not theirs:
                    return self._product(a, ours) if sign == "//" else 0
                if sign == "//":
                    left, right = self._product(a, ours), self._product(b, theirs)
            if type(left) is not Taped and type(right) is not Taped:
                return value
        return self.compute(value, sign, left, right)

    def require(self, left: Any, sign: str, right: Any) -> None:
        key = sign, *(each.name if type(each) is Taped else repr(each) for each in (left, right))
        if key in self._compared:
            return
        self._compared.add(key)
        if isinstance(left, int) and isinstance(right, int):
            one, other = _cancelled(self.terms(left), self.terms(right))
            left, right = self._product(*one), self._product(*other)
        if type(left) is Taped or type(right) is Taped:
            self.note(left, sign, right)

    def may_merge(self, number: Taped) -> bool:
        return number.number not in self._products

    def typical(self, number: Any) -> Any:
        number = self.resolve(number)
        if type(number) is not Taped:
            return number
        if number.number not in self._typical:
            operands = [*map(self.typical, number.operands)]
            function = _FUNCTIONS.get(number.sign) or operator.methodcaller(number.sign)
            try:
                self._typical[number.number] = function(*operands)
            except (ArithmeticError, ValueError):  # the typical size would have gone another way
                self._typical[number.number] = 1
        return self._typical[number.number]

    def is_multiple(self, number: Any, divisor: int) -> bool:
        return type(divisor) is int and self._factor(number) % divisor == 0

    def _factor(self, number: Any) -> int:
        """What divides it at every size."""
        coefficient, unknowns = self.terms(number)
        for each in unknowns:
            if each.number not in self._factors:
                keeps_factors = each.sign in ("+", "-", "min", "max")
                factor = math.gcd(*map(self._factor, each.operands)) if keeps_factors else 1
                self._factors[each.number] = factor
            coefficient *= self._factors[each.number]
        return coefficient

    def _product(self, coefficient: int, unknowns: Sequence[Taped]) -> Any:
        if not coefficient or not unknowns:
            return coefficient
        made, *others = ordered = sorted(unknowns, key=lambda each: each.number)
        for count, each in enumerate(others, 2):
            made = self.compute(made.value * each.value, "*", made, each)
            self._products[made.number] = 1, ordered[:count]
        if abs(coefficient) != 1:
            made = self.compute(made.value * abs(coefficient), "*", made, abs(coefficient))
            self._products[made.number] = abs(coefficient), ordered
        if coefficient < 0:
            made = self.compute(-made.value, "-", 0, made)
            self._products[made.number] = coefficient, ordered
        return made


def _numbers(unknowns: Sequence[Taped]) -> list[int]:
    return sorted(each.number for each in unknowns)


def _cancelled(left: Terms, right: Terms) -> tuple[Terms, Terms]:
    """Both, divided by the positive factors that they share."""
    ours, theirs = [], list(right[1])
    for each in left[1]:
        at = next((at for at, other in enumerate(theirs) if other is each), None)
        if at is None or each.value < 1:
            ours.append(each)
        else:
            theirs.pop(at).limit(1, math.inf)
    common = math.gcd(left[0], right[0]) or 1
    return (left[0] // common, ours), (right[0] // common, theirs)
