"""Telling when PyTorch is recording or transforming operations, and so must be shown each call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

_C: Any = torch._C
_AUTOGRAD, _PRE_DISPATCH = _C.DispatchKey.AutogradFunctionality, _C.DispatchKey.PreDispatch
_Tensor = torch.Tensor
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, key) for key in ("FAKE", "PROXY", "FUNCTIONAL")]

dispatch_modes = _C._len_torch_dispatch_stack
in_transform = _C._are_functorch_transforms_active
is_old_batched = _C._functorch.is_legacy_batchedtensor
_is_wrapped = _C._functorch.is_functorch_wrapped_tensor
_in_jit_trace = _C._is_tracing
_any_function_mode = _C._is_torch_function_mode_enabled

tries_gradient_rules = ContextVar("tries_gradient_rules", default=False)


def is_saving() -> bool:
    """Whether calls are recorded before autograd sees them, as for a program that is saved."""
    return bool(
        _in_jit_trace()
        or (_any_function_mode() and _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def is_recording() -> bool:
    if dispatch_modes() and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES):
        return True
    return is_saving()


def has_no_data(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    if forward_ad._current_level < 0 or _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def has_hidden_tangent(tensors: Sequence[torch.Tensor]) -> bool:
    """A graph enters forward mode without telling Python. Looking costs microseconds a tensor."""
    if forward_ad._current_level >= 0 or in_transform() or not _C._is_fwd_grad_enabled():
        return False
    plain = (each for each in tensors if not is_old_batched(each) and each.layout is torch.strided)
    return any(forward_ad.unpack_dual(each, level=0).tangent is not None for each in plain)


def at_dual_level(level: int, call: Callable[[], Any]) -> Any:
    """Tell Python of the level that a graph has entered."""
    outer = forward_ad._current_level
    if level <= outer:
        return call()
    try:
        forward_ad._current_level = level
        return call()
    finally:
        forward_ad._current_level = outer


def is_traced(*arguments: Any) -> bool:
    """Whether a call with these arguments cannot simply be launched."""
    if in_transform() or _in_jit_trace():
        return True
    if (dispatch_modes() or _any_function_mode()) and is_recording():
        return True
    for tensor in arguments:
        if isinstance(tensor, _Tensor) and (
            (tensor.is_meta if type(tensor) is _Tensor else has_no_data(tensor))
            or is_old_batched(tensor)
            or _is_wrapped(tensor)
            or (forward_ad._current_level >= 0 and has_tangent(tensor))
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
    state = _C._get_tracing_state()
    if state is not None:
        _C._set_tracing_state(None)
    try:
        yield
    finally:
        if state is not None:
            _C._set_tracing_state(state)
