"""Numbers that record what is done with them, so that it can be done again with other values.

Arithmetic goes on a tape. A comparison becomes a condition of the replay, and any other use makes
the present value one. So a replay gives exactly what the recorded code would, or else declines.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.core.integers import Symbol
from polykern.runtime import replays
from polykern.runtime.bounds import ANY, floored

_LARGEST_SIZE, _LONGEST_SHIFT = 1 << 62, 256
_ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/"},
    **{"and": "&", "or": "|", "lshift": "<<"},
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEUTRAL = {("+", 0), ("-", 0), ("*", 1), ("//", 1)}


class Replay(NamedTuple):
    function: Callable[[Sequence[Any]], Any]
    """Takes the inputs, and gives None if a condition fails. It does not look at those `fixed`."""
    fixed: tuple[int, ...]
    """The positions of the inputs that must keep their values."""


class Tape:
    is_loose = False

    def __init__(self, inputs: Sequence[Any], varying: Sequence[bool]) -> None:
        self.is_open = True
        self._values: dict[tuple[Any, ...], Taped] = {}
        self.inputs: list[Any] = [
            self._input(at, value) if varies else value
            for at, (value, varies) in enumerate(zip(inputs, varying, strict=True))
        ]

    def _input(self, position: int, value: Any) -> Taped:
        taped = self.compute(value, "input", position)
        if type(value) is int and 0 <= value <= _LARGEST_SIZE:
            taped.bounds = 0, _LARGEST_SIZE  # declarations take a symbol to be a valid size
        return taped

    def compute(self, value: Any, sign: str, *operands: Any) -> Taped:
        key = sign, *map(_name, operands)
        if (taped := self._values.get(key)) is None:
            taped = self._values[key] = Taped(self, len(self._values), value, sign, operands)
        return taped

    def combine(self, value: Any, sign: str, left: Any, right: Any) -> Any:
        """The result of arithmetic, where `value` is its present one."""
        return self.compute(value, sign, left, right)

    def require(self, left: Any, sign: str, right: Any) -> None:
        """Make a condition of a comparison that now holds."""
        one, other = _value(left), _value(right)
        if sign == "!=" and type(one) is type(other) is int and type(left) is not type(right):
            sign = "<" if one < other else ">"  # one side of the constant will do, and is a bound
        self.note(left, sign, right)

    def note(self, left: Any, sign: str, right: Any) -> None:
        if type(left) is not Taped or (type(right) is Taped and right.number > left.number):
            left, sign, right = right, _MIRRORED[sign], left
        are_integers = type(left.value) is int and type(_value(right)) is int
        if not are_integers or type(right) is Taped or sign == "!=":
            if left is not right or not are_integers:
                left.conditions[sign, _name(right)] = right
            if are_integers and sign == "==" and left is not right and self.may_merge(left):
                left.same_as = right
            return
        low = right + (sign == ">") if sign in (">", ">=", "==") else -math.inf
        left.limit(low, right - (sign == "<") if sign in ("<", "<=", "==") else math.inf)

    def may_merge(self, number: Taped) -> bool:
        """Whether an earlier number that was found to equal it may take its place."""
        return True

    def typical(self, number: Taped) -> Any:
        return number

    def is_multiple(self, number: Taped, divisor: int) -> bool:
        return Symbol.is_multiple(number, divisor)

    def close(self, result: Any) -> Replay:
        """`result` holds taped numbers in lists and plain tuples, beside whatever is fixed."""
        scope: dict[str, Any] = {}
        results: list[Taped] = []

        def varies(part: Any) -> bool:
            return any(map(varies, part)) if type(part) is tuple else type(part) in (list, Taped)

        def source(part: Any) -> str:
            if type(part) in (list, tuple) and varies(part):
                items = "".join([f"{source(item)}, " for item in part])
                return f"[{items}]" if type(part) is list else f"({items})"
            if type(part := self.resolve(part)) is Taped:
                results.append(part)
                return "{}"
            if type(part) is int:
                return str(part)
            scope[name := f"fixed{len(scope)}"] = part
            return name

        template = source(result)
        self.is_open = False
        function = replays.write([*self._values.values()], template, results, scope)
        fixed = [at for at, x in enumerate(self.inputs) if type(x) is not Taped or x.is_fixed]
        return Replay(function, tuple(fixed))

    def resolve(self, number: Any) -> Any:
        """A plain number if that is all that it can be, or else the earliest one that it equals."""
        while type(number) is Taped:
            if number.tape is not self or number.is_fixed or not self.is_open:
                return number.fixed()
            if number.same_as is None:
                break
            number = number.same_as
        return number


class Taped(Symbol):
    """An int or a float. Once its tape is closed it is only its value, as a cache may keep it."""

    def __init__(self, tape: Tape, number: int, value: Any, sign: str, operands: Any) -> None:
        self.tape, self.number, self.value = tape, number, value
        self.sign, self.operands, self.name = sign, operands, f"v{number}"
        self.bounds = ANY
        self.is_fixed = False
        self.same_as: Taped | None = None
        self.conditions: dict[tuple[str, str], Any] = {}
        """Comparisons that must hold with this on the left, and an earlier value on the right."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that code which asks `isinstance(size, int)` goes the way that it always does."""
        return type(self.value)

    def fixed(self) -> Any:
        if self.tape.is_open and not self.is_fixed:
            self.is_fixed = True
            if type(self.value) is int:
                self.limit(self.value, self.value)
            if self.same_as is not None:
                self.same_as.fixed()
        return self.value

    def limit(self, low: Any, high: Any) -> None:
        """Require an integer to lie within bounds. They pass to its operand where that is exact."""
        if low <= self.bounds[0] and high >= self.bounds[1]:
            return
        self.bounds = low, high = max(self.bounds[0], low), min(self.bounds[1], high)
        self.is_fixed = low == high
        if self.sign == "bit_length":
            least = 1 << low >> 1 if low > 0 else -math.inf
            self.operands[0].limit(least, (1 << high) - 1 if high < _LONGEST_SHIFT else math.inf)
        if len(self.operands) != 2 or {*map(type, self.operands)} != {int, Taped}:
            return
        left, right = self.operands
        if type(left) is int:
            if self.sign == "-":
                right.limit(left - high, left - low)
        elif self.sign in ("+", "-"):
            shift = right if self.sign == "-" else -right
            left.limit(low + shift, high + shift)
        elif self.sign == "//" and right > 0:
            left.limit(low * right, (high + 1) * right - 1)
        elif self.sign == "*" and right > 0:
            left.limit(-floored(-low, right), floored(high, right))

    def extreme(self, which: Any, other: Any) -> Any:
        left, right = _operands(self, other)
        if type(left) is not Taped:
            left, right = right, left
        if type(left) is not Taped:
            return which(left, right)
        return self.tape.compute(which(left.value, _value(right)), which.__name__, left, right)

    @property
    def keeps_changing(self) -> bool:
        return self.tape.is_loose and type(self.tape.resolve(self)) is Taped

    def typical(self) -> Any:
        return self.tape.typical(self)

    def is_multiple(self, divisor: int) -> bool:
        return self.tape.is_multiple(self, divisor)

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.__trunc__().__index__())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, how: str) -> str:
        return format(self.fixed(), how)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __neg__(self) -> Any:
        return 0 - self if type(self.value) is int else self * -1.0  # type: ignore[operator]

    def __abs__(self) -> Any:
        return self if self > 0 else 0 - self  # type: ignore[operator]

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: Any = None) -> Any:
        return self._rounded("__round__") if digits is None else round(self.fixed(), digits)

    def __trunc__(self) -> Any:
        return self._rounded("__trunc__")

    def __floor__(self) -> Any:
        return self._rounded("__floor__")

    def __ceil__(self) -> Any:
        return self._rounded("__ceil__")

    def _rounded(self, method: str) -> Any:
        own, value = self.tape.resolve(self), getattr(self.value, method)()
        if type(own) is not Taped or type(self.value) is int:
            return own if type(own) is Taped else value
        self.tape.note(abs(own), "<", math.inf)
        return self.tape.compute(value, method, own)

    def bit_length(self) -> Any:
        size, length = self.tape.resolve(abs(self)), self.value.bit_length()
        return self.tape.compute(length, "bit_length", size) if type(size) is Taped else length


