"""Which Python values cannot change, or depend on anything that can."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
import sys
from decimal import Decimal
from fractions import Fraction
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from polykern.core.dtypes import DType

SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes, DType})
"""The commonest types of constants."""

_IMMUTABLE = SIMPLE | {range, type(...), CodeType, Decimal, Fraction, np.ufunc, np.finfo, np.iinfo}
_TORCH_IMMUTABLE = ("dtype", "device", "finfo", "iinfo")

# They give what their arguments alone decide. getattr and its like are left out, since the bytecode
# does not say what they read.
_PURE_BUILTINS = """abs all any bool bytes callable chr complex dict divmod enumerate filter float
    frozenset int isinstance issubclass iter len list map max min next object ord pow print range
    reversed round set slice sorted str sum tuple type zip"""
_PURE = frozenset(
    id(each)
    for each in (
        *map(vars(builtins).get, _PURE_BUILTINS.split()),
        *[value for value in vars(itertools).values() if isinstance(value, type)],
        *(functools.reduce, functools.partial, operator.itemgetter, np.dtype),
        *_IMMUTABLE,
    )
)
_PURE_MODULES = ("math", "cmath", "_operator")


def calls_arguments(value: object) -> bool:
    """Whether it is a constant that may call what it is given, as `map` does."""
    others = map, filter, sorted, min, max, iter, functools.reduce, functools.partial, operator.call
    return any(value is each for each in others) or (
        isinstance(value, type) and value.__module__ == "itertools"
    )


def is_own_module(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "polykern"


def is_own(value: object) -> bool:
    """Whether it is one of polykern's modules, functions or classes."""
    if isinstance(value, FunctionType):  # whose __module__ a decorator may have copied
        return is_own_module(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return is_own_module(value.__name__)
    return isinstance(value, type) and is_own_module(value.__module__)


def is_constant(value: Any) -> bool:
    """Whether it will always behave as it does now, and refers to no object of the user's."""
    kind = type(value)
    if kind in _IMMUTABLE or id(value) in _PURE:
        return True
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if kind is BuiltinFunctionType:
        return value.__module__ in _PURE_MODULES
    if isinstance(value, np.number | np.bool_ | np.dtype) or is_own(value):
        return True
    is_class = isinstance(value, type)
    if is_class and issubclass(value, np.generic | BaseException):
        return True
    named = value if is_class else kind
    return named.__name__ in _TORCH_IMMUTABLE and named is getattr(
        sys.modules.get("torch"), named.__name__, None
    )


def is_same(new: Any, old: Any) -> bool:
    """Equality of constants that tells 1 from 1.0, and 0.0 from -0.0."""
    if type(new) is not type(old):
        return False
    if isinstance(old, tuple):
        return len(new) == len(old) and all(map(is_same, new, old))
    if isinstance(old, np.generic):
        return bool(new.tobytes() == old.tobytes())
    if isinstance(old, float | complex | Decimal | frozenset):
        return (new == old and type(old) is float and old != 0) or repr(new) == repr(old)
    return bool(new == old)
