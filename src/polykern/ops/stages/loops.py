"""The loops of a pass: as few axes as its arrays allow, ending in rows and columns.

Vectors run along the columns, which follow memory. A kernel's inner loop goes either down the
rows or along the columns, and whatever is the same all the way is computed before it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import common_factor, typical
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.access import read
from polykern.ops.elementwise.op import memory_order
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.stages.passes import Pass, Shape, kept_shape, only_read

ROWS, COLUMNS = -2, -1


class Body(NamedTuple):
    """A pass's formula, split around the inner loop. This is a compile-time value."""

    before: Formula
    inside: Formula
    periodic: tuple[int, ...]
    """The inputs that are shorter than a row, and repeat along it."""

    def hoist(self, inputs: Sequence[Any], row: kl.Index, span: kl.Span) -> dict[int, kl.Value]:
        loaded = {
            at: (_read_periodic if at in self.periodic else read)(inputs[at], row, span)
            for at in self.before.inputs
        }
        return {-1 - number: value for number, value in enumerate(self.before.evaluate(loaded))}

    def load(
        self, inputs: Sequence[Any], row: kl.Index, span: kl.Span, mask: kl.Condition = True
    ) -> dict[int, kl.Value]:
        return {at: read(inputs[at], row, span, mask) for at in self.inside.inputs if at >= 0}

    def run(
        self, known: dict[int, kl.Value], stored: Sequence[kl.Out], row: kl.Index, span: kl.Span
    ) -> list[kl.Value]:
        """Store the results for one vector, and give the values to accumulate."""
        results = self.inside.evaluate(known)
        for output, result in zip(stored, results, strict=False):
            output.store(row, span, result.to(output.dtype))
        return results[len(stored) :]


def _read_periodic(array: kl.Array, row: kl.Index, span: kl.Span) -> kl.Value:
    period = array.shape[-1]
    places = [kl.divmod(span.start, period)[1]]
    for _ in range(span.lanes - 1):
        places.append(kl.where(places[-1] + 1 == period, 0, places[-1] + 1))
    return array.load(row, kl.vector(places))


@functools.lru_cache(maxsize=4096)
def _split(formula: Formula, varying: tuple[int, ...], rough: bool) -> tuple[Formula, Formula]:
    before, inside = formula.hoisted(varying)
    return before, inside.approximated if rough else inside


