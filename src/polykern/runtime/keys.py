"""A call's options as part of the key under which it is remembered."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator


def key_parts(op: Operator, options: dict[str, Any]) -> list[Any]:
    """The start of a call's key."""
    parts: list[Any] = [op]
    for name, value in options.items():
        parts += name, value, (kind := type(value))
        if kind is tuple or kind is float:
            _add_distinctions(parts, value if kind is tuple else (value,))
    return parts


def _add_distinctions(parts: list[Any], values: tuple[Any, ...]) -> None:
    """What equality overlooks: 1, 1.0 and True are equal, and so are 0.0 and -0.0."""
    for value in values:
        kind = type(value)
        if kind is tuple:
            _add_distinctions(parts, value)
        else:
            parts.append(value.hex() if kind is float else kind)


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
