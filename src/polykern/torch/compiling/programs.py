"""A span's forward and backward passes as listings. Their sizes may be on a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern.core.views import View
from polykern.torch.compiling import pools, values, variables
from polykern.torch.compiling.fusion import schedule
from polykern.torch.compiling.listings import Line, listing
from polykern.torch.compiling.lowering import Exit, Span, lower
from polykern.torch.compiling.snapshots import Snapshots
from polykern.torch.compiling.values import Input, Number, Value, Write, base_of
from polykern.torch.compiling.variables import Variable

Present = tuple[bool, ...]
"""Which of a program's results have been given a gradient."""


class Argument(NamedTuple):
    """What a program is told of a tensor."""

    layout: View
    requires_grad: bool


class BackwardPass(NamedTuple):
    seeds: list[Value | None]
    gradients: list[Value | None]
    lines: list[Line]


class Program:
    """`arguments` stand for tensors and numbers. The tensors are numbered among themselves."""

    def __init__(self, span: Span, arguments: Sequence[Any]) -> None:
        given = [_variable(each) if isinstance(each, Argument) else each for each in arguments]
        self._variables = [each for each in given if isinstance(each, Variable)]
        results, effects = lower(span, given)
        self.constants = tuple(None if isinstance(each, Variable) else each for each in results)
        """What it returns besides tensors, such as sizes, with None in the tensors' places."""

        owned = _Owner()
        exits = [pair for pair in zip(results, span.exits, strict=True) if pair[1].dtype]
        self._results: list[Variable] = [result for result, _ in exits]
        self.outputs = [owned(it.value, _leaving(it, exit), exit.is_part) for it, exit in exits]
        self.differentiable: Present = tuple(result.requires_grad for result in self._results)
        self.inputs = [each.value for each in self._variables]
        self.counters = [
            self.inputs.index(each.operands[1])
            for each in effects
            if isinstance(each, Write) and each.is_counted
        ]

        saves = any(self.differentiable)
        forward = schedule([*self.outputs, *effects], set(self.inputs), saves=saves)
        self._known = forward.stored
        self._passes: dict[Present, BackwardPass] = {}
        if saves:
            self._passes[self.differentiable] = self._differentiated(self.differentiable)
        differentiated = self._passes[self.differentiable].lines if saves else []
        pairs = zip(given, span.inputs, strict=True)
        nodes = {each.value: node for each, node in pairs if isinstance(each, Variable)}
        self._snapshots = snapshots = Snapshots(nodes, differentiated)
        known = {*self._known, *snapshots.copies}
        read = (each for line in snapshots.read_by(differentiated) for each in line.reads)
        saved = dict.fromkeys(it for it in read if it in known and not isinstance(it, Number))
        leaving = set(map(base_of, self.outputs))
        self.lines = listing(forward.after_copying(snapshots.copies), {*leaving, *saved})
        small = pools.small_results(self.lines, pools.MOST_SAVED_BYTES, leaving)
        self.homes = homes = pools.housed(each for each in small if each in saved)
        self.saved = list(dict.fromkeys(homes[it].pool if it in homes else it for it in saved))

    def backward(self, present: Present) -> BackwardPass:
        """An unused result gives no gradients, which is not the same to an optimiser as zeros.

        Fewer seeds never make a pass read more.
        """
        if present not in self._passes:
            self._passes[present] = self._differentiated(present)
        found = self._passes[present]
        return found._replace(lines=self._snapshots.read_by(found.lines))

    def _differentiated(self, present: Present) -> BackwardPass:
        seeds: list[Value | None] = [
            Input(values.dense(out.dtype, out.shape, out.layout.order)) if is_present else None
            for out, is_present in zip(self.outputs, present, strict=True)
        ]
        pairs = zip(self._results, seeds, strict=True)
        found = variables.gradients((result, seed) for result, seed in pairs if seed)
        owned = _Owner(self._known)
        gradients = [
            owned(found[each], values.dense(each.dtype, each.shape, each.value.layout.order))
            if each in found
            else None
            for each in self._variables
        ]
        targets = [each for each in gradients if each is not None]
        steps = schedule(targets, self._known)
        return BackwardPass(seeds, gradients, listing(steps, [base_of(each) for each in targets]))


class _Owner:
    """Gives each value that leaves a program memory of its own, in the layout that is due."""

    def __init__(self, others: set[Value] | None = None) -> None:
        self._taken, self._shared = set(others or ()), set[Value]()

    def __call__(self, value: Value, layout: View, is_part: bool = False) -> Value:
        """Parts that nothing will write may share their memory with each other."""
        base = base_of(value)
        is_free = base in self._shared or not (base in self._taken or isinstance(base, Input))
        is_alike = value.dtype is layout.dtype and value.layout.order == layout.order
        if is_part and is_free and is_alike and base.size > value.size:
            self._taken.add(base)
            self._shared.add(base)
            return value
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


def _variable(argument: Argument) -> Variable:
    variable = Variable(Input(argument.layout))
    variable.requires_grad = argument.requires_grad
    return variable


def _leaving(result: Variable, exit: Exit) -> View:
    assert exit.dtype is not None
    order = result.value.layout.order if exit.order is None else exit.order
    return values.dense(exit.dtype, result.shape, order)
