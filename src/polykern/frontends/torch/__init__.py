"""Operators on PyTorch tensors, with autograd and autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch.tensors import TensorLauncher
from polykern.runtime.operators import Backward, Operator

_Tensor = torch.Tensor
_any_autocast = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_tracing = torch._C._is_tracing


class TorchFrontend(TensorLauncher):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():
            # Dynamo cannot see into a launch, so it runs between compiled graphs.
            return torch.compiler.disable(self._call_eagerly)(op, arguments, options)
        return self._call_eagerly(op, arguments, options)

    def _call_eagerly(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if op.autocast is not None and _any_autocast():
            kind = next(a.device.type for a in arguments if isinstance(a, _Tensor))
            if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
                options = {op.autocast: torch.get_autocast_dtype(kind), **options}
        if _is_tracing():
            raise RuntimeError(f"{op.name}: torch.jit.trace cannot record a polykern operator")
        if _is_grad_enabled():
            for argument in arguments:
                if isinstance(argument, _Tensor) and argument.requires_grad:
                    return _Recorded.apply((op, options), *arguments)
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
        saved, plain = [], []
        for position, argument in enumerate(arguments):
            is_tensor = isinstance(argument, _Tensor)
            wanted = is_tensor and (op.saves is None or op.argument_name(position) in op.saves)
            saved.append(argument if wanted else None)
            plain.append(None if is_tensor else argument)
        ctx.save_for_backward(*saved)
        ctx.request = op, options, prepared.call, plain
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        op, options, call, plain = ctx.request
        if op.gradient_rule is None:
            raise NotImplementedError(f"{op.name} has no gradient")
        pairs = zip(ctx.saved_tensors, plain, strict=True)
        arguments = tuple([other if tensor is None else tensor for tensor, other in pairs])
        needed = ctx.needs_input_grad[1:]
        results = op.gradient_rule(Backward(call, arguments, options, needed), *gradients)
        if not isinstance(results, tuple | list):
            results = (results,)
        # A rule may cover optional arguments that were left out, and omit trailing ones.
        padded = (*results, *[None] * len(needed))
        return None, *[
            result if need else None for result, need in zip(padded, needed, strict=False)
        ]


FRONTEND = TorchFrontend()
