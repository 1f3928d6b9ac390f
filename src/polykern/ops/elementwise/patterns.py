"""A call's keywords, sorted into run-time operands and settings that the tracing sees."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern import lang as kl
from polykern.runtime import frontend

Place = str | tuple[Any, ...]
"""A keyword, or a keyword and the indices that lead into the tuple that it was given."""


class Pattern(NamedTuple):
    """A way of calling. Its operator takes positional arguments, keywords, and outs or seeds."""

    positional: int
    keywords: tuple[Place, ...] = ()
    settings: tuple[tuple[str, Hashable], ...] = ()
    """What the function is given as it is. A tuple has None in the place of each operand."""
    spelling: tuple[Any, ...] = ()
    """What tells settings apart where == does not, such as (1,) from (1.0,)."""
    outs: int = 0
    seeds: int = 0
    """The gradients of the results, in a call of `backward`."""

    @property
    def inputs(self) -> int:
        return self.positional + len(self.keywords)

    @property
    def opens_tuples(self) -> bool:
        return not all(isinstance(place, str) for place in self.keywords)

    @property
    def stored(self) -> tuple[Any, ...]:
        """As exported programs hold it, and `from_stored` takes it."""
        return self.positional, self.keywords, self.settings, self.outs, self.seeds

    @classmethod
    def from_stored(cls, positional: int, keywords: Any, settings: Any, *counts: int) -> Pattern:
        spelling = tuple([_spelling(value) for _, value in settings])
        return cls(positional, keywords, settings, spelling, *counts)

    def names(self, parameters: Sequence[str]) -> list[str]:
        """Of the inputs, given those of the function's positional parameters."""
        names = [*parameters[: self.positional]]
        names += [f"argument_{at}" for at in range(len(names), self.positional)]
        for place in self.keywords:
            name = place if isinstance(place, str) else "_".join(map(str, place))
            while name in names or (name != place and name in self.keywords):
                name += "_"
            names.append(name)
        return names

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The keywords again, with these values for the operands among them."""
        named: dict[str, Any] = dict(self.settings)
        for place, operand in zip(self.keywords, operands, strict=False):
            name, *path = (place,) if isinstance(place, str) else place
            named[name] = _with_item(named.get(name), path, operand)
        return named


def split(
    caller: str,
    arguments: tuple[Any, ...],
    named: Mapping[str, Any],
    outs: int,
    seeds: int,
    open_tuples: bool = True,
) -> tuple[Pattern, tuple[Any, ...]]:
    """The pattern of a call, and its run-time operands."""
    live: dict[Place, Any] = {}
    settings = []
    for name, value in named.items():
        if _is_run_time(value):
            live[name] = value
            continue
        if open_tuples and isinstance(value, tuple):
            value = _opened(value, (name,), live)
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{caller}: {name} must be an array, a number or hashable, got {named[name]!r}"
            ) from None
        settings.append((name, value))
    operands = (*arguments, *live.values())
    if any([isinstance(x, np.generic) for x in operands]) and any(map(is_array, operands)):
        operands = tuple(map(_as_number, operands))  # as beside a tensor
    return Pattern.from_stored(len(arguments), tuple(live), tuple(settings), outs, seeds), operands


def holds_array(value: Any) -> bool:
    return any(map(holds_array, value)) if isinstance(value, tuple) else is_array(value)


def is_array(value: Any) -> bool:
    has_memory = hasattr(value, "__dlpack__") or hasattr(value, "strides")
    return has_memory and not isinstance(value, type | np.generic)


def _spelling(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), *map(_spelling, value)
    return repr(value) if isinstance(value, float | complex | np.generic) else type(value)


def _like(model: Any, items: Sequence[Any]) -> Any:
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def _opened(value: tuple[Any, ...], place: tuple[Any, ...], live: dict[Place, Any]) -> Any:
    """The tuple without its operands, which go into `live`."""
    items = list(value)
    for at, item in enumerate(items):
        if isinstance(item, tuple):
            items[at] = _opened(item, (*place, at), live)
        elif _is_run_time(item) and not isinstance(item, enum.Enum):
            live[*place, at], items[at] = item, None
    return _like(value, items)


def _with_item(whole: Any, path: Sequence[int], item: Any) -> Any:
    if not path:
        return item
    items = list(whole)
    items[path[0]] = _with_item(items[path[0]], path[1:], item)
    return _like(whole, items)


def _as_number(value: Any) -> Any:
    is_bfloat16 = type(value).__name__ == "bfloat16"
    return float(value) if is_bfloat16 else frontend.plain_scalar(value)


def _is_run_time(value: Any) -> bool:
    if type(value) in (float, int, str):
        return type(value) is not str
    is_symbol = type(value).__name__ in ("SymInt", "SymFloat", "SymBool")  # PyTorch's, when traced
    return is_symbol or is_array(value) or isinstance(value, numbers.Real | np.generic | kl.Value)
