"""Integers that record what is done with them, so that it can be done again with other values.

Arithmetic goes on a tape. A comparison becomes a condition of the replay, and any other use makes
the present value one. So a replay gives exactly what the recorded code would, or else declines.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from polykern.core.integers import Symbol

Replay = Callable[[Sequence[int]], Any]
"""Takes the inputs, and gives None if a condition fails."""

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEUTRAL = {("+", 0), ("-", 0), ("*", 1), ("//", 1)}


class Tape:
    def __init__(self, inputs: Sequence[int], varying: Sequence[bool]) -> None:
        self._names = [f"input{number}" for number in range(len(inputs))]
        self._lines: dict[str, None] = {}
        self._known: dict[str, Taped] = {}
        taped = [Taped(self, *pair) for pair in zip(self._names, inputs, strict=True)]
        self.inputs: list[Any] = [
            each if varies else int(each) for each, varies in zip(taped, varying, strict=True)
        ]

    def compute(self, expression: str, value: int) -> Taped:
        if expression not in self._known:
            self._known[expression] = taped = Taped(self, f"value{len(self._known)}", value)
            self._lines[f"{taped} = {expression}"] = None
        return self._known[expression]

    def require(self, condition: str, holds: bool) -> bool:
        self._lines[f"if {'not ' * holds}{condition}: return None"] = None
        return holds

    def replay(self, result: Any) -> Replay:
        """`result` holds taped integers in lists and plain tuples, beside whatever is fixed."""
        scope: dict[str, Any] = {}

        def source(part: Any) -> str:
            if type(part) in (list, tuple):
                items = "".join(f"{source(item)}, " for item in part)
                return f"[{items}]" if type(part) is list else f"({items})"
            if type(part) in (int, Taped):
                return str(part)
            scope[name := f"fixed{len(scope)}"] = part
            return name

        body = [f"[{', '.join(self._names)}] = inputs", *self._lines, f"return {source(result)}"]
        exec("\n    ".join(["def replay(inputs):", *body]), scope)
        function: Replay = scope["replay"]
        return function


class Taped(Symbol):
    def __init__(self, tape: Tape, name: str, value: int) -> None:
        self.tape, self._name, self.value = tape, name, value

    def __str__(self) -> str:
        return self._name

    def __index__(self) -> int:
        self.tape.require(f"{self} == {self.value}", True)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return self.tape.require(str(self), bool(self.value))

    def __neg__(self) -> Taped:
        return self.tape.compute(f"-{self}", -self.value)

    def __abs__(self) -> Taped:
        return self.tape.compute(f"abs({self})", abs(self.value))

    def bit_length(self) -> int:
        return int(self.tape.compute(f"{self}.bit_length()", self.value.bit_length()))


def _method(name: str, sign: str, *, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name)

    def method(self: Taped, other: Any) -> Any:
        if not isinstance(other, int | Taped):
            return function(other, int(self)) if reflected else function(int(self), other)
        if isinstance(other, int) and (sign, other) in _NEUTRAL and (sign in "+*" or not reflected):
            return self
        left, right = (other, self) if reflected else (self, other)
        value = function(getattr(left, "value", left), getattr(right, "value", right))
        record = self.tape.require if name in _COMPARISONS else self.tape.compute
        return record(f"{left} {sign} {right}", value)

    return method


numbers.Integral.register(Taped)
for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Taped, f"__{_name}__", _method(_name, _sign))
for _name, _sign in _ARITHMETIC.items():
    setattr(Taped, f"__r{_name}__", _method(_name, _sign, reflected=True))
