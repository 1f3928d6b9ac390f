"""Telling when PyTorch is recording or transforming operations, and so must be shown each call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch import private
from polykern.frontends.torch.private import (
    FakeTensor,
    any_function_mode,
    dispatch_modes,
    dual_level,
    in_jit_trace,
    in_transform,
    is_old_batched,
    is_wrapped,
)

_AUTOGRAD = private.DispatchKey.AutogradFunctionality
_PRE_DISPATCH = private.DispatchKey.PreDispatch
_TRACING_MODES = [getattr(private.DispatchModeKey, key) for key in ("FAKE", "PROXY", "FUNCTIONAL")]
_Tensor = torch.Tensor
_PLAIN = torch.Tensor, torch.nn.Parameter

tries_gradient_rules = ContextVar("tries_gradient_rules", default=False)


def is_saving() -> bool:
    """Whether calls are recorded before autograd sees them, as for a program that is saved."""
    return bool(in_jit_trace() or (any_function_mode() and private.is_key_included(_PRE_DISPATCH)))


def is_recording() -> bool:
    if dispatch_modes() and any(private.dispatch_mode(key) is not None for key in _TRACING_MODES):
        return True
    return is_saving()


def has_no_data(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    if dual_level() < 0 or private.is_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def has_hidden_tangent(tensors: Sequence[torch.Tensor]) -> bool:
    """A graph enters forward mode without telling Python. Looking costs microseconds a tensor."""
    if dual_level() >= 0 or in_transform() or not private.is_forward_mode_enabled():
        return False
    plain = (each for each in tensors if not is_old_batched(each) and each.layout is torch.strided)
    return any(forward_ad.unpack_dual(each, level=0).tangent is not None for each in plain)


def at_dual_level(level: int, call: Callable[[], Any]) -> Any:
    """Tell Python of the level that a graph has entered."""
    outer = dual_level()
    if level <= outer:
        return call()
    try:
        private.set_dual_level(level)
        return call()
    finally:
        private.set_dual_level(outer)


def is_traced(*arguments: Any) -> bool:
    """Whether a call with these arguments cannot simply be launched."""
    if in_transform() or in_jit_trace():
        return True
    if (dispatch_modes() or any_function_mode()) and is_recording():
        return True
    is_dual = dual_level() >= 0
    for tensor in arguments:
        if isinstance(tensor, _Tensor) and (
            (tensor.is_meta if type(tensor) in _PLAIN else has_no_data(tensor))
            or is_old_batched(tensor)
            or is_wrapped(tensor)
            or (is_dual and has_tangent(tensor))
        ):
            return True
    return False


@contextmanager
def trying_gradient_rules() -> Iterator[None]:
    """A traced call in here also raises whatever its backward pass would."""
    before = tries_gradient_rules.set(True)
    try:
        yield
    finally:
        tries_gradient_rules.reset(before)


@contextmanager
def unseen_by_jit() -> Iterator[None]:
    """torch.jit.trace turns sizes into tensors."""
    state = private.jit_state()
    if state is not None:
        private.set_jit_state(None)
    try:
        yield
    finally:
        if state is not None:
            private.set_jit_state(state)
