"""Symbolic sizes that a declaration, written for integers, can compute with.

Arithmetic stays symbolic. A comparison becomes a guard of the traced program, and any other use
fixes the size at its present value. So every declaration is right, and most need no recompile.
"""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from polykern.core.integers import Symbol
from polykern.frontends.torch import private

_TYPICAL = 1009
"""Stands in for a size that depends on data. The real call checks its arguments again."""


class Size(torch.SymInt, Symbol):
    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return wrapped(-_bare(self))

    def __abs__(self) -> Any:
        return -self if self < 0 else self


numbers.Integral.register(Size)


def wrapped(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    known = size.node.maybe_as_int()
    return Size(size.node) if known is None else known


def _bare(size: Any) -> Any:
    return torch.SymInt(size.node) if type(size) is Size else size


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        mine = _bare(self) if isinstance(other, int | torch.SymInt) else int(self)
        pair = (_bare(other), mine) if reflected else (mine, _bare(other))
        return wrapped(function(*pair))

    return method


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | torch.SymInt):
            return function(int(self), other) if isinstance(other, numbers.Real) else NotImplemented
        outcome = function(_bare(self), _bare(other))
        if isinstance(outcome, bool) or outcome.node.has_hint():
            return bool(outcome)
        formula = outcome.node.expr
        holds = bool(formula.subs(dict.fromkeys(formula.free_symbols, _TYPICAL)))
        if function is (operator.eq if holds else operator.ne):  # two sizes were taken to be one
            private.check(_bare(self) == _bare(other))
        return holds

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _prefix in ("", "r"):
        _method = _arithmetic(getattr(operator, _name), reflected=bool(_prefix))
        setattr(Size, f"__{_prefix}{_name}__", _method)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))


def for_declarations(value: Any) -> Any:
    """An option or a number with sequences as tuples, and no symbols other than a `Size`."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):  # jit.trace's sizes are tensors
        value = value.tolist()
    if isinstance(value, list | torch.Size) or type(value) is tuple:
        return tuple(map(for_declarations, value))
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return float(value) if isinstance(value, torch.SymFloat) else bool(value)
    return wrapped(value)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a named tuple or a dataclass."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return None


def is_symbolic(value: Any) -> bool:
    """Whether it is or holds a symbolic size."""
    parts = value if isinstance(value, tuple) else (fields_of(value) or {}).values()
    return isinstance(value, torch.SymInt) or any(map(is_symbolic, parts))
