"""Catching the convolutions that one method makes, while no other call notices.

PyTorch's dispatcher has a spare key above autograd and autocast. The convolutions have a kernel
there, every other operator falls through it at no cost, and it is on only for the thread that is
inside a watched method. So the model's own code runs unchanged, and patches of PyTorch's functions,
function modes and tensor subclasses all have their turn first.

PyTorch's tracers record a call above that key. They get a function mode, which costs nothing once
the graph is made.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from polykern.frontends.torch import private
from polykern.frontends.torch.private import (
    any_function_mode,
    dispatch_modes,
    in_jit_trace,
    set_key_included,
)
from polykern.frontends.torch.tracing import is_recording
from polykern.torch.accelerating import calls
from polykern.torch.accelerating.calls import FORMS, Outcomes

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = private.parse_dispatch_key(_KEY_NAME)
_CHECKPOINTED = "it is in a checkpointed function that is neither a module nor a module's method"

_is_compiling = torch.compiler.is_dynamo_compiling


class _Thread(threading.local):
    outcomes: Outcomes | None = None
    """Those of the innermost module that is being watched."""


_thread = _Thread()


def run_watched(outcomes: Outcomes, method: Callable[..., Any], arguments: Any, named: Any) -> Any:
    """Call the method with its depthwise convolutions sent to polykern."""
    outer = _thread.outcomes
    try:
        _thread.outcomes = outcomes
        if (dispatch_modes() or any_function_mode()) and is_recording() and not in_jit_trace():
            with _Tracing():
                return method(*arguments, **named)
        set_key_included(_KEY, True)
        return method(*arguments, **named)
    finally:
        _thread.outcomes = outer
        set_key_included(_KEY, outer is not None)


def is_on() -> bool:
    return _thread.outcomes is not None


def run_in_graph(method: Callable[..., Any], arguments: Any, named: Any) -> Any:
    """`run_watched` for a method that torch.compile is reading."""
    from polykern.torch.accelerating import graphs  # importing dynamo takes seconds

    if graphs.is_in_subgraph() or graphs.is_for_polykern():
        return method(*arguments, **named)
    with _Tracing():
        return method(*arguments, **named)


class _Tracing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_compiling():
            for function, form in FORMS.items():
                if func is function:
                    return calls.convolve_in_graph(*calls.bound(*form, args, kwargs or {}))
        elif type(func) is BuiltinFunctionType and func in FORMS:
            outcomes = _thread.outcomes
            if outcomes is not None and not _is_checkpointed(sys._getframe()):
                y = calls.convolve(outcomes, *calls.bound(*FORMS[func], args, kwargs or {}))
                if y is not None:
                    return y
        return func(*args, **kwargs) if kwargs else func(*args)


@functools.cache
def register_kernels() -> tuple[torch.library.Library, ...]:
    """They stay registered for as long as the result lives."""
    others, convolutions = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for function, (rank, is_transposed) in FORMS.items():
        for overload in getattr(torch.ops.aten, function.__name__).overloads():
            name = f"{function.__name__}.{overload}".removesuffix(".default")
            convolutions.impl(name, _kernel(function, rank, is_transposed), _KEY_NAME)
    return others, convolutions


def _kernel(function: Callable[..., Any], rank: int, is_transposed: bool) -> Callable[..., Any]:
    @private.never_compiled
    def kernel(*arguments: Any) -> Any:
        """The dispatcher gives lists for the settings, and leaves out trailing defaults."""
        outcomes = _thread.outcomes
        try:
            set_key_included(_KEY, False)
            if outcomes is None:  # one of autograd's threads, which inherit the key
                pass
            elif len(arguments) < 7 and arguments[1].shape[:2] != (1, 1):
                outcomes[calls.DENSE] += 1
            elif dispatch_modes():  # perhaps a compiler's, at work on a module that is not ours
                outcomes[calls.UNDER_A_MODE] += 1
            elif _is_checkpointed(sys._getframe(1)):
                outcomes[_CHECKPOINTED] += 1
            elif (y := calls.convolve(outcomes, *read(*arguments))) is not None:
                return y
            return function(*arguments)
        finally:
            set_key_included(_KEY, True)

    def read(*arguments: Any) -> tuple[Any, ...]:
        """`calls.bound`, with a short cut for the usual call."""
        if len(arguments) == 7 and type(arguments[4]) is list:
            x, weight, bias, stride, padding, third, groups = arguments
            if len(stride) == len(padding) == len(third) == rank:
                rest = (1, groups, tuple(third)) if is_transposed else (tuple(third), groups)
                return x, weight, bias, (rank, tuple(stride), tuple(padding), *rest)
        return calls.bound(rank, is_transposed, arguments, {})

    return kernel


def _is_checkpointed(frame: FrameType | None) -> bool:
    """A checkpoint that began inside the watched method is recomputed outside it, unwatched."""
    while frame is not None and frame.f_code is not run_watched.__code__:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
