"""Gradients, tangents and vmap of traced calls, all from the operator's own rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from polykern.frontends.torch import FRONTEND, private, sizes, tracing
from polykern.frontends.torch.eager.writes import require_overwritable
from polykern.frontends.torch.graphs.requests import Request, as_list, request_for
from polykern.runtime import batching
from polykern.runtime.frontend import plain_scalar
from polykern.runtime.operators import BUILT_IN, Backward, Operator

_Tensor = torch.Tensor
_OLD_VMAP_LEVELS = 64


def call(op: Operator, given: Sequence[Any], options: dict[str, Any]) -> Any:
    """The whole of a call that cannot simply be launched."""
    unwrap = private.unwrap_if_dead
    arguments = [unwrap(a) if isinstance(a, _Tensor) else _number(a) for a in given]
    request = request_for(op, arguments, options)
    for number, position in request.written.items():
        if number in op.no_gradient or len(request.written) > 1:  # or else `copy_` raises in time
            name, has_gradient = op.argument_name(position), number not in op.no_gradient
            require_overwritable(op, name, arguments[position], has_gradient=has_gradient)
    results = request.record(arguments) if tracing.is_saving() else apply(request, arguments)
    if tracing.tries_gradient_rules.get() and not private.in_transform():
        _try_gradient_rule(op, results)
    if not request.outputs:  # a check, which would otherwise be dropped as dead code
        private.assert_async.msg(results[0].all(), op.name)
    if not request.written:
        return request.arranged(results)
    return request.arranged(
        [
            given[request.written[number]].copy_(result) if number in request.written else result
            for number, result in zip(request.numbers, results, strict=True)
        ]
    )


def _try_gradient_rule(op: Operator, results: Sequence[torch.Tensor]) -> None:
    """It may be missing, or read its data. Our own rules refuse only complex numbers."""
    node: Any = next((each.grad_fn for each in results if each.grad_fn is not None), None)
    is_ours = BUILT_IN.get(op.stored_name) is op
    if node is not None and (not is_ours or results[0].is_complex()):
        shapes: Any = private.detect_fake_mode(results)
        with torch.no_grad(), shapes.shape_env.ignore_fresh_unbacked_symbols():
            node.apply(*map(torch.zeros_like, results))


def _number(argument: Any) -> Any:
    is_symbol = isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool)
    return sizes.for_declarations(argument) if is_symbol else plain_scalar(argument)


def is_differentiated(tensors: Sequence[torch.Tensor]) -> bool:
    recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return recorded or any(map(tracing.has_tangent, tensors))


def apply(request: Request, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The results, as autograd and every transform expect them. No argument is written."""
    tensors = [each for each in arguments if isinstance(each, _Tensor)]
    if any(map(private.is_old_batched, tensors)):
        return _for_batched_gradients(request, arguments)
    if private.in_transform():
        return _through_transform(request, arguments)
    if is_differentiated(tensors):
        return list(_Transformed.apply(request, *arguments))
    return request.run(arguments)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(request: Request, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return tuple(request.run(arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        request, *arguments = inputs
        op, outputs = request.op, dict(zip(request.numbers, output, strict=True))
        for number, position in request.written.items():  # as if it had been written in place
            arguments[position] = outputs[number]
        tensors = [at for at, each in enumerate(arguments) if isinstance(each, _Tensor)]
        ctx.request, ctx.saved = request, op.saved_among(tensors)
        ctx.saved_outputs = [number for number in op.saved_outputs if number in outputs]
        ctx.plain = [None if at in tensors else each for at, each in enumerate(arguments)]
        ctx.shapes = {at: sizes.for_declarations(arguments[at].shape) for at in tensors}
        ctx.results = {
            number: (each.shape, each.dtype, each.device)
            for number, each in outputs.items()
            if number not in op.no_gradient
        }
        ctx.mark_non_differentiable(*[outputs[at] for at in outputs if at not in ctx.results])
        ctx.set_materialize_grads(False)
        for save in (ctx.save_for_backward, ctx.save_for_forward):
            save(*[arguments[at] for at in ctx.saved], *map(outputs.get, ctx.saved_outputs))

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        numbered = dict(zip(ctx.request.numbers, seeds, strict=True))
        return None, *_gradients(ctx, ctx.saved_tensors, ctx.needs_input_grad[1:], numbered)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        # PyTorch turns forward mode off here, which would make a jvp of this jvp zero.
        with private.forward_mode_enabled(True):
            saved = [forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors]
            return _tangents(ctx, saved, tangents)


class _AtLevel(private.SingleLevelFunction):  # type: ignore[misc]
    """`_Transformed` for the innermost `grad` or `jvp` alone.

    `forward` runs with both kinds of differentiation off, so is told the caller's modes, which
    hold for the outer levels too.
    """

    @staticmethod
    def forward(asked: tuple[Request, bool, bool], *arguments: Any) -> tuple[torch.Tensor, ...]:
        request, reverse, forward = asked
        level = (transform := private.innermost_transform()).level()
        inner = _on_tensors(lambda each: private.unwrap_for_grad(each, level), arguments)
        with (
            torch.set_grad_enabled(reverse),
            private.forward_mode_enabled(forward),
            transform.lower(),
        ):
            results = apply(request, inner)
        return tuple([private.wrap_for_grad(each, level) for each in results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _Transformed.setup_context(ctx, (inputs[0][0], *inputs[1:]), output)

    backward, jvp = staticmethod(_Transformed.backward), staticmethod(_Transformed.jvp)


def _through_transform(request: Request, given: Sequence[Any]) -> list[torch.Tensor]:
    """PyTorch can do this for any Function, but makes a class and walks trees at each call."""
    transform, arguments = private.innermost_transform(), _on_tensors(private.unwrap_if_dead, given)
    kind, level = transform.key().name, transform.level()
    if kind in ("Grad", "Jvp"):
        asked = request, torch.is_grad_enabled(), private.is_forward_mode_enabled()
        with private.single_level_functions():
            return list(_AtLevel.apply(asked, *_on_tensors(private.lifter(transform), arguments)))
    if kind != "Vmap":
        raise NotImplementedError(f"{request.op.name} does not work under {kind.lower()}")
    pairs = [
        private.unwrap_batched(each, level) if isinstance(each, _Tensor) else (each, None)
        for each in arguments
    ]
    inner, axes = zip(*pairs, strict=True)
    with transform.lower():
        if all([axis is None for axis in axes]):
            return apply(request, inner)
        results = _mapped(request, inner, axes)
    return [private.add_transformed_batch_dim(each, 0, level) for each in results]


def _on_tensors(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(each) if isinstance(each, _Tensor) else each for each in arguments]


def _zeros(ctx: Any, number: int) -> torch.Tensor:
    shape, dtype, device = ctx.results[number]
    return torch.zeros(shape, dtype=dtype, device=device)


def _gradients(
    ctx: Any, saved: Sequence[Any], needed: Sequence[bool], seeds: dict[int, Any]
) -> list[Any]:
    """`seeds` are by the positions of their outputs."""
    request: Request = ctx.request
    op, numbers, arguments = request.op, range(len(request.outputs)), [*ctx.plain]
    for position, tensor in zip(ctx.saved, saved, strict=False):
        arguments[position] = tensor
    outputs = dict(zip(ctx.saved_outputs, saved[len(ctx.saved) :], strict=True))
    if op.zeros_for_unused:
        seeds = seeds | {at: _zeros(ctx, at) for at in ctx.results if seeds.get(at) is None}
    known = tuple(arguments), request.options, tuple(needed), tuple(map(outputs.get, numbers))
    found = op.gradients(Backward(request.call, *known), op.with_gradient(map(seeds.get, numbers)))
    for position, gradient in enumerate(found):
        if gradient is not None:
            shape = sizes.for_declarations(gradient.shape)
            op.check_gradient(position, shape, ctx.shapes[position])
    return found


def _tangents(ctx: Any, saved: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
    """The gradient rule is linear in its seeds, so its own gradient carries tangents forward."""
    floats = [at for at, (_, dtype, _) in ctx.results.items() if _has_gradient(dtype)]
    needed = [each is not None and _has_gradient(each.dtype) for each in tangents]
    op, reached = ctx.request.op, []

    def pull_back(*seeds: torch.Tensor) -> list[torch.Tensor]:
        spread = dict(zip(floats, seeds, strict=True))
        found = []
        for at, gradient in enumerate(_gradients(ctx, saved, needed, spread)):
            if gradient is not None and not gradient.requires_grad:
                raise NotImplementedError(
                    f"{op.name}: forward mode needs a gradient rule that can be differentiated, "
                    f"but the gradient of {op.argument_name(at)} does not depend on those of the "
                    "results; return None for one that is zero"
                )
            if gradient is not None:
                reached.append(tangents[at])
                found.append(gradient.to(tangents[at].dtype))
        return [*found, seeds[0]]  # there must be one, and this one is given zeros

    pushed = [_zeros(ctx, at) for at in floats]
    if floats and any(needed):
        push = torch.func.vjp(pull_back, *pushed)[1]
        pushed = push([*reached, pushed[0]])
    return tuple(map(dict(zip(floats, pushed, strict=True)).get, ctx.request.numbers))


def _has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _mapped(request: Request, arguments: Sequence[Any], axes: Sequence[Any]) -> list[torch.Tensor]:
    """The results for all the examples, along axis 0."""
    op, options = request.op, request.options
    folded = batching.apply_rule(op, torch, FRONTEND, arguments, axes, options, request.call)
    if folded is not None:
        return as_list(folded)
    pairs = list(zip(arguments, axes, strict=True))
    size = next(each.shape[axis] for each, axis in pairs if axis is not None)
    if size == 0:
        empty = [each if axis is None else each.sum(axis).to(each.dtype) for each, axis in pairs]
        return [each.unsqueeze(0)[:0] for each in request.empty_results(empty)]
    columns = [[each] * size if axis is None else each.unbind(axis) for each, axis in pairs]
    results = [apply(request, example) for example in zip(*columns, strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _for_batched_gradients(request: Request, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """`is_grads_batched` and `vectorize` use an older vmap, whose levels must be probed."""
    for level in range(1, _OLD_VMAP_LEVELS):
        opened = [
            private.remove_batch_dim(each, level, 0, 0)
            if isinstance(each, _Tensor) and private.is_old_batched(each)
            else None
            for each in arguments
        ]
        axes = [0 if each is not None and each.shape[0] else None for each in opened]
        if 0 in axes:
            break
    else:
        raise ValueError(f"{request.op.name}: a batch of gradients must not be empty")
    inner = [a if axis is None else b for a, b, axis in zip(arguments, opened, axes, strict=True)]
    return [private.add_batch_dim(each, 0, level) for each in _mapped(request, inner, axes)]
