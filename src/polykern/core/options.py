"""Reading the options of a call. Errors name the operator, the rule and the value."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, cast

from polykern.core.dtypes import DType, as_dtype
from polykern.core.integers import Symbol, keeps_changing

DATA_FORMATS = ("channels_first", "channels_last")
LARGEST_OPTION = (1 << 31) - 1


def integer(operator: str, name: str, value: object, least: int, most: int = LARGEST_OPTION) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{operator}: {name} must be an integer, got {value!r}")
    number: Any = value
    number = number if keeps_changing(number) else int(number)
    if number < least:
        raise ValueError(f"{operator}: {name} must be at least {least}, got {value}")
    if number > most:
        raise ValueError(f"{operator}: {name} must be at most {most}, got {value}")
    return cast(int, number)


def per_axis(operator: str, name: str, value: object, axes: int) -> tuple[object, ...]:
    """One value for all the axes, or one for each."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(
            f"{operator}: {name} needs one value or {axes}, one an axis, got {value!r}"
        )
    return values * (axes // len(values))


def shape(operator: str, name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{operator}: {name} must be a sequence of integers, got {value!r}")
    sizes: list[Any] = [
        size if isinstance(size, Symbol) else integer(operator, f"each of {name}", size, 0, 1 << 62)
        for size in value
    ]
    return tuple(sizes)


def choice(operator: str, name: str, value: object, choices: Sequence[str]) -> str:
    """One of some lower-case words, given in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{operator}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def is_last(operator: str, data_format: object) -> bool:
    """Whether `data_format` puts the channels last."""
    return choice(operator, "data_format", data_format, DATA_FORMATS) == "channels_last"


def dtype(operator: str, name: str, value: object, allowed: Sequence[DType]) -> DType:
    try:
        found = as_dtype(value)
    except TypeError:
        found = None
    if found is None or found not in allowed:
        names = ", ".join(each.name for each in allowed)
        raise TypeError(f"{operator}: {name} must be one of {names}, got {value!r}")
    return found
