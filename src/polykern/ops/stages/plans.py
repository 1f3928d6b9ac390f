"""From a stage's application to its launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polykern.core.integers import typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise import simd as elementwise_simd
from polykern.ops.elementwise import simt as elementwise_simt
from polykern.ops.elementwise.traversal import Traversal
from polykern.ops.scratch import Scratch
from polykern.ops.stages import rowwise, simd, simt
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays
from polykern.ops.stages.loops import Loops
from polykern.ops.stages.passes import Application, Pass, Shape, kept_shape
from polykern.ops.stages.stage import Reduction
from polykern.runtime.plans import Launch, Plan

_WORTH_TURNING = 1 << 14  # elements
_WORTH_HOISTING = 16  # instructions


def plan_stage(call: Application, target: Target) -> Plan:
    scratch = Scratch()
    launches = stage_launches(call, target, scratch)
    return Plan(launches, [whole] if (whole := scratch.whole()).size else [])


def stage_launches(call: Application, target: Target, scratch: Scratch) -> list[Launch]:
    """For an operator that strings stages together. Its outputs may be any views."""
    return [
        each for work in passes_of(call, scratch) for each in pass_launches(work, target, scratch)
    ]


def passes_of(call: Application, scratch: Scratch) -> list[Pass]:
    """One pass, unless results overwrite operands that have another shape or other readers."""
    stage, outputs = call.stage, list(call.outputs)
    others = [number for number in range(len(outputs)) if number not in stage.reduced]
    stored = tuple(number for number in others if outputs[number].shape == call.shape)
    small = [number for number in others if number not in stored]

    reduction, copies = stage.reduction, []
    readers = [(stage.reduced, reduction.finish)] if reduction else []
    readers += [((number,), stage.part((number,))) for number in small]
    for number, (dtype, _, into) in enumerate(stage.results):
        if into is None:
            continue
        is_read = any(into in formula.inputs for owners, formula in readers if number not in owners)
        if is_read or (number in small and into in stage.body(stored).inputs):
            late = outputs[number]
            outputs[number] = scratch.take(dtype, *late.shape)
            copies.append(Pass(Formula.identity(dtype), (outputs[number],), (late,), late.shape))

    once: tuple[int, ...] = ()
    if reduction and math.prod(kept_shape(call.shape, stage.axes)):
        once = tuple(number for number in small if outputs[number].size == 1)
        reduction = reduction._replace(once=stage.part(once) if once else None)
    main = Pass(
        stage.body(stored),
        call.operands,
        tuple(outputs[number] for number in stored),
        call.shape,
        stage.approximate,
        reduction,
        stage.axes,
        tuple(outputs[number] for number in (*stage.reduced, *once)),
    )
    rest = [
        Pass(stage.part((number,)), call.operands, (outputs[number],), outputs[number].shape)
        for number in small
        if number not in once
    ]
    return [main, *rest, *copies]


def pass_launches(work: Pass, target: Target, scratch: Scratch) -> list[Launch]:
    if not work.body.results or not math.prod(kept_shape(work.shape, work.axes)):
        return []
    if work.reduction and not math.prod(work.shape):
        return [_of_nothing(work, work.reduction, target, scratch)]
    loops = Loops.of(work)
    turned = [at for at, x in enumerate(loops.inputs) if isinstance(x, View) and _is_turned(x)]
    if not (work.reduction or work.row_axes) and _suits_elementwise(loops, turned):
        formula = work.body.approximated if work.approximate else work.body
        return [_elementwise(formula, work.operands, work.stored, work.shape, target)]
    operands: list[Any] = list(work.operands)
    copies = []
    for at in turned:
        source = operands[at]
        dense = View.dense("", source.dtype, source.shape, loops.order)
        operands[at] = scratch.take(source.dtype, source.size).restride(dense.shape, dense.strides)
        formula = Formula.identity(source.dtype)
        copies.append(_elementwise(formula, [source], [operands[at]], source.shape, target))
    if work.row_axes:
        return [
            *copies,
            *rowwise.launches(replace(work, operands=tuple(operands)), target, scratch),
        ]
    if turned:
        loops = Loops.of(replace(work, operands=tuple(operands)))
    return [*copies, *(simt if target.model == "simt" else simd).launches(loops, target, scratch)]


def _is_turned(view: View) -> bool:
    """Whether a large array lies along another axis than the columns."""
    return abs(view.strides[-1]) > 1 and 1 in view.strides and typical(view.size) >= _WORTH_TURNING


def _suits_elementwise(loops: Loops, turned: Sequence[int]) -> bool:
    """Its kernels have vectors in rows of any length and can transpose, but hoist nothing."""
    views = {at: x for at, x in enumerate(loops.inputs) if isinstance(x, View)}
    whole = [at for at, view in views.items() if 0 not in view.strides]
    if len(whole) == len(views):
        return True
    return bool(turned) and loops.work.body.hoisted(whole)[0].cost <= _WORTH_HOISTING


def _elementwise(
    formula: Formula, inputs: Sequence[Any], outputs: Sequence[View], shape: Shape, target: Target
) -> Launch:
    launch = elementwise_simt.launch if target.model == "simt" else elementwise_simd.launch
    return launch(Traversal.of(formula, inputs, outputs, shape), target)


def _of_nothing(work: Pass, reduction: Reduction, target: Target, scratch: Scratch) -> Launch:
    kept = kept_shape(work.shape, work.axes)
    arrays = Finish.of(reduction, work.operands, work.finished, kept, range(len(kept)), 0)
    partials = partial_arrays(scratch, reduction.totals, 1, math.prod(kept))
    return finishing_launch(reduction, [view.slice(0, 0, 0) for view in partials], arrays, target)
