"""Checks of array arguments, for public functions that look at them before an operator does."""

from __future__ import annotations

from typing import Any

from polykern.runtime import frontend
from polykern.runtime.frontend import Frontend


def array_frontend(caller: str, name: str, array: Any) -> Frontend:
    """The front end of an argument that must be an array."""
    try:
        return frontend.BY_TYPE.get(type(array)) or frontend.find(caller, [array])
    except TypeError:
        kind = type(array).__name__
        raise TypeError(f"{caller}: {name} must be {frontend.AN_ARRAY}, got {kind}") from None


def beside(caller: str, name: str, array: Any, front: Frontend, like: Any) -> None:
    """Require an array of the same library, on the same device, as `like`."""
    if not front.owns(array):
        raise TypeError(
            f"{caller}: {name} must be a {front.name} array like the others, "
            f"got {type(array).__name__}"
        )
    if front.has_addresses and getattr(array, "device", None) != getattr(like, "device", None):
        raise ValueError(
            f"{caller}: the arrays must be on one device, got {name} on {array.device} "
            f"and the others on {like.device}"
        )
