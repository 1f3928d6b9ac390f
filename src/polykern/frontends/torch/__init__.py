"""Operators on PyTorch tensors, with autograd and autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch.tensors import TensorLauncher
from polykern.runtime.operators import Backward, Operator

_Tensor = torch.Tensor
_any_autocast = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_dynamo_compiling
_in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled


class TorchFrontend(TensorLauncher):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():
            # Dynamo cannot see into a launch, so it runs between compiled graphs.
            return torch.compiler.disable(self.call)(op, arguments, options)
        if op.autocast is not None and _any_autocast():
            kind = next(a.device.type for a in arguments if isinstance(a, _Tensor))
            if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
                options = {op.autocast: torch.get_autocast_dtype(kind), **options}
        if _is_grad_enabled():
            for argument in arguments:
                if getattr(argument, "requires_grad", False):
                    record = _Recorded.apply if _in_transform() else _record
                    return record((op, options), *arguments)
        if forward_ad._current_level >= 0:  # so that a tangent is refused, not dropped
            return _Recorded.apply((op, options), *arguments)
        return self.launch(op, arguments, options)[0]


class _Recorded(torch.autograd.Function):
    """A call in the autograd graph. With `setup_context` it would cost 10 us more."""

    @staticmethod
    def forward(ctx: Any, request: tuple[Operator, dict[str, Any]], *arguments: Any) -> Any:
        op, options = request
        results, prepared = FRONTEND.launch(op, arguments, options)
        if prepared.written:
            ctx.mark_dirty(*[arguments[position] for position in prepared.written])
        if not op.zeros_for_unused:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[arguments[position] for position in prepared.saved])
        ctx.request = request, prepared, [None if isinstance(a, _Tensor) else a for a in arguments]
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (op, options), prepared, plain = ctx.request
        if op.gradient_rule is None:
            raise NotImplementedError(f"{op.name} has no gradient")
        arguments = [*plain]
        for position, tensor in zip(prepared.saved, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        needed = ctx.needs_input_grad[1:]
        results = op.gradient_rule(
            Backward(prepared.call, tuple(arguments), options, needed), *gradients
        )
        if not isinstance(results, tuple | list):
            results = (results,)
        # A rule may cover optional arguments that were left out, and omit trailing ones.
        padded = (*results, *[None] * len(needed))
        return None, *[
            result if need else None for result, need in zip(padded, needed, strict=False)
        ]


# Function.apply spends microseconds preparing for torch.func before it calls this.
_record: Any = super(torch.autograd.Function, _Recorded).apply  # type: ignore[misc]

FRONTEND = TorchFrontend()
