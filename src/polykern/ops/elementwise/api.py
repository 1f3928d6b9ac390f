"""The public functions: `elementwise`, and the logical operators written with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from polykern.ops.elementwise.function import Elementwise

__all__ = ["elementwise", "logical_and", "logical_not", "logical_or", "logical_xor"]


def elementwise(function: Callable[..., Any]) -> Elementwise:
    """Turn a function of single elements into a function of arrays that runs as one kernel.

    Write it with Python's operators and the maths of `polykern.lang`, and return a value or a
    tuple of them. Each argument arrives by value, in its own dtype, and dtypes promote as in
    PyTorch. It is traced once for each combination of dtypes.

    Call the result with arrays, which are broadcast as in NumPy, and Python numbers, which never
    cause a recompile. `out=` names an array for each result, and may overlap the inputs. With
    PyTorch or JAX it is differentiable; its `backward` method gives the gradients for any arrays.
    """
    if not callable(function) or isinstance(function, np.ufunc) or function in (min, max):
        raise TypeError(
            f"elementwise: needs a function written with operators and pk.lang, got {function!r}"
        )
    return function if isinstance(function, Elementwise) else Elementwise(function)


_logical = functools.partial(Elementwise, logical=True)


@_logical
def logical_and(a: Any, b: Any) -> Any:
    """Where both are true, for any two dtypes. All but zero is true, NaN too. Takes `out=`."""
    return a & b


@_logical
def logical_or(a: Any, b: Any) -> Any:
    """Where either is true, for any two dtypes. All but zero is true, NaN too. Takes `out=`."""
    return a | b


@_logical
def logical_xor(a: Any, b: Any) -> Any:
    """Where just one is true, for any two dtypes. All but zero is true, NaN too. Takes `out=`."""
    return a ^ b


@_logical
def logical_not(a: Any) -> Any:
    """Where it is zero, or -0.0, for any dtype. Takes `out=`."""
    return ~a
