"""Operators on PyTorch tensors: the eager call, with autograd and autocast.

A call that PyTorch traces or transforms goes to `transforms.call`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch import shortcuts, tracing
from polykern.frontends.torch.tensors import TensorFrontend
from polykern.runtime import dynamo, hooks
from polykern.runtime.frontend import PREPARED
from polykern.runtime.keys import key_parts
from polykern.runtime.operators import Backward, Operator

_Tensor = torch.Tensor
_any_autocast = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = tracing.dispatch_modes
_is_grad_enabled = torch.is_grad_enabled


class TorchFrontend(TensorFrontend):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():  # dynamo gave up on the caller, and is now trying what that calls
            return dynamo.call_unread(op, "__call__", arguments, options)
        if op.autocast is not None and _any_autocast():
            options = self.with_autocast(op, arguments, options)
        parts = key_parts(op, options)
        try:
            key: Any = (len(arguments), arguments[0].shape, *parts)
        except (AttributeError, RuntimeError):  # a number, or a nested tensor
            key = None
        results = recall(key, arguments)
        if results is not None:
            return results
        if tracing.is_traced(*arguments):
            return self.call_abstract(op, arguments, options)
        prepared, values, launched = self.look_up(op, arguments, options, parts)
        if prepared.may_recur:
            _remember(key, arguments, (op, options, prepared))
        prepared.may_recur = True
        if _is_grad_enabled() and any([getattr(a, "requires_grad", False) for a in arguments]):
            return _record(((op, options, prepared), launched, values), *arguments)
        return prepared.launch(launched, values)

    def remember(
        self, key: Hashable, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Let `recall` repeat a call that was just made. `key` must tell the autocast dtype."""
        if not hooks.active and not tracing.is_traced(*arguments):
            options = self.with_autocast(op, arguments, options)
            prepared = self.look_up(op, arguments, options, key_parts(op, options))[0]
            _remember(key, arguments, (op, options, prepared))

    def with_autocast(
        self, op: Operator, arguments: Any, options: dict[str, Any]
    ) -> dict[str, Any]:
        """The options with the dtype of the enclosing region, or else the very same options."""
        if op.autocast is not None and op.autocast not in options:
            for argument in arguments:
                if isinstance(argument, _Tensor):
                    kind = "cuda" if argument.is_cuda else "cpu" if argument.is_cpu else None
                    if kind and torch.is_autocast_enabled(kind):
                        return {op.autocast: torch.get_autocast_dtype(kind), **options}
                    break
        return options

    is_abstract = staticmethod(tracing.is_traced)

    def has_tangent(self, array: Any) -> bool:
        return tracing.has_tangent(array)

    def call_abstract(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        from polykern.frontends.torch import library, transforms  # noqa: F401 - both need FRONTEND

        return transforms.call(op, arguments, options)


def recall(key: Hashable, arguments: tuple[Any, ...]) -> Any:
    """The results of a call like one that was remembered under this key, or else None."""
    if hooks.active or _dispatch_modes() or forward_ad._current_level >= 0:
        return None  # a shortcut's guard notices every other way of being watched
    try:
        known = PREPARED.get(key, ())
    except TypeError:  # a list among the options, or a symbolic size
        return None
    for addresses, launch, requires_grad, call in known:
        values = addresses(arguments)
        if values is not None:
            if requires_grad and _is_grad_enabled():
                return _record((call, arguments, values), *arguments)
            return launch(arguments, values)
    return None


def _remember(key: Hashable, arguments: tuple[Any, ...], call: Any) -> None:
    if key is not None and not hooks.active and not _dispatch_modes():
        try:
            shortcuts.add(key, arguments, call)
        except TypeError:  # as in `recall`
            return


class _Recorded(torch.autograd.Function):
    """A call in the autograd graph. With `setup_context` it would cost 10 us more."""

    @staticmethod
    def forward(ctx: Any, request: tuple[Any, ...], *arguments: Any) -> Any:
        (op, options, prepared), launched, values = request
        results = prepared.launch(launched, values)
        if prepared.written:
            ctx.mark_dirty(*[arguments[position] for position in prepared.written])
        if not op.zeros_for_unused:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[arguments[position] for position in prepared.saved])
        plain = [None if isinstance(argument, _Tensor) else argument for argument in arguments]
        ctx.request = op, options, prepared, plain
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        op, options, prepared, plain = ctx.request
        arguments = [*plain]
        for position, tensor in zip(prepared.saved, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        backward = Backward(prepared.call, tuple(arguments), options, ctx.needs_input_grad[1:])
        return None, *op.gradients(backward, gradients)


# Function.apply spends microseconds preparing for torch.func before it calls this.
_record: Any = super(torch.autograd.Function, _Recorded).apply

FRONTEND = TorchFrontend()
