"""The loops that visit a formula's operands: as few axes as their strides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, boolean, u8
from polykern.core.views import Scalar, View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.op import Operand, Shape, memory_order

_SHORTEST_TRANSPOSED_SIDE = 16


class Summed(NamedTuple):
    """Along which of the last two axes an output is summed."""

    rows: bool
    columns: bool


@dataclass(frozen=True)
class Traversal:
    """Operands of one shape, (..., rows, columns), with the outputs last.

    Columns run the way the outputs lie in memory. Rows run along an axis that is summed, or else
    along the one on which a transposed input is dense.
    """

    formula: Formula
    operands: tuple[Operand, ...]
    shape: Shape

    @classmethod
    def of(
        cls, formula: Formula, inputs: Sequence[Operand], outputs: Sequence[View], shape: Shape
    ) -> Traversal:
        # Bytes load and transpose faster than bools, and the formula converts what it reads.
        read = [
            replace(x, dtype=u8) if isinstance(x, View) and x.dtype is boolean else x
            for x in inputs
        ]
        operands: list[Operand] = [
            *(x if at in formula.inputs else None for at, x in enumerate(read)),
            *outputs,
        ]
        views = {at: x.broadcast_to(shape) for at, x in enumerate(operands) if isinstance(x, View)}
        sizes, strides = merged_axes(
            list(views.values()), memory_order([*outputs, *views.values()], shape)
        )
        for (at, view), own in zip(views.items(), strides, strict=True):
            operands[at] = view.restride(sizes, own)
        numbers = [at for at, x in enumerate(inputs) if isinstance(x, Scalar | float)]
        return cls(formula.with_numbers(numbers), tuple(operands), sizes)._with_best_rows()

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.operands[-len(self.formula.results) :]

    @property
    def views(self) -> list[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def summed(self) -> tuple[Summed, ...]:
        return tuple(
            Summed(self.is_summed(out, -2), self.is_summed(out, -1)) for out in self.outputs
        )

    @property
    def has_sums(self) -> bool:
        return any(self.is_summed(out, a) for out in self.outputs for a in range(len(self.shape)))

    @property
    def transposed(self) -> tuple[int, ...]:
        """The positions of the inputs that are worth turning a tile at a time."""
        if min(self.shape[-2:]) < _SHORTEST_TRANSPOSED_SIDE or self.has_sums:
            return ()
        inputs = enumerate(self.operands[: -len(self.outputs)])
        return tuple(at for at, x in inputs if isinstance(x, View) and _lies_along(x, -2))

    @property
    def moving(self) -> list[int]:
        """The positions of the arrays that change along a row."""
        return [at for at, x in enumerate(self.operands) if isinstance(x, View) and x.strides[-1]]

    @property
    def streamed_dtypes(self) -> list[DType]:
        """Those of the arrays that move along the columns."""
        return [view.dtype for view in self.views if view.strides[-1]] or [self.outputs[0].dtype]

    def is_summed(self, output: View, axis: int) -> bool:
        return output.strides[axis] == 0 and self.shape[axis] > 1

    def pinned(self, aligned: int = 1) -> tuple[Operand, ...]:
        """The operands for a kernel, which is to know those that are constant along a row."""
        return tuple(
            (x.aligned(aligned) if x.strides[-1] else x.pin(strides=[-1]))
            if isinstance(x, View)
            else x
            for x in self.operands
        )

    def flattened(self) -> tuple[Traversal, tuple[int, ...]]:
        """As one row, and the positions of the arrays whose strides do not allow that."""
        dense, shape = View.dense("", u8, self.shape).strides, (1, self.size)
        operands, apart = list(self.operands), []
        for at, x in enumerate(self.operands):
            if isinstance(x, View):
                operands[at] = x.restride(shape, (0, int(x.strides == dense)))
                apart += [at] * (any(x.strides) and x.strides != dense)
        return Traversal(self.formula, tuple(operands), shape), tuple(apart)

    def permuted(self, axes: Sequence[int]) -> Traversal:
        operands = tuple(x.permute(*axes) if isinstance(x, View) else x for x in self.operands)
        return Traversal(self.formula, operands, tuple(self.shape[axis] for axis in axes))

    def _with_best_rows(self) -> Traversal:
        def merit(axis: int) -> tuple[int, ...]:
            sums = sum(self.is_summed(output, axis) for output in self.outputs)
            long = self.shape[axis] >= _SHORTEST_TRANSPOSED_SIDE
            turned = sum(_lies_along(view, axis) for view in self.views)
            return sums * long, sums, turned * long, self.shape[axis] * (sums > 0), axis

        *outer, columns = range(len(self.shape))
        rows = max(outer, key=merit)
        return self.permuted([*(axis for axis in outer if axis != rows), rows, columns])


def _lies_along(view: View, axis: int) -> bool:
    return view.strides[axis] == 1 and abs(view.strides[-1]) > 1


def merged_axes(views: Sequence[View], order: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """Two or more sizes, and each view's strides. Neighbours that every view allows are joined."""
    axes: list[tuple[int, list[int]]] = []
    for axis in order:
        size, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    axes = [(1, [0] * len(views))] * (2 - len(axes)) + axes
    return tuple(size for size, _ in axes), list(zip(*(own for _, own in axes), strict=True))
