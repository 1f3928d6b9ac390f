"""A run of nodes for one set of sizes and layouts: its forward and its backward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.core.dtypes import as_dtype
from polykern.core.views import ALIGNMENT, View
from polykern.frontends.torch.eager.shortcuts import LOW_ADDRESS
from polykern.torch.compiling import pools, values, variables
from polykern.torch.compiling.fusion import schedule
from polykern.torch.compiling.launching import Launcher, laid_out, preload_lines
from polykern.torch.compiling.listings import Line, listing
from polykern.torch.compiling.lowering import Exit, Span, lower
from polykern.torch.compiling.values import Input, Number, Value, Write, base_of
from polykern.torch.compiling.variables import Variable


class Program:
    """`arguments` are tensors and numbers. The tensors are numbered among themselves."""

    def __init__(
        self,
        span: Span,
        arguments: Sequence[Any],
        launcher: Callable[..., Launcher] = Launcher,
        *,
        preloads: bool = False,
    ) -> None:
        self._device = span.device
        given = [_variable(each) if isinstance(each, torch.Tensor) else each for each in arguments]
        self._inputs = [each for each in given if isinstance(each, Variable)]
        results, effects = lower(span, given)
        self.constants = [None if isinstance(each, Variable) else each for each in results]
        """What it returns besides tensors, such as sizes, with None in the tensors' places."""

        owned = _Owner()
        exits = [pair for pair in zip(results, span.exits, strict=True) if pair[1].dtype]
        self._results: list[Variable] = [result for result, _ in exits]
        self._outputs = [owned(result.value, _leaving(result, exit)) for result, exit in exits]
        self.differentiable = [result.requires_grad for result in self._results]
        inputs = [each.value for each in self._inputs]
        self.counters = [
            inputs.index(each.operands[1])
            for each in effects
            if isinstance(each, Write) and each.is_counted
        ]

        forward = schedule([*self._outputs, *effects], set(inputs), saves=any(self.differentiable))
        self._known = forward.stored
        self._passes: dict[tuple[bool, ...], _BackwardPass] = {}
        differentiated = self._pass(self.differentiable).lines if any(self.differentiable) else []
        read = (each for line in differentiated for each in line.reads if each in self._known)
        saved = dict.fromkeys(each for each in read if not isinstance(each, Number))
        leaving = set(map(base_of, self._outputs))
        self.lines = listing(forward, {*leaving, *saved})
        small = pools.small_results(self.lines, pools.MOST_SAVED_BYTES, leaving)
        self._homes = homes = pools.housed(each for each in small if each in saved)
        self.saved = list(dict.fromkeys(homes[it].pool if it in homes else it for it in saved))
        if preloads:
            preload_lines([*self.lines, *differentiated], self._device)
        self.forward = launcher(self.lines, inputs, self._outputs, self.saved, self._device, homes)
        self._saved_strides = [layout.strides for layout in self.forward.kept_layouts]

    def backward(self, tensors: list[Any]) -> list[torch.Tensor | None]:
        """Takes the saved tensors, then a gradient or None for each result. Empties the list."""
        count = len(self.saved)
        backward = self._pass([each is not None for each in tensors[count:]])
        addresses = [0] * len(tensors)
        for at, strides in enumerate(self._saved_strides):
            address = addresses[at] = tensors[at].data_ptr()
            # Hooks on saved tensors may give them back in another layout.
            if address < LOW_ADDRESS or address % ALIGNMENT or tensors[at].stride() != strides:
                tensors[at] = laid_out(tensors[at], self.forward.kept_layouts[at])
                addresses[at] = tensors[at].data_ptr()
        for at, seed in enumerate(backward.seeds, count):
            if seed is not None:  # an embedding's gradient may be sparse
                tensors[at] = laid_out(tensors[at].to_dense(), seed.layout)
                addresses[at] = tensors[at].data_ptr()
        return backward.launcher(tensors, addresses)

    def _pass(self, present: Sequence[bool]) -> _BackwardPass:
        """An unused result gives no gradients, which is not the same to an optimiser as zeros."""
        key = tuple(a and b for a, b in zip(present, self.differentiable, strict=True))
        if key not in self._passes:
            self._passes[key] = _BackwardPass(self, key)
        return self._passes[key]


class _BackwardPass:
    """Its kernels are prepared at its first use. Fewer seeds never make it read more."""

    def __init__(self, program: Program, present: Sequence[bool]) -> None:
        self._program = program
        self.seeds = [
            Input(values.dense(out.dtype, out.shape, out.layout.order)) if is_present else None
            for out, is_present in zip(program._outputs, present, strict=True)
        ]
        pairs = zip(program._results, self.seeds, strict=True)
        found = variables.gradients((result, seed) for result, seed in pairs if seed)
        owned = _Owner(program._known)
        self._gradients = [
            owned(found[each], values.dense(each.dtype, each.shape, each.value.layout.order))
            if each in found
            else None
            for each in program._inputs
        ]
        targets = [each for each in self._gradients if each is not None]
        steps = schedule(targets, program._known)
        self.lines: list[Line] = listing(steps, [base_of(each) for each in targets])

    @functools.cached_property
    def launcher(self) -> Launcher:
        program = self._program
        inputs = [*program.saved, *self.seeds]
        return Launcher(self.lines, inputs, self._gradients, [], program._device, program._homes)


class _Owner:
    """Gives each value that leaves a program memory of its own, in the layout that is due."""

    def __init__(self, others: set[Value] | None = None) -> None:
        self._taken = set(others or ())

    def __call__(self, value: Value, layout: View) -> Value:
        base = base_of(value)
        is_whole = base.size == value.size and value.dtype is layout.dtype
        is_own = base not in self._taken and not isinstance(base, Input)
        if not (is_whole and is_own and values.same_places(value.layout, layout)):
            copy = values.copied(value, layout)
            # Its turn is right after the original's, so that it can join the same stage.
            copy.turn, copy.origin = (*value.turn, *copy.turn), value.origin
            value = base = copy
        self._taken.add(base)
        if value.layout.strides == layout.strides:
            return value
        return values.Window(layout, (value,))


def _variable(tensor: torch.Tensor) -> Variable:
    alignment = math.gcd(tensor.data_ptr(), ALIGNMENT)
    layout = View("", as_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride(), 0, alignment)
    variable = Variable(Input(layout))
    variable.requires_grad = tensor.requires_grad and torch.is_grad_enabled()
    return variable


def _leaving(result: Variable, exit: Exit) -> View:
    assert exit.dtype is not None
    order = result.value.layout.order if exit.order is None else exit.order
    return values.dense(exit.dtype, result.shape, order)
