"""Calling a span: finding the program for its arguments, and standing in autograd as one node."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from polykern.core.views import ALIGNMENT
from polykern.frontends.torch import private
from polykern.frontends.torch.eager.shortcuts import LOW_ADDRESS
from polykern.runtime import hooks
from polykern.torch.compiling import reports
from polykern.torch.compiling.executables import Executable, Instance
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.sizes import Executables, Habits, Signature
from polykern.torch.compiling.tensors import require_memory

_MOST_KINDS = 32
_address_of = torch.Tensor.data_ptr


class Run:
    """Takes a span's inputs, and gives the results of its exits. `on_trust` is for its `Habits`."""

    def __init__(self, span: Span, on_trust: int | None = None) -> None:
        self.__name__, self._on_trust = "polykern_run", on_trust
        self._span, self._signature = span, Signature(span)
        self._gives_only_tensors = all(exit.dtype for exit in span.exits)
        self._kinds: OrderedDict[Hashable, Executables[Instance]] = OrderedDict()
        self._latest: tuple[Callable[..., bool], Any, Executables[Instance]] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if private.dual_level() >= 0:
            raise NotImplementedError(
                'torch.compile(backend="polykern") has no forward-mode derivatives; use the model '
                "without compiling it"
            )
        signature = self._signature
        tensors = [arguments[at] for at in signature.tensors] if signature.numbers else [*arguments]
        addresses = list(map(_address_of, tensors))
        if min(addresses, default=LOW_ADDRESS) < LOW_ADDRESS:
            for tensor in tensors:
                require_memory(tensor)
        is_aligned = not functools.reduce(operator.or_, addresses, 0) % ALIGNMENT
        sizes, numbers = signature.read(arguments)
        context = (
            torch.is_grad_enabled(),
            hooks.host_backend(),
            is_aligned or tuple([address % ALIGNMENT for address in addresses]),
            *numbers,
        )
        latest = self._latest
        if latest and latest[1] == context and latest[0](*tensors):
            executables = latest[2]
        elif unfit := _needing_copies(tensors):
            return self(*[each.clone() if id(each) in unfit else each for each in arguments])
        else:
            executables = self._of_kind(arguments, tensors, context)
        instance = executables.find(sizes)

        program = instance.program
        if hooks.active:
            reports.announce_lines(program.lines)
        if program.counters:
            torch.autograd.graph.increment_version([tensors[at] for at in program.counters])
        if any(program.differentiable):
            results = _record((instance, addresses), *tensors)
        else:
            with torch.no_grad():
                results = instance.forward(tensors, addresses)
        if self._gives_only_tensors:
            return results
        return self._span.exiting(results, instance.constants)

    def _of_kind(
        self, arguments: Sequence[Any], tensors: list[Any], context: Any
    ) -> Executables[Instance]:
        signature = self._signature
        shapes: list[Any] = [[*tensor.shape] for tensor in tensors]
        strides: list[Any] = [[*tensor.stride()] for tensor in tensors]
        for at in map(signature.tensors.index, signature.changing):
            shapes[at] = strides[at] = [None] * tensors[at].ndim
        kinds = [(it.dtype, it.device, it.requires_grad) for it in tensors]
        key = context, *kinds, *map(tuple, shapes + strides)
        found = self._kinds.pop(key, None) or Executables(
            self._span, signature, arguments, Executable, Habits(self._on_trust)
        )
        self._kinds[key] = found
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
        guard = private.TensorGuards(
            *tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides
        )
        self._latest = guard.check, context, found
        return found


def _needing_copies(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The ids of those whose memory does not hold their values, or that autograd would not save."""
    records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    saves = records and any(tensor.requires_grad for tensor in tensors)
    return {
        id(tensor)
        for tensor in tensors
        if tensor.is_neg() or private.is_zero_tensor(tensor) or (saves and tensor.is_inference())
    }


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[Instance, list[int]], *tensors: torch.Tensor) -> Any:
        ctx.instance, addresses = request
        differentiable = ctx.instance.program.differentiable
        made = ctx.instance.forward(list(tensors), addresses)
        results = made[: len(differentiable)]
        ctx.save_for_backward(*made[len(differentiable) :])
        ctx.set_materialize_grads(False)
        if not all(differentiable):
            pairs = zip(results, differentiable, strict=True)
            ctx.mark_non_differentiable(*[result for result, has in pairs if not has])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                'torch.compile(backend="polykern") has no second derivatives, so its backward pass '
                "cannot take create_graph=True; use the model without compiling it"
            )
        tensors = [*ctx.saved_tensors, *gradients]
        ctx.maybe_clear_saved_tensors()
        return None, *ctx.instance.backward(tensors)


# Function.apply would first look at each tensor for torch.func, which is refused in any case.
_record: Any = super(torch.autograd.Function, _Node).apply
