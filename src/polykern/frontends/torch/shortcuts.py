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
from torch.autograd.graph import increment_version

from polykern.core.views import ALIGNMENT
from polykern.frontends.torch.launches import Launcher
from polykern.runtime.frontend import PREPARED, Prepared
from polykern.runtime.operators import Operator

_MOST_FOR_ONE_KEY = 8
_PLAIN = (type(None), bool, int, float)

_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_address_of = torch.Tensor.data_ptr


class Shortcut(NamedTuple):
    addresses: Callable[[Sequence[Any]], list[Any] | None]
    """Gives None unless the arguments are like those that the shortcut was made for."""
    launch: Launcher
    requires_grad: bool
    call: tuple[Operator, dict[str, Any], Prepared]


def add(
    key: Any, arguments: Sequence[Any], call: tuple[Operator, dict[str, Any], Prepared]
) -> None:
    """Remember a call of aligned tensors, read as they are, Python numbers and None."""
    others, prepared = PREPARED.get(key, ()), call[2]
    if _Guards is None or len(others) >= _MOST_FOR_ONE_KEY:
        return
    plain = [(at, type(a)) for at, a in enumerate(arguments) if type(a) in _PLAIN]
    present = [at for at, argument in enumerate(arguments) if type(argument) not in _PLAIN]
    if not all(_is_plain_tensor(arguments[position]) for position in present):
        return
    written = [at for at in prepared.written if not arguments[at].is_inference()]
    tensors_of = operator.itemgetter(*present if len(present) > 1 else [slice(1)])
    fits = _Guards(*tensors_of(arguments), dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def addresses(arguments: Sequence[Any]) -> list[Any] | None:
        tensors = tensors_of(arguments)
        if not fits(*tensors):
            return None
        found: list[Any] = [*map(_address_of, tensors)]
        if 0 in found or math.gcd(*found) % ALIGNMENT:
            return None
        for position, kind in plain:
            value = arguments[position]
            if type(value) is not kind or (kind is int and value.bit_length() > 63):
                return None
            found.insert(position, value)
        if written:
            increment_version([arguments[position] for position in written])
        return found

    requires_grad = any(tensor.requires_grad for tensor in tensors_of(arguments))
    PREPARED[key] = (*others, Shortcut(addresses, prepared.launch, requires_grad, call))


def _is_plain_tensor(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return False
    return bool(tensor.data_ptr() and tensor.data_ptr() % ALIGNMENT == 0)
