"""The gradient of a norm's backward pass.

That pass is written again as elementwise calls that sum, and walked back. They have gradients of
their own, so this serves every order.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from polykern.core.dtypes import DType
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.ops.elementwise.op import evaluate
from polykern.ops.normalization import formulas
from polykern.ops.normalization.forms import Norm, Terms
from polykern.ops.normalization.formulas import deviation, inverse, pull, times
from polykern.ops.stages.passes import Shape
from polykern.ops.stages.recording import kind_of
from polykern.runtime.operators import Backward

_NAMES = (*Terms._fields, "share", "slope", "offset")
_DIFFERENTIATED = "dy", "x", "weight", "bias", "residual"


class _Tape:
    """Named values, each of which has the axes of the norm's form."""

    def __init__(self, call: Norm, arrays: Terms) -> None:
        self.call = call
        self.values: dict[str, Any] = dict.fromkeys(_NAMES) | {"eps": arrays.eps}
        self.kinds: dict[str, Kind | None] = dict.fromkeys(_NAMES)
        self.shapes: dict[str, Shape] = {}
        self.steps: list[tuple[Formula, Sequence[str]]] = []
        for name, view, array in zip(Terms._fields, call.terms, arrays, strict=True):
            self.kinds[name] = kind_of(view, call.real)
            if name != "eps" and view is not None:
                self.values[name], self.shapes[name] = array.reshape(view.shape), view.shape
        self.values["share"] = 1 / max(call.form.count, 1)
        self.kinds["share"] = kind_of(1.0, call.real)

    def record(self, function: Callable[..., Sequence[Any]], names: Sequence[str]) -> Formula:
        """`function(terms, share, slope, offset)` gives the values of these names."""
        many = len(Terms._fields)

        def call(elements: list[Any]) -> Sequence[Any]:
            return function(Terms(*elements[:many]), *elements[many:])[: len(names)]

        self.steps.append((record_function(call, [*self.kinds.values()], function).formula, names))
        return self.steps[-1][0]

    def reduce(self, function: Callable[..., Sequence[Any]], *names: str) -> None:
        """Sum its results over the elements that share statistics."""
        formula, kept = self.record(function, names), self.call.form.only(self.call.form.kept)
        found = self._evaluate(formula, (), [kept] * len(names))
        for name, value in zip(names, found, strict=True):
            self.values[name], self.kinds[name] = value, Kind(self.call.real)
            self.shapes[name] = kept

    def pull_back(self, seeds: dict[str, Any], wanted: set[str]) -> dict[str, list[Any]]:
        """For each name, the terms of its gradient."""
        pending = collections.defaultdict(list, {name: [seed] for name, seed in seeds.items()})
        for formula, names in reversed(self.steps):
            given = [self.total(pending[name], self.shapes[name]) for name in names]
            read = tuple(at for at in formula.inputs if _NAMES[at] in wanted)
            if not read or all(seed is None for seed in given):
                continue
            places = enumerate(given, len(_NAMES))
            seeded = tuple(None if seed is None else at for at, seed in places)
            shapes = [self.shapes[_NAMES[at]] for at in read]
            parts = self._evaluate(differentiate(formula, seeded, read), given, shapes)
            for at, part in zip(read, parts, strict=True):
                pending[_NAMES[at]].append(part)
        return pending

    def total(self, terms: Sequence[Any], shape: Shape, dtype: DType | None = None) -> Any:
        if not terms or (len(terms) == 1 and dtype is None):
            return terms[0] if terms else None
        add = functools.partial(functools.reduce, operator.add)
        formula = record_function(add, [Kind(self.call.real)] * len(terms), add).formula
        results, order = ((dtype or self.call.real, shape),), self.call.terms.x.order
        return evaluate(*terms, formula=formula, results=results, shape=shape, order=order)[0]

    def _evaluate(self, formula: Formula, seeds: Sequence[Any], shapes: Sequence[Shape]) -> Any:
        call, operands = self.call, enumerate([*self.values.values(), *seeds])
        return evaluate(
            *(operand if at in formula.inputs else None for at, operand in operands),
            formula=formula,
            results=tuple((call.real, shape) for shape in shapes),
            shape=call.form.shape,
            order=call.terms.x.order,
        )


def second_order(context: Backward, *seeds: Any) -> tuple[Any, ...]:
    """The gradients of (dy, x, weight, bias, residual), from those of the four results."""
    call: Norm = context.call
    form, activation = call.form, call.activation
    dy, *rest = (*context.arguments, None, None)[:8]
    tape = _Tape(call, Terms(*rest, dy=dy))  # type: ignore[misc]
    wanted = {name for name, need in zip(_DIFFERENTIATED, context.needed, strict=False) if need}

    def constants(terms: Terms, share: Any, *_: Any) -> list[Any]:
        weighted = times(pull(terms, activation), terms.weight)
        return formulas.slope_and_offset(terms, weighted * deviation(terms), weighted, share)

    def gradients(terms: Terms, share: Any, slope: Any, offset: Any) -> list[Any]:
        g = pull(terms, activation)
        dx = formulas.input_gradient(terms, g, slope, offset)
        return [dx, g * deviation(terms) * inverse(terms), g, g]

    if not form.frozen:  # saved statistics would not carry their dependence on x
        wanted |= {"mean", "variance", "slope", "offset"}
        if form.centred:
            tape.reduce(lambda terms, share, *_: [terms.x * share], "mean")
        tape.reduce(lambda terms, share, *_: [deviation(terms) ** 2 * share], "variance")
        tape.reduce(constants, *("slope", "offset")[: 1 + form.centred])
    names, given = [f"d{name}" for name in _DIFFERENTIATED[1:]], {}
    tape.record(gradients, names)
    for name, view, seed in zip(names, call.gradients or (), seeds, strict=False):
        tape.shapes[name] = view.shape if view else ()
        if view is not None and seed is not None:
            given[name] = seed.reshape(view.shape)

    parts, found = tape.pull_back(given, wanted), []
    for name, array in zip(_DIFFERENTIATED, context.arguments, strict=False):
        view = getattr(call.terms, name)
        total = view and tape.total(parts[name], view.shape, view.dtype)
        found.append(None if total is None else total.reshape(array.shape))
    return tuple(found)
