"""From a stage's application to its launches."""

from __future__ import annotations

import math

from polykern.core.targets import Target
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise import simd as elementwise_simd
from polykern.ops.elementwise import simt as elementwise_simt
from polykern.ops.elementwise.traversal import Traversal
from polykern.ops.scratch import Scratch
from polykern.ops.stages import general
from polykern.ops.stages.passes import Application, Pass, kept_shape
from polykern.runtime.plans import Launch, Plan


def plan_stage(call: Application, target: Target) -> Plan:
    scratch = Scratch()
    launches = stage_launches(call, target, scratch)
    return Plan(launches, [whole] if (whole := scratch.whole()).size else [])


def stage_launches(call: Application, target: Target, scratch: Scratch) -> list[Launch]:
    """For an operator that strings stages together. Its outputs may be any views."""
    return [each for work in _passes(call, scratch) for each in _launches(work, target, scratch)]


def _passes(call: Application, scratch: Scratch) -> list[Pass]:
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


def _launches(work: Pass, target: Target, scratch: Scratch) -> list[Launch]:
    if not work.body.results or not math.prod(kept_shape(work.shape, work.axes)):
        return []
    if work.reduction:
        return general.plan(work, work.reduction, target, scratch)
    elementwise = elementwise_simt if target.model == "simt" else elementwise_simd
    loops = Traversal.of(
        work.body.approximated if work.approximate else work.body,
        work.operands,
        work.stored,
        work.shape,
    )
    return [elementwise.launch(loops, target)]
