"""Operators on PyTorch tensors: the eager call, with autograd and autocast.

A call that PyTorch traces or transforms goes to `transforms.call`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch import shortcuts, tracing
from polykern.frontends.torch.tensors import TensorFrontend
from polykern.runtime import dynamo, hooks
from polykern.runtime.frontend import PREPARED, key_parts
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
        # A shortcut's guard notices every other way of being traced.
        unwatched = not (hooks.active or _dispatch_modes() or forward_ad._current_level >= 0)
        try:
            key: Any = (len(arguments), arguments[0].shape, *parts) if unwatched else None
            known = PREPARED.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # no shape, or a list among the options
            key, known = None, ()

        for addresses, launch, requires_grad, prepared in known:  # noqa: B007
            values = addresses(arguments)
            if values is not None:
                launched: Any = arguments
                break
        else:
            if tracing.is_traced(arguments):
                return self.call_abstract(op, arguments, options)
            prepared, values, launched = self.look_up(op, arguments, options, parts)
            launch = prepared.launch
            requires_grad = any([isinstance(a, _Tensor) and a.requires_grad for a in arguments])
            if key is not None:
                shortcuts.add(key, arguments, prepared)

        if requires_grad and _is_grad_enabled():
            return _record((op, options, prepared, launched, values), *arguments)
        return launch(launched, values)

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

    def is_abstract(self, array: Any) -> bool:
        return tracing.is_traced((array,))

    def call_abstract(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        from polykern.frontends.torch import library, transforms  # noqa: F401 - both need FRONTEND

        return transforms.call(op, arguments, options)


class _Recorded(torch.autograd.Function):
    """A call in the autograd graph. With `setup_context` it would cost 10 us more."""

    @staticmethod
    def forward(ctx: Any, request: tuple[Any, ...], *arguments: Any) -> Any:
        op, options, prepared, launched, values = request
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
