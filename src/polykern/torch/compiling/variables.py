"""Reverse-mode differentiation of lazy values. Gradients are lazy too, so they fuse as well."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, compute_dtype
from polykern.core.integers import typical
from polykern.core.views import View
from polykern.lang.formulas.derivatives import differentiate
from polykern.torch.compiling import pieces, values
from polykern.torch.compiling.values import ORIGIN, Order, Value

_serials = itertools.count()


class Part(NamedTuple):
    """A gradient that is zero outside one stretch of an axis."""

    axis: int
    start: int
    value: Value

    @property
    def stop(self) -> int:
        return self.start + self.value.shape[self.axis]


Pullback = Callable[[Value], Sequence[Value | Part | None]]


class Variable:
    """A tensor of the graph. `pullback` turns its gradient into one for each of its parents.

    A gradient has its variable's shape, and any float dtype and memory order.
    """

    def __init__(
        self,
        value: Value,
        parents: Sequence[Variable | None] = (),
        pullback: Pullback | None = None,
    ) -> None:
        self.value, self.parents, self.pullback = value, parents, pullback
        self.requires_grad = value.dtype.is_float and any(map(needs_gradient, parents))
        self.serial, self.origin = next(_serials), ORIGIN.get()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype


def needs_gradient(variable: Variable | None) -> bool:
    return variable is not None and variable.requires_grad


def gradients(seeds: Iterable[tuple[Variable, Value]]) -> dict[Variable, Value]:
    """The gradient of each variable without parents that the seeds reach."""
    terms: dict[Variable, list[Value | Part]] = defaultdict(list)
    for variable, seed in seeds:
        terms[variable].append(seed)
    found = {}
    for variable in _ancestors(terms):
        if variable not in terms:
            continue
        ORIGIN.set(variable.origin)
        total = _total(variable.value.layout, terms.pop(variable))
        if variable.pullback is None:
            found[variable] = total
            continue
        for parent, term in zip(variable.parents, variable.pullback(total), strict=True):
            if parent is not None and parent.requires_grad and term is not None:
                terms[parent].append(term)
    return found


def _ancestors(variables: Mapping[Variable, Any]) -> list[Variable]:
    """The latest first."""
    found, pending = set[Variable](), list(variables)
    while pending:
        if (variable := pending.pop()) not in found:
            found.add(variable)
            pending += [each for each in variable.parents if each and each.requires_grad]
    return sorted(found, key=lambda variable: -variable.serial)


def _total(like: View, terms: Sequence[Value | Part]) -> Value:
    whole = [term for term in terms if isinstance(term, Value)]
    rows: list[list[Part]] = []  # parts that lie side by side share one array
    for part in sorted((t for t in terms if isinstance(t, Part)), key=lambda part: part[:2]):
        if rows and rows[-1][-1].axis == part.axis and rows[-1][-1].stop <= part.start:
            rows[-1].append(part)
        else:
            rows.append([part])
    whole += [_padded(like, row) for row in rows]
    return functools.reduce(lambda a, b: _linear(2, operator.add, a, b, like=like), whole)


def _linear(count: int, function: Callable[..., Any], *operands: Any, like: View) -> Value:
    made = values.compute(function, *operands, like=like)
    made.linear = count
    return made


def _padded(like: View, parts: Sequence[Part]) -> Value:
    axis, row, reached = parts[0].axis, list[Value](), 0
    for start, part in [*((part.start, part) for part in parts), (like.shape[axis], None)]:
        if reached < start:
            row.append(values.filled(like.slice(axis, reached, start), 0.0))
        if part is not None:
            row.append(part.value)
            reached = part.stop
    return pieces.joined(row, axis, values.dense(like.dtype, like.shape, like.order))


def with_rank(x: Variable, rank: int) -> Variable:
    """With leading axes of size 1, as broadcasting adds them."""
    return with_axes(x, [*[None] * (rank - x.ndim), *range(x.ndim)])


def compute(function: Callable[..., Any], *operands: Variable | float, dtype: DType) -> Variable:
    """A function of the elements of tensors that broadcast together, and of numbers."""
    rank = max(each.ndim for each in operands if isinstance(each, Variable))
    parents = [with_rank(each, rank) if isinstance(each, Variable) else None for each in operands]
    given = [
        parent.value if parent else values.number(each)  # type: ignore[arg-type]
        for parent, each in zip(parents, operands, strict=True)
    ]
    formula, layout = values.recorded(function, given, dtype)

    def pull(gradient: Value, place: int) -> Value | None:
        parent = parents[place]
        if parent is None or not parent.requires_grad:
            return None
        slope = differentiate(formula, (len(given),), (place,))
        if len(slope.steps) > 1 or slope.inputs != (len(given),):
            like = parent.value.layout
            if parent.shape != layout.shape:
                like = replace(layout, dtype=compute_dtype(dtype, parent.dtype))
            stored = values.dense(like.dtype, like.shape, like.order)
            gradient = values.mapped(slope, [*given, gradient], stored)
            gradient.linear = int(len(given) in slope.inputs)
        return summed_to(gradient, parent.shape)

    result = values.mapped(formula, given, layout)
    return Variable(result, parents, lambda g: [pull(g, place) for place in range(len(given))])


def summed_to(gradient: Value, shape: tuple[int, ...]) -> Value:
    axes = [axis for axis, size in enumerate(shape) if size != gradient.shape[axis]]
    return pieces.summed(gradient, axes) if axes else gradient


def total(x: Variable, axes: Sequence[int], dtype: DType, *, mean: bool) -> Variable:
    """The sum or the mean, which keeps its axes."""
    share = 1 / math.prod(x.shape[axis] for axis in axes) if mean else 1.0
    found = (
        values.reduced("mean", x.value, axes, dtype)
        if mean
        else pieces.summed(x.value, axes, dtype)
    )
    return Variable(found, [x], lambda g: [_linear(1, operator.mul, share, g, like=x.value.layout)])


def stored_as(x: Variable, value: Value) -> Variable:
    """The same elements in another dtype or memory order."""
    return x if value is x.value else Variable(value, [x], lambda g: [g])


def arranged(x: Variable, order: Order | None, dtype: DType | None = None) -> Variable:
    return stored_as(x, values.arranged(x.value, order, dtype))


def with_axes(x: Variable, sources: Sequence[int | None]) -> Variable:
    back = [sources.index(axis) if axis in sources else None for axis in range(x.ndim)]
    moved = values.with_axes(x.value, sources)
    return x if moved is x.value else Variable(moved, [x], lambda g: [values.with_axes(g, back)])


def reshaped(x: Variable, shape: Sequence[int]) -> Variable:
    result = values.reshaped(x.value, shape)
    # In the result's order, a copy of the gradient lies as x does.
    return Variable(result, [x], lambda g: [values.reshaped(g, x.shape, result.layout.order)])


def sliced(x: Variable, axis: int, start: int, stop: int) -> Variable:
    window = pieces.sliced(x.value, axis, start, stop)
    return x if window is x.value else Variable(window, [x], lambda g: [Part(axis, start, g)])


def joined(parts: Sequence[Variable], axis: int, dtype: DType) -> Variable:
    leading = max((it.value for it in parts), key=lambda v: (v.has_chosen_order, typical(v.size)))
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = [edges[-1] if at == axis else size for at, size in enumerate(leading.shape)]
    layout = values.dense(dtype, shape, leading.layout.order)
    whole = pieces.joined([part.value for part in parts], axis, layout)
    whole.has_chosen_order = leading.has_chosen_order

    def pullback(g: Value) -> list[Value]:
        # The slices are all that reads g. It may be a norm's, which comes from two arrays.
        return [pieces.sliced(g, axis, *pair, most_arrays=2) for pair in itertools.pairwise(edges)]

    return Variable(whole, parts, pullback)


class Padded(Variable):
    """A layer that pads for itself can read `inner`, and then this is never stored."""

    def __init__(self, inner: Variable, pads: pieces.Pads, fill: float) -> None:
        def pullback(g: Value) -> list[Value]:
            for axis, (before, _) in enumerate(pads):
                g = pieces.sliced(g, axis, before, before + inner.shape[axis])
            return [g]

        super().__init__(inner.value, [inner], pullback)
        del self.value
        self.inner, self.pads, self.fill = inner, pads, fill

    @functools.cached_property
    def value(self) -> Value:  # type: ignore[override]
        """Made only if it is read, since it ties changing sizes to which borders are empty."""
        context = copy_context()
        context.run(ORIGIN.set, self.origin)
        return context.run(pieces.padded, self.inner.value, self.pads, self.fill)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n + sum(pad) for n, pad in zip(self.inner.shape, self.pads, strict=True))

    @property
    def dtype(self) -> DType:
        return self.inner.dtype


def expanded(x: Variable, shape: Sequence[int], order: Order | None = None) -> Variable:
    if tuple(shape) == x.shape:
        return x
    spread = values.copied(x.value, values.dense(x.dtype, shape, order))
    return Variable(spread, [x], lambda g: [summed_to(g, x.shape)])
