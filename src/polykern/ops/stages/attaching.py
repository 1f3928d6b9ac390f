"""Stages as the options of a convolution, depthwise or dense.

In each stage's formula, input 0 is the value that the stage is attached to, and input i is
`operands[i - 1]`. Operands are numbers, or arrays of x's rank whose axes are whole or of size 1.
Axes are (batch, channels, *size), in any memory order.

A stage before the loads has one result, of which the padding is zeros. A kernel need not round it.
A stage after the totals sees them unrounded, with the bias. What it computes from one of its own
stored results may see that result rounded.
"""

from __future__ import annotations

from dataclasses import replace

from polykern.core.views import Scalar, View
from polykern.ops.stages.op import apply
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Stage

Operands = tuple[View | Scalar | None, ...]


def attached(stage: Stage, value: View, operands: Operands) -> Application:
    used = {*stage.formula.inputs, *(result.into for result in stage.results)}
    if any(result.into == 0 for result in stage.results):
        raise ValueError("a convolution's stage cannot overwrite the value that it is attached to")
    given = [operand if at in used else None for at, operand in enumerate(operands, 1)]
    call: Application = apply.declare(value, *given, stage=stage, shape=value.shape)
    return call


def loaded(stage: Stage | None, array: View, operands: Operands) -> tuple[Application | None, View]:
    """The stage on an input, and the array that the convolution is to see in the input's place."""
    if stage is None:
        return None, array
    if len(stage.results) > 1 or stage.reduction or stage.results[0].into is not None:
        raise ValueError("a stage before a convolution has one new result, and no reduction")
    seen = View.dense(f"staged {array.buffer}", stage.results[0].dtype, array.shape, array.order)
    return replace(attached(stage, array, operands), outputs=(seen,)), seen