def _name(operand: Any) -> str:
    return operand.name if type(operand) is Taped else f"({operand!r})"


def _value(number: Any) -> Any:
    return number.value if type(number) is Taped else number


def _operands(own: Taped, other: Any) -> tuple[Any, Any]:
    """Beside anything but Python's own numbers, it is a plain number too."""
    if type(other) is bool:
        other = int(other)
    elif type(other) not in (int, float, Taped):
        return own.fixed(), other
    return own.tape.resolve(own), own.tape.resolve(other)


def _arithmetic(function: Any, sign: str, *, reflected: bool) -> Callable[..., Any]:
    def method(self: Taped, other: Any) -> Any:
        left, right = _operands(self, other)[:: -1 if reflected else 1]
        if type(left) is not Taped and type(right) is not Taped:
            return function(left, right)
        value = function(_value(left), _value(right))
        if sign in ("//", "%", "/"):
            bool(right)  # or a replay that needs no quotient would miss a division by zero
        if sign == "<<" and not 0 <= right < _LONGEST_SHIFT:
            return function(int(left), int(right))
        if type(value) is int and sign in ("+", "*") and type(left) is int:
            left, right = right, left
        if type(value) is int and type(right) is int:
            if (sign, right) in _NEUTRAL:
                return left
            if (sign, right) in (("*", 0), ("%", 1)):
                return 0
        return self.tape.combine(value, sign, left, right)

    return method


def _comparison(function: Any, sign: str) -> Callable[..., Any]:
    def method(self: Taped, other: Any) -> Any:
        if other is None or type(other) is str:
            return NotImplemented
        left, right = _operands(self, other)
        holds = function(_value(left), _value(right))
        if type(left) is Taped or type(right) is Taped:
            is_nan = _value(left) != _value(left) or _value(right) != _value(right)
            if is_nan:  # for which a comparison and its opposite both fail
                return function(self.fixed(), other.fixed() if type(other) is Taped else other)
            self.tape.require(left, sign if holds else _OPPOSITES[sign], right)
        return holds

    return method


def _on_value(function: Any, *, reflected: bool) -> Callable[..., Any]:
    def method(self: Taped, other: Any) -> Any:
        return function(other, self.fixed()) if reflected else function(self.fixed(), other)

    return method


for _word, _sign in _COMPARISONS.items():
    setattr(Taped, f"__{_word}__", _comparison(getattr(operator, _word), _sign))
for _word in (*_ARITHMETIC, "pow", "rshift", "xor"):
    for _prefix in ("", "r"):
        _function, _reflected = getattr(operator, f"__{_word}__"), bool(_prefix)
        if _word in _ARITHMETIC:
            _method = _arithmetic(_function, _ARITHMETIC[_word], reflected=_reflected)
        else:
            _method = _on_value(_function, reflected=_reflected)
        setattr(Taped, f"__{_prefix}{_word}__", _method)
