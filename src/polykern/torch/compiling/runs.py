"""Calling a span: finding the program for its arguments, and standing in autograd as one node."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from typing import Any

import torch

from polykern.core.views import ALIGNMENT
from polykern.frontends.torch import private
from polykern.frontends.torch.eager.shortcuts import LOW_ADDRESS
from polykern.runtime import hooks
from polykern.torch.compiling import reports
from polykern.torch.compiling.examples import example_of
from polykern.torch.compiling.launching import require_memory
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.programs import Program

MOST_PROGRAMS = 128
_address_of = torch.Tensor.data_ptr


class Run:
    """Takes a span's inputs, and gives the results of its exits."""

    def __init__(self, span: Span) -> None:
        self.__name__ = "polykern_run"
        self._span = span
        is_tensor = [isinstance(example_of(node), torch.Tensor) for node in span.inputs]
        self._tensors = [at for at, found in enumerate(is_tensor) if found]
        self._numbers = [at for at, found in enumerate(is_tensor) if not found]
        self._gives_only_tensors = all(exit.dtype for exit in span.exits)
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._latest: tuple[Callable[..., bool], Any, Program] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if private.dual_level() >= 0:
            raise NotImplementedError(
                'torch.compile(backend="polykern") has no forward-mode derivatives; use the model '
                "without compiling it"
            )
        tensors = [arguments[at] for at in self._tensors] if self._numbers else list(arguments)
        addresses = list(map(_address_of, tensors))
        if min(addresses, default=LOW_ADDRESS) < LOW_ADDRESS:
            for tensor in tensors:
                require_memory(tensor)
        is_aligned = not functools.reduce(operator.or_, addresses, 0) % ALIGNMENT
        context = (
            torch.is_grad_enabled(),
            hooks.host_backend(),
            is_aligned or [address % ALIGNMENT for address in addresses],
            [repr(arguments[at]) for at in self._numbers],  # tells 1 from 1.0, and 0.0 from -0.0
        )
        latest = self._latest
        if latest and latest[1] == context and latest[0](*tensors):
            program = latest[2]
        elif unfit := _needing_copies(tensors):
            return self(*[each.clone() if id(each) in unfit else each for each in arguments])
        else:
            program = self._find(arguments, tensors, context)

        if hooks.active:
            reports.announce_lines(program.lines)
        if program.counters:
            torch.autograd.graph.increment_version([tensors[at] for at in program.counters])
        if any(program.differentiable):
            results = _record((program, addresses), *tensors)
        else:
            with torch.no_grad():
                results = program.forward(tensors, addresses)
        if self._gives_only_tensors:
            return results
        given = iter(results)
        return [next(given) if each is None else each for each in program.constants]

    def _find(self, arguments: Sequence[Any], tensors: list[Any], context: Any) -> Program:
        layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
        key = *context[:2], repr(context[2:]), *layouts
        program = self._programs.pop(key, None)
        if program is None:  # later sizes find most of their kernels loaded
            make = functools.partial(Program, preloads=not self._programs)
            program = copy_context().run(make, self._span, arguments)
        self._programs[key] = program
        if len(self._programs) > MOST_PROGRAMS:
            self._programs.popitem(last=False)
        guard = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._latest = guard.check, context, program
        return program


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
    def forward(ctx: Any, request: tuple[Program, list[int]], *tensors: torch.Tensor) -> Any:
        ctx.program, addresses = request
        differentiable = ctx.program.differentiable
        made = ctx.program.forward(list(tensors), addresses)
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
        return None, *ctx.program.backward(tensors)


# Function.apply would first look at each tensor for torch.func, which is refused in any case.
_record: Any = super(torch.autograd.Function, _Node).apply
