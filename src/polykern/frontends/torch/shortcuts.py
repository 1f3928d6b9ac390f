"""Recognising a repeated call without reading each tensor's metadata from Python.

One C++ guard, of the kind that torch.compile uses, checks the type, dtype, device, shape, strides,
requires_grad and dispatch keys of all the tensors. Any other call takes the ordinary look-up.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from polykern.core.views import ALIGNMENT
from polykern.frontends.torch.launches import Launcher
from polykern.runtime.frontend import PREPARED, Prepared

_MOST_FOR_ONE_KEY = 8

_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_address_of = torch.Tensor.data_ptr


class Shortcut(NamedTuple):
    addresses: Callable[[Sequence[Any]], list[int] | None]
    """Gives None unless the arguments are like those that the shortcut was made for."""
    launch: Launcher
    requires_grad: bool
    prepared: Prepared


def add(key: Any, arguments: Sequence[Any], prepared: Prepared) -> None:
    """Remember a call if it has only aligned tensors, read as they are, and None."""
    others = PREPARED.get(key, ())
    if _Guards is None or prepared.written or len(others) >= _MOST_FOR_ONE_KEY:
        return
    present = [position for position, argument in enumerate(arguments) if argument is not None]
    if not all(_is_plain(arguments[position]) for position in present):
        return
    absent = [position for position, argument in enumerate(arguments) if argument is None]
    tensors_of = operator.itemgetter(*present if len(present) > 1 else [slice(1)])
    fits = _Guards(*tensors_of(arguments), dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def addresses(arguments: Sequence[Any]) -> list[int] | None:
        tensors = tensors_of(arguments)
        if not fits(*tensors):
            return None
        found = [*map(_address_of, tensors)]
        if 0 in found or math.gcd(*found) % ALIGNMENT:
            return None
        for position in absent:
            if arguments[position] is not None:
                return None
            found.insert(position, 0)
        return found

    requires_grad = any(tensor.requires_grad for tensor in tensors_of(arguments))
    PREPARED[key] = (*others, Shortcut(addresses, prepared.launch, requires_grad, prepared))


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return False
    return bool(tensor.data_ptr() and tensor.data_ptr() % ALIGNMENT == 0)
