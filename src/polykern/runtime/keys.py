"""The key under which a call is remembered. It has two parts: the kinds and the sizes.

The sizes are the numbers among the options, and then each array's shape and strides. The kinds are
all the rest, such as dtypes, ranks and devices. Calls of one kind may share their plans.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator

_LONGEST_SHAPE = 16
"""A longer tuple is taken to be data, and is all part of the kind."""
_AN_INT, _A_FLOAT, _A_TUPLE = object(), object(), object()
_TUPLES: set[type] = {tuple}

Named = TypeVar("Named", bound=type)


def holds_sizes(kind: Named) -> Named:
    """For a NamedTuple whose numbers are sizes, as those of a plain tuple are."""
    _TUPLES.add(kind)
    return kind


def split_options(options: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The start of a call's kinds, and of its sizes."""
    kinds: list[Any] = []
    sizes: list[Any] = []
    if options:
        kinds += options
        split(options.values(), kinds, sizes)
    return kinds, sizes


def split(values: Any, kinds: list[Any], sizes: list[Any]) -> None:
    """Add to both. It tells apart what equality does not: 1, 1.0 and True, and 0.0 and -0.0."""
    for value in values:
        kind = type(value)
        if kind is int:
            kinds.append(_AN_INT)
            sizes.append(value)
        elif kind in _TUPLES:
            kinds += _A_TUPLE, kind, len(value)
            split(value, kinds, sizes if len(value) <= _LONGEST_SHAPE else kinds)
        elif kind is not float:
            kinds += value, kind
        elif value > 0 or value < 0:
            kinds.append(_A_FLOAT)
            sizes.append(value)
        else:
            kinds += _A_FLOAT, _A_FLOAT, value.hex()


def with_sizes(option: Any, sizes: Iterator[Any]) -> Any:
    """An option with the next of `sizes` in place of each that `split_options` finds in it."""
    kind = type(option)
    if kind in _TUPLES and len(option) <= _LONGEST_SHAPE:
        return tuple.__new__(kind, [with_sizes(item, sizes) for item in option])
    return next(sizes) if kind is int or (kind is float and (option > 0 or option < 0)) else option


def frozen_options(op: Operator, options: dict[str, Any]) -> dict[str, Any]:
    """The options with lists and NumPy arrays as tuples, so that they can be part of a key."""

    def freeze(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list) or type(value) is tuple:
            return tuple(map(freeze, value))
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{op.name}: an option must be a number, a string or a sequence of them, "
                f"got {value!r}"
            ) from None
        return value

    return {name: freeze(value) for name, value in options.items()}
