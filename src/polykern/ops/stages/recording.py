"""Writing a stage's formula as a Python function of elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from polykern.core.dtypes import DType, f64
from polykern.core.views import Scalar, View
from polykern.lang.formulas.elements import Element, held_as
from polykern.lang.formulas.graph import Formula, Step, computed_as
from polykern.lang.formulas.promotion import Kind, Standing
from polykern.ops.stages.passes import Operand
from polykern.ops.stages.stage import ROW_MAX, ROW_MEAN


def reduced(kind: str, value: Element, axes: Sequence[int]) -> Any:
    step = Step(kind, computed_as(value.dtype), (value.place,), tuple(axes))
    return Element(value.builder, value.builder.add(step), Kind(step.dtype))


sum_over = functools.partial(reduced, "sum")
mean_over = functools.partial(reduced, "mean")
variance_over = functools.partial(reduced, "variance")
row_mean = functools.partial(reduced, ROW_MEAN)
row_max = functools.partial(reduced, ROW_MAX)


def applied(formula: Formula, *inputs: Element) -> Any:
    """The first result of a formula that is already recorded, in the dtype of its first input."""
    builder, places = inputs[0].builder, list[int]()
    for step in formula.steps:
        if step.op == "input":
            places.append(held_as(inputs[step.detail], step.dtype))
        else:
            operands = tuple(places[at] for at in step.operands)
            places.append(builder.add(step._replace(operands=operands)))
    place = formula.results[0]
    return Element(builder, places[place], Kind(formula.steps[place].dtype)).to(inputs[0].dtype)


def kind_of(operand: Operand, real: DType) -> Kind | None:
    """For a function that computes in `real`, whatever the dtypes of its float arrays."""
    if operand is None:
        return None
    if isinstance(operand, View):
        return Kind(real if operand.dtype.is_float else operand.dtype)
    return Kind(operand.dtype if isinstance(operand, Scalar) else f64, Standing.NUMBER)
