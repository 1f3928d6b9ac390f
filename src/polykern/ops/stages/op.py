"""What applying a stage means: the shapes of its operands and of its results."""

from __future__ import annotations

from typing import Any

from polykern.core.dtypes import KERNEL_DTYPES
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.ops.stages.passes import Application, kept_shape
from polykern.ops.stages.plans import plan_stage
from polykern.ops.stages.stage import Stage
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Plan


def _declare(*operands: View | Scalar | None, stage: Stage, shape: tuple[int, ...]) -> Application:
    """Run a stage over the domain `shape`, and return a tuple of its results.

    An operand is a number, or an array of the domain's rank with each axis whole or of size 1.
    """
    for view in operands:
        if isinstance(view, View) and not _spreads_to(view, shape):
            raise ValueError(f"stage: {view.buffer} {view.shape} does not broadcast to {shape}")
    if any(at >= len(operands) or operands[at] is None for at in stage.formula.inputs):
        raise ValueError(f"stage: the formula reads the operands {stage.formula.inputs}")
    if not all(0 <= axis < len(shape) for axis in stage.axes):
        raise ValueError(f"stage: {shape} has no axes {stage.axes} to reduce")
    kept = kept_shape(shape, stage.axes)
    if stage.reduction:
        _require_within(operands, stage.reduction.finish.inputs, kept)
    outputs = []
    for number, (dtype, order, into) in enumerate(stage.results):
        own = kept if number in stage.reduced else shape
        if into is None:
            outputs.append(View.dense(f"result {number}", dtype, own, order))
            continue
        written = operands[into]
        if not isinstance(written, View) or written.dtype is not dtype or written in outputs:
            raise ValueError(f"stage: result {number} needs an array of {dtype} of its own")
        if number not in stage.reduced:
            own = written.shape
            _require_within(operands, stage.part((number,)).inputs, own)
        repeats = any(n > 1 and not step for n, step in zip(own, written.strides, strict=True))
        if written.shape != own or (repeats and written.size):
            raise ValueError(f"stage: {written.buffer} must have {own} distinct elements")
        outputs.append(written)
    return Application(tuple(outputs), stage, operands, tuple(shape))


def _spreads_to(view: View, shape: tuple[int, ...]) -> bool:
    pairs = zip(view.shape, shape, strict=False)
    return view.ndim == len(shape) and all(own in (1, size) for own, size in pairs)


def _require_within(operands: tuple[Any, ...], read: tuple[int, ...], own: tuple[int, ...]) -> None:
    for view in (operands[at] for at in read if at >= 0):
        if isinstance(view, View) and not _spreads_to(view, own):
            raise ValueError(f"stage: a result of shape {own} reads {view.buffer} {view.shape}")


apply = Operator(_declare, name="stage", dtypes=KERNEL_DTYPES, listed=False)


@apply.planner("simd", "simt")
def fused(call: Application, target: Target) -> Plan:
    return plan_stage(call, target)
