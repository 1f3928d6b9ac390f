"""Putting an eager call in autograd's graph, and running its gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from polykern.frontends.torch.eager import shortcuts
from polykern.runtime import frontend
from polykern.runtime.operators import Backward, OneCall

_Tensor = torch.Tensor
_is_compiling = torch.compiler.is_dynamo_compiling


class _Recorded(torch.autograd.Function):
    """A call that was just launched. With `setup_context` it would cost 10 us more.

    It returns only the outputs that have a gradient, so autograd never learns of the others.
    """

    @staticmethod
    def forward(ctx: Any, request: tuple[shortcuts.Call, Any], *arguments: Any) -> Any:
        (op, _, prepared), results = call, _ = request
        saved = [arguments[position] for position in prepared.saved]
        if op.saved_outputs or op.no_gradient:
            outputs = dict(enumerate(results if type(results) is tuple else (results,)))
            saved += map(outputs.get, op.saved_outputs)
            results = op.with_gradient(outputs.values())
        if prepared.dirty:
            ctx.mark_dirty(*[arguments[position] for position in prepared.dirty])
        if not op.zeros_for_unused:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.request = call, [None if isinstance(each, _Tensor) else each for each in arguments]
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (op, options, prepared), plain = ctx.request
        rule, saved, needed = op.gradient_rule, ctx.saved_tensors, ctx.needs_input_grad[1:]
        arguments, outputs = [*plain], saved[len(prepared.saved) :]
        for position, tensor in zip(prepared.saved, saved, strict=False):
            arguments[position] = tensor
        key, is_one_call = None, type(rule) is OneCall
        if is_one_call and prepared.launch is not None and not _is_compiling():
            key = prepared.launch, needed
            operands = rule.operands(gradients, arguments, outputs)
            if (results := shortcuts.recall(rule.op.shortcuts, key, operands)) is not None:
                pairs = zip(results if type(results) is tuple else (results,), needed, strict=False)
                found = [result if need else None for result, need in pairs]
                return None, *found, *[None] * (len(needed) - len(found))
        described, call = (None, prepared.planned_as) if is_one_call else prepared.declared
        backward = Backward(call, tuple(arguments), options, needed, op.spread_saved(call, outputs))
        results = op.gradients(backward, gradients)
        for position, gradient in enumerate(results):
            if described is not None and gradient is not None:
                op.check_gradient(position, gradient.shape, described[position].shape)
        if key is not None:
            front: Any = frontend.find(op.name, operands)
            front.remember(rule.op.shortcuts, key, rule.op, operands, rule.options(backward))
        return None, *results


# Function.apply spends microseconds preparing for torch.func before it calls this.
_apply: Any = super(torch.autograd.Function, _Recorded).apply


def record(call: shortcuts.Call, results: Any, arguments: Sequence[Any]) -> Any:
    """Give the results of a call their place in the graph."""
    _apply((call, results), *arguments)
    return results


def record_first(call: shortcuts.Call, results: Any, arguments: Sequence[Any]) -> Any:
    """`record` for a call whose declaration may not have run yet."""
    op, _, prepared = call
    if type(op.gradient_rule) is not OneCall:
        prepared.declaration = prepared.declared  # before what the declaration reads can change
    return record(call, results, arguments)
