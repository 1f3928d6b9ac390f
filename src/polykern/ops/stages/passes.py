"""A stage bound to arrays, and the single pass over memory that a kernel makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polykern.core.views import Scalar, View
from polykern.lang.formulas.graph import Formula
from polykern.ops.stages.stage import ROW_STEPS, Reduction, Stage

Operand = View | Scalar | float | None
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Application:
    """A checked call. Every view has the rank of `shape`."""

    outputs: tuple[View, ...]
    stage: Stage
    operands: tuple[Operand, ...]
    shape: Shape


@dataclass(frozen=True)
class Pass:
    """The part of an application in which no result is in the way of a read."""

    body: Formula
    """Gives a value for each array in `stored`, and then one for each of the reduction's totals."""
    operands: tuple[Operand, ...]
    stored: tuple[View, ...]
    shape: Shape
    approximate: bool = False
    reduction: Reduction | None = None
    axes: tuple[int, ...] = ()
    finished: tuple[View, ...] = ()
    """For the results of the reduction's `finish`, and then those of its `once`."""

    @property
    def row_axes(self) -> tuple[int, ...]:
        """Those that the body takes means or maxima along, if it does."""
        return next((step.detail for step in self.body.steps if step.op in ROW_STEPS), ())


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def only_read(operands: Sequence[Operand], *formulas: Formula | None) -> list[Any]:
    """With None for the operands that none of the formulas reads."""
    read = {at for formula in formulas if formula for at in formula.inputs}
    return [operand if at in read else None for at, operand in enumerate(operands)]
