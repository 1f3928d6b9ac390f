"""Recognising a repeated call without reading each tensor's metadata from Python.

One C++ guard, of the kind that torch.compile uses, checks the type, dtype, device, shape, strides
and dispatch keys of all the tensors. A call that no shortcut fits takes the ordinary look-up.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from polykern.core.views import ALIGNMENT
from polykern.runtime.frontend import PREPARED, Prepared

_MOST_FOR_ONE_KEY = 8

_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_address_of = torch.Tensor.data_ptr


class Shortcut(NamedTuple):
    tensors_of: Callable[[Sequence[Any]], Sequence[Any]]
    fits: Callable[..., bool]
    absent: tuple[int, ...]
    """The positions of the arguments that are None."""
    prepared: Prepared


def find(key: Any, arguments: tuple[Any, ...]) -> tuple[Prepared, list[int]] | None:
    """The prepared call, and the arguments' addresses."""
    shortcuts: Any = PREPARED.get(key, ())
    for tensors_of, fits, absent, prepared in shortcuts:
        tensors = tensors_of(arguments)
        if fits(*tensors):
            addresses = [*map(_address_of, tensors)]
            if 0 in addresses or math.gcd(*addresses) % ALIGNMENT:
                return None
            for position in absent:
                if arguments[position] is not None:
                    break
                addresses.insert(position, 0)
            else:
                return prepared, addresses
    return None


def add(key: Any, arguments: tuple[Any, ...], addresses: Sequence[Any], prepared: Prepared) -> None:
    """Remember a call if it has only aligned tensors, read as they are, and None."""
    present = [position for position, argument in enumerate(arguments) if argument is not None]
    shortcuts: Any = PREPARED.get(key, ())
    if _Guards is None or prepared.written or len(shortcuts) >= _MOST_FOR_ONE_KEY:
        return
    for position in present:
        tensor, address = arguments[position], addresses[position]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or address % ALIGNMENT:
            return
        if not address or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
            return
    tensors_of = operator.itemgetter(*present if len(present) > 1 else [slice(1)])
    guard = _Guards(*tensors_of(arguments), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    absent = tuple(position for position, argument in enumerate(arguments) if argument is None)
    PREPARED[key] = (*shortcuts, Shortcut(tensors_of, guard.check, absent, prepared))
