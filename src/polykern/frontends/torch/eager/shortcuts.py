"""Recognising a repeated call without reading each tensor's metadata from Python.

One C++ guard, of the kind that torch.compile uses, checks the type, dtype, device, shape, strides,
requires_grad and dispatch keys of all the tensors. Any other call takes the ordinary look-up.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from polykern.core.views import ALIGNMENT
from polykern.frontends.torch.private import (
    TensorGuards,
    dispatch_modes,
    dual_level,
    is_zero_tensor,
)
from polykern.runtime import hooks
from polykern.runtime.calls import CallCache
from polykern.runtime.frontend import Prepared
from polykern.runtime.operators import Operator

LOW_ADDRESS = 1 << 40
"""A view of a freed storage has its offset for an address. Memory seldom lies this low."""

_MOST_FOR_ONE_KEY = 8
_MISALIGNED = ALIGNMENT - 1
_PLAIN = (type(None), bool, int, float)

_address_of = torch.Tensor.data_ptr
_is_grad_enabled = torch.is_grad_enabled
_is_inference_mode = torch.is_inference_mode_enabled

Call = tuple[Operator, dict[str, Any], Prepared]


def recall(cache: CallCache, key: Hashable, request: tuple[Any, ...]) -> Any:
    """The results of a call like one that was remembered under this key, or else None."""
    if hooks.active or dispatch_modes() or dual_level() >= 0:
        return None  # a shortcut's guard notices every other way of being watched
    try:
        known = cache.get(key, ())
    except TypeError:  # a list among the options, or a symbolic size
        return None
    for each in known:
        if (results := each(request)) is not None:
            return results
    return None


def add(
    cache: CallCache,
    key: Hashable,
    arguments: Sequence[Any],
    options: dict[str, Any],
    make: Callable[[], Callable[[Any], Any] | None],
) -> None:
    """Remember a call of aligned tensors, read as they are, Python numbers and None."""
    if key is None or hooks.active or dispatch_modes():
        return
    try:
        others = cache.get(key, ())
    except TypeError:  # as in `recall`
        return
    is_plain = all(type(each) in _PLAIN or _is_plain_tensor(each) for each in arguments)
    if is_plain and len(others) < _MOST_FOR_ONE_KEY and (new := make()) is not None:
        cache.keep(key, (*others, new), options.values())


def reader(model: Sequence[Any], *, any_size: bool = False) -> Callable[[Sequence[Any]], Any]:
    """Gives the address or number of each argument if they are like `model`, and otherwise None."""
    plain = [(at, type(each)) for at, each in enumerate(model) if type(each) in _PLAIN]
    present = [at for at, each in enumerate(model) if type(each) not in _PLAIN]
    firsts = {id(model[at]): at for at in reversed(present)}  # a guard takes each tensor once
    repeats = [(at, firsts[id(model[at])]) for at in present if at not in firsts.values()]
    only = slice(present[0], present[0] + 1)  # one index would give the tensor, not a sequence
    tensors_of = operator.itemgetter(*firsts.values() if len(firsts) > 1 else [only])
    free = [[None] * each.ndim for each in tensors_of(model)] if any_size else None
    fits = TensorGuards(
        *tensors_of(model), dynamic_dims_sizes=free, dynamic_dims_strides=free
    ).check

    # Plain loops, because with cold caches each further built-in function costs microseconds.
    def read(arguments: Sequence[Any]) -> Any:
        if not fits(*tensors_of(arguments)):
            return None
        if repeats:
            for at, first in repeats:
                if arguments[at] is not arguments[first]:
                    return None
        values = [*arguments]
        for at in present:
            values[at] = address = _address_of(arguments[at])
            if address & _MISALIGNED or (
                address < LOW_ADDRESS and has_no_memory(arguments[at], address)
            ):
                return None
        for at, kind in plain:
            if type(values[at]) is not kind or (kind is int and values[at].bit_length() > 63):
                return None
        return values

    return read


def shortcut(
    model: Sequence[Any], call: Call, record: Callable[..., Any]
) -> Callable[[Sequence[Any]], Any]:
    """Gives the results for arguments like those of `model`, and otherwise None."""
    read, launch, written, clashes = reader(model), call[2].launch, call[2].written, call[2].clashes
    requires_grad = any(getattr(each, "requires_grad", False) for each in model)

    def repeat(arguments: Sequence[Any]) -> Any:
        if (values := read(arguments)) is None:
            return None
        is_recorded = requires_grad and _is_grad_enabled()
        if written and (
            (clashes is not None and clashes(values))
            or not begin_writing(call[2], arguments, is_recorded)
        ):
            return None
        if is_recorded:
            return record(call, launch(arguments, values), arguments)
        return launch(arguments, values)

    return repeat


def begin_writing(prepared: Prepared, arguments: Sequence[Any], is_recorded: bool) -> bool:
    """Mark the written arguments as changed, unless PyTorch's rules need a closer look."""
    if is_recorded and prepared.dirty:
        return False
    tensors = [arguments[at] for at in prepared.written]
    for tensor in tensors:
        if is_recorded and tensor.requires_grad:
            return False
        if tensor.is_inference() and not _is_inference_mode():  # a guard may not tell these apart
            return False
    increment_version(tensors)
    return True


def has_no_memory(tensor: torch.Tensor, address: int) -> bool:
    return address <= tensor.storage_offset() * tensor.itemsize


def _is_plain_tensor(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor):
        return False
    return bool(tensor.data_ptr() and tensor.data_ptr() % ALIGNMENT == 0)
