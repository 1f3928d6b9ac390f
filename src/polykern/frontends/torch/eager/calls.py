"""Operators on PyTorch tensors: the eager call, with autograd and autocast.

A call that PyTorch traces or transforms goes to `transforms.call`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from polykern.frontends.torch import tracing
from polykern.frontends.torch.eager import shortcuts
from polykern.frontends.torch.eager.shortcuts import recall
from polykern.frontends.torch.eager.tensors import TensorFrontend
from polykern.frontends.torch.private import any_autocast
from polykern.runtime import dynamo, hooks
from polykern.runtime.keys import key_parts
from polykern.runtime.operators import Backward, OneCall, Operator

_Tensor = torch.Tensor
_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled


class TorchFrontend(TensorFrontend):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():  # dynamo gave up on the caller, and is now trying what that calls
            return dynamo.call_unread(op, "__call__", arguments, options)
        if op.autocast is not None and any_autocast():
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
            shortcuts.add(key, arguments, (op, options, prepared), _record)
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
            shortcuts.add(key, arguments, (op, options, prepared), _record)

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
        from polykern.frontends.torch.graphs import (
            library,  # noqa: F401 - both need FRONTEND
            transforms,
        )

        return transforms.call(op, arguments, options)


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
        rule, saved, needed = op.gradient_rule, ctx.saved_tensors, ctx.needs_input_grad[1:]
        key = None
        if type(rule) is OneCall and not _is_compiling():
            key = rule, prepared.launch, needed
            if (results := recall(key, gradients + saved)) is not None:
                pairs = zip(results, needed, strict=False)
                return None, *[result if need else None for result, need in pairs]
        arguments = [*plain]
        for position, tensor in zip(prepared.saved, saved, strict=True):
            arguments[position] = tensor
        backward = Backward(prepared.call, tuple(arguments), options, needed)
        results = op.gradients(backward, gradients)
        if key is not None:
            FRONTEND.remember(key, rule.op, gradients + saved, rule.options(backward))
        return None, *results


# Function.apply spends microseconds preparing for torch.func before it calls this.
_record: Any = super(torch.autograd.Function, _Recorded).apply

FRONTEND = TorchFrontend()
