"""A call that is traced or transformed: what it will return, and running it below autograd."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from polykern.core.views import View
from polykern.frontends.torch import FRONTEND, sizes, tracing
from polykern.frontends.torch.graphs import stored
from polykern.runtime.keys import split_options
from polykern.runtime.operators import Operator
from polykern.runtime.preparing import outputs_of, written_by
from polykern.runtime.procedures import Procedure


class Request:
    """A declared call. It holds no tensors, so it also serves those that a transform unwraps."""

    def __init__(self, op: Operator, arguments: Sequence[Any], options: dict[str, Any]) -> None:
        self.op, self.options = op, options
        with tracing.unseen_by_jit():
            self.call = _declare(op, arguments, options)
        self.outputs = outputs_of(self.call)
        self.numbers = [number for number, view in enumerate(self.outputs) if view is not None] or [
            0
        ]
        """For each of a node's results, its position among the outputs."""
        self.written = written_by(op, self.call, len(arguments))
        """For each output that is an argument, that argument's position."""

    def arranged(self, results: Sequence[torch.Tensor]) -> Any:
        """The operator's own return value, from the list that a graph node gives."""
        if isinstance(self.call.outputs, View):
            return results[0]
        given = iter(results)
        return tuple(view and next(given) for view in self.outputs) if self.outputs else None

    def run(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The results, with no regard to gradients. No argument is written."""
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if tracing.is_recording() or any(map(tracing.has_no_data, tensors)):
            return self.record(arguments)
        if tracing.is_traced(*tensors):
            raise TypeError(f"{self.op.name}: a tensor has escaped from its torch.func transform")
        return as_list(run_on_data(self.op, arguments, self.options, [*self.written.values()]))

    def record(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """Call the PyTorch operator, which whatever is tracing then sees."""
        portable = tracing.is_saving() or torch.compiler.is_exporting()
        # Inductor's cache is keyed on the graph's code, which does not show what a node returns.
        digest = None if portable else hashlib.sha256(repr(self.outputs).encode()).hexdigest()[:12]
        node = stored.Writer(portable=portable).node_arguments(
            self.op, arguments, self.options, written=[*self.written.values()], results=digest
        )
        target = torch.ops.polykern.call
        if isinstance(self.op, Procedure) and self.call.waits:
            target = torch.ops.polykern.call_and_wait
        elif self.op.follows_layout and not portable:
            target = torch.ops.polykern.call_in_any_layout
        results: list[torch.Tensor] = target.default(*node)
        return results

    def empty_results(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        like = next(each for each in arguments if isinstance(each, torch.Tensor))
        if not self.outputs:
            return [torch.empty((), dtype=torch.bool, device="cpu")]
        return [
            torch.empty_like(arguments[self.written[number]])
            if number in self.written
            else self._empty(view, like)
            for number, view in enumerate(self.outputs)
            if view is not None
        ]

    def _empty(self, view: View, like: torch.Tensor) -> torch.Tensor:
        if isinstance(self.op, Procedure) and (axis := self.call.unknown_axis) is not None:
            if type(like) is torch.Tensor:
                raise ValueError(
                    f"{self.op.name}: the result's size depends on data, and meta tensors have none"
                )
            shape = list(view.shape)
            shape[axis] = sizes.wrapped(torch.library.get_ctx().new_dynamic_size())
            view = View.dense(view.buffer, view.dtype, shape, view.order)
        shape, strides, dtype = FRONTEND.recipe(view)
        return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def request_for(op: Operator, arguments: Sequence[Any], options: dict[str, Any]) -> Request:
    """Under an eager transform, a call of a built-in operator is declared only once."""
    key = None
    if op.is_built_in and not isinstance(op, Procedure) and not tracing.is_recording():
        key = _key(arguments, options)
    if key is None or (request := op.calls.get(key)) is None:
        declared = {name: sizes.for_declarations(value) for name, value in options.items()}
        request = Request(op, arguments, declared)
        if key is not None:
            op.calls.keep(key, request, options.values())
    return cast(Request, request)


def _key(arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    kinds, numbers = split_options(options)
    for each in arguments:
        if not isinstance(each, torch.Tensor):
            kinds.append(type(each))
        elif each.layout is not torch.strided or each.is_nested:
            return None
        else:
            kinds += each.shape, each.stride(), each.dtype, each.device
    try:
        hash(key := (Request, tuple(kinds), tuple(numbers)))
    except TypeError:  # a list among the options, or a symbolic size
        return None
    return key


def run_on_data(
    op: Operator, arguments: Sequence[Any], options: dict[str, Any], written: Sequence[int]
) -> Any:
    if written:
        arguments = [a.clone() if at in written else a for at, a in enumerate(arguments)]
    if isinstance(op, Procedure):
        return op(*arguments, **options)
    return FRONTEND.call(op, tuple(arguments), options)


def as_list(results: Any) -> list[torch.Tensor]:
    """As a graph node gives them. A check, which has none, gives True."""
    if isinstance(results, torch.Tensor):
        return [results]
    if results is None:
        return [torch.ones((), dtype=torch.bool, device="cpu")]
    return [each for each in results if each is not None]


def _declare(op: Operator, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    if not isinstance(op, Procedure):  # whose host work may read arrays from anywhere
        named = {op.argument_name(at): a for at, a in enumerate(arguments) if FRONTEND.owns(a)}
        FRONTEND.common_device(op, named)
    plain = [0 if isinstance(each, torch.SymInt) else each for each in arguments]
    described = tuple(FRONTEND.describe(op, plain))
    try:
        return op.declare(*described, **options)
    except (TypeError, ValueError, AttributeError):
        if not sizes.is_symbolic((described, tuple(options.values()))):
            raise
        # Either it needs true integers, or the call is wrong and they make a clearer message.
        return op.declare(*_fixed(described), **{k: _fixed(v) for k, v in options.items()})


def _fixed(value: Any) -> Any:
    if isinstance(value, View):
        return replace(value, shape=_fixed(value.shape), strides=_fixed(value.strides))
    if type(value) is tuple:
        return tuple(map(_fixed, value))
    return int(value) if isinstance(value, torch.SymInt) and value.node.has_hint() else value