@dataclass(frozen=True)
class Loops:
    """A pass whose arrays all have the axes of `shape`."""

    work: Pass
    inputs: tuple[Any, ...]
    stored: tuple[View, ...]
    finish_inputs: tuple[Any, ...]
    finished: tuple[View, ...]
    shape: Shape
    reduced: tuple[bool, ...]
    order: tuple[int, ...]
    """In which the loops visit the axes of the pass."""
    fold: int = 1
    """How many of the arrays' rows make one row of `shape`."""

    @classmethod
    def of(cls, work: Pass) -> Loops:
        reduction = work.reduction
        formulas = (reduction.finish, reduction.once) if reduction else ()
        inputs = [
            replace(x, dtype=kl.u8) if isinstance(x, View) and x.dtype is kl.boolean else x
            for x in only_read(work.operands, work.body)
        ]
        late = tuple(only_read(work.operands, *formulas))
        order = memory_order([*work.stored, *_views(inputs)], work.shape)
        loops = cls(work, tuple(inputs), work.stored, late, work.finished, work.shape, (), order)
        # An array of the kept axes stops a reduced axis from joining a kept one.
        marker = View.dense("", kl.u8, kept_shape(work.shape, work.axes), order)
        views = [*_views([*inputs, *work.stored, *late, *work.finished]), marker]
        shape, strides = merged_axes([view.broadcast_to(work.shape) for view in views], order)
        each = iter(strides)
        loops = loops._with(lambda view: view.restride(shape, next(each)))
        reduced = [step == 0 and size > 1 for step, size in zip(next(each), shape, strict=True)]
        first = int(shape[0] == 1)
        return replace(loops, shape=shape, reduced=tuple(reduced))._taking(range(first, len(shape)))

    @property
    def views(self) -> list[View]:
        """The arrays that the loops read or write."""
        return _views([*self.inputs, *self.stored])

    @property
    def streamed(self) -> list[View]:
        """Those that move along both rows and columns, or failing that along the columns."""
        moving = [view for view in self.views if view.strides[COLUMNS]]
        return [view for view in moving if view.strides[ROWS]] or moving

    @property
    def has_planes(self) -> bool:
        """Whether an input holds one value for each run of columns, as a channel's does in NCHW."""
        return any(any(view.strides) and not view.strides[COLUMNS] for view in self.views)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outer(self) -> Shape:
        return self.shape[:ROWS]

    def best_rows(self, reduced: bool | None = None) -> int | None:
        """Of the axes before the columns that are reduced, or kept, or either, the one to loop on.

        That is the longest, with a preference for one along which fewer inputs change.
        """

        def merit(axis: int) -> tuple[Any, ...]:
            moving = sum(view.strides[axis] != 0 for view in self.views)
            return (size := typical(self.shape[axis])) >= 8, -moving, size

        axes = [a for a, flag in enumerate(self.reduced[:COLUMNS]) if reduced in (None, flag)]
        return max(axes, key=merit, default=None)

    def with_rows(self, axis: int | None) -> Loops:
        """None gives one row."""
        *outer, columns = range(len(self.shape))
        return self._taking([*(other for other in outer if other != axis), axis, columns])

    def folded(self, lanes: int) -> Loops:
        """With several rows as one, where they follow each other and would cut vectors short."""
        rows, columns = self.shape[ROWS:]
        fold = common_factor(lanes // common_factor(lanes, columns), rows)
        allowed = (columns, 1), (0, 1), (0, 0)
        if fold == 1 or self.reduced[COLUMNS]:
            return self
        if not all(view.strides[ROWS:] in allowed for view in self.views):
            return self
        shape = (*self.outer, rows // fold, columns * fold)

        def joined(x: Any) -> Any:
            if not isinstance(x, View) or not x.strides[ROWS]:
                return x
            return x.restride(shape, (*x.strides[:ROWS], shape[COLUMNS], 1))

        inputs, stored = tuple(map(joined, self.inputs)), tuple(map(joined, self.stored))
        return replace(self, inputs=inputs, stored=stored, shape=shape, fold=fold)

    def backwards(self) -> Loops:
        """With the last row first."""

        def flipped(x: Any) -> Any:
            if not isinstance(x, View) or not x.strides[ROWS]:
                return x
            *outer, step, along = x.strides
            return x.restride(x.shape, (*outer, -step, along), (x.shape[ROWS] - 1) * step)

        inputs, stored = tuple(map(flipped, self.inputs)), tuple(map(flipped, self.stored))
        return replace(self, inputs=inputs, stored=stored)

    def body(self, inner: int) -> Body:
        """For a loop on ROWS or on COLUMNS."""
        views = {at: x for at, x in enumerate(self.inputs) if isinstance(x, View)}
        varying = tuple(at for at, view in views.items() if view.strides[inner])
        periodic = [at for at, view in views.items() if view.strides[ROWS:] == (0, 1)]
        formulas = _split(self.work.body, varying, self.work.approximate)
        return Body(*formulas, tuple(periodic) if self.fold > 1 else ())

    def _with(self, change: Callable[[View], View]) -> Loops:
        inputs, stored, finish_inputs, finished = (
            tuple([change(x) if isinstance(x, View) else x for x in group])
            for group in (self.inputs, self.stored, self.finish_inputs, self.finished)
        )
        arrays = inputs, stored, finish_inputs, finished
        return Loops(self.work, *arrays, self.shape, self.reduced, self.order)

    def _taking(self, axes: Sequence[int | None]) -> Loops:
        if list(axes) == list(range(len(self.shape))):
            return self
        shape, reduced = picked(self.shape, axes, 1), picked(self.reduced, axes, False)
        loops = self._with(lambda view: view.restride(shape, picked(view.strides, axes, 0)))
        return replace(loops, shape=shape, reduced=reduced)


def picked(values: Sequence[Any], axes: Sequence[int | None], new: Any) -> tuple[Any, ...]:
    return tuple([new if axis is None else values[axis] for axis in axes])


def _views(operands: Sequence[Any]) -> list[View]:
    return [operand for operand in operands if isinstance(operand, View)]


def pinned(operands: Sequence[Any], aligned: int = 1) -> tuple[Any, ...]:
    """For a kernel, which is to know the arrays that are constant along the columns."""
    return tuple(
        (x.aligned(aligned) if x.strides[-1] else x.pin(strides=[-1])) if isinstance(x, View) else x
        for x in operands
    )
