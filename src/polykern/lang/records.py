"""Type variables for a record that a planner fills in, and that its kernel receives traced.

A planner's `Work[int]` arrives as `Work[Value]`, and a `View` as an `Array`. The kernel's side is
the default, so a kernel writes plain `Work`.
"""

from typing import TYPE_CHECKING, TypeVar

from polykern.lang.memory import Array
from polykern.lang.values import Value

if TYPE_CHECKING:  # defaults are in `typing` from Python 3.13
    import typing_extensions

    IntT = typing_extensions.TypeVar("IntT", default=Value, covariant=True)
    ArrayT = typing_extensions.TypeVar("ArrayT", default=Array, covariant=True)
else:
    IntT, ArrayT = TypeVar("IntT"), TypeVar("ArrayT")
