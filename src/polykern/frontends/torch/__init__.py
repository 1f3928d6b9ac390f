"""Operators on PyTorch tensors, with autograd and autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch import shortcuts
from polykern.frontends.torch.tensors import TensorFrontend
from polykern.runtime import hooks
from polykern.runtime.frontend import PREPARED, key_parts
from polykern.runtime.operators import Backward, Operator

_Tensor = torch.Tensor
_any_autocast = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled


class TorchFrontend(TensorFrontend):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():
            # Dynamo cannot see into a launch, so it runs between compiled graphs.
            return torch.compiler.disable(self.call)(op, arguments, options)
        if op.autocast is not None and _any_autocast():
            kind = next(a.device.type for a in arguments if isinstance(a, _Tensor))
            if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
                options = {op.autocast: torch.get_autocast_dtype(kind), **options}
        try:
            key: Any = (len(arguments), arguments[0].shape, *key_parts(op, options))
            known = () if hooks.active or _dispatch_modes() else PREPARED.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # no shape, or a list among the options
            key, known = None, ()

        for addresses, launch, requires_grad, prepared in known:  # noqa: B007
            values = addresses(arguments)
            if values is not None:
                launched: Any = arguments
                break
        else:
            prepared, values, launched = self.look_up(op, arguments, options)
            launch = prepared.launch
            requires_grad = any([isinstance(a, _Tensor) and a.requires_grad for a in arguments])
            if key is not None and not hooks.active and not _dispatch_modes():
                shortcuts.add(key, arguments, prepared)

        # Forward-mode calls are recorded too, so that a tangent is refused and not dropped.
        if (requires_grad and _is_grad_enabled()) or forward_ad._current_level >= 0:
            record = _Recorded.apply if _in_transform() else _record
            return record((op, options, prepared, launched, values), *arguments)
        return launch(launched, values)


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
_record: Any = super(torch.autograd.Function, _Recorded).apply

FRONTEND = TorchFrontend()
