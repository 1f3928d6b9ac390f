"""From a call to its launches: one, unless there are sums to finish or an overlap to avoid."""

from __future__ import annotations

import math
from typing import Any

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Builder, Formula, computed_as
from polykern.ops.elementwise import simd, simt
from polykern.ops.elementwise.op import Application, evaluate, new_outputs
from polykern.ops.elementwise.traversal import Traversal
from polykern.runtime.plans import Launch, Plan


@evaluate.planner("simd", "simt")
def fused(call: Application, target: Target) -> Plan:
    outputs = call.destinations
    if math.prod(call.shape) == 0:  # sums of nothing
        return _plan([_zeros(output) for output in outputs if output.size], target)
    formula, constants = call.formula.without_constants(len(call.inputs))
    inputs: list[Any] = [*call.inputs, *constants]
    if not call.buffered:
        return _plan([Traversal.of(formula, inputs, outputs, call.shape)], target)
    buffers = new_outputs([(output.dtype, call.shape) for output in outputs], outputs[0].order)
    first = Traversal.of(formula, inputs, buffers, call.shape)
    plan = _plan([first, *map(copy_of, buffers, outputs)], target)
    return Plan(plan.launches, buffers)


def _zeros(output: View) -> Traversal:
    builder = Builder()
    zero = builder.formula([builder.constant(False, computed_as(output.dtype))])
    return Traversal.of(zero, [], [output], output.shape)


def copy_of(source: View, output: View) -> Traversal:
    """A copy, or a sum where the output is broadcast."""
    return Traversal.of(Formula.identity(source.dtype), [source], [output], source.shape)


def _plan(waiting: list[Traversal], target: Target) -> Plan:
    """A launch sums within its tiles. Further ones sum those sums, so the order is a fixed tree."""
    device = simt if target.model == "simt" else simd
    launches: list[Launch] = []
    scratch: list[View] = []
    while waiting:
        loops = waiting.pop(0)
        if not loops.has_sums:
            launches.append(device.launch(loops, target))
            continue
        tiles, outputs = device.tiles_of_sums(loops, target), []
        for output, summed, result in zip(
            loops.outputs, loops.summed, loops.formula.results, strict=True
        ):
            last_two = zip(tiles, loops.shape[-2:], summed, strict=True)
            shape = (
                *loops.shape[:-2],
                *(count if sums else size for count, size, sums in last_two),
            )
            output = output.restride(shape, output.strides)
            if any(size > 1 and not step for size, step in zip(shape, output.strides, strict=True)):
                dtype = loops.formula.steps[result].dtype
                scratch.append(View.dense(f"partial sums {len(scratch)}", dtype, shape))
                waiting.append(copy_of(scratch[-1], output))
                output = scratch[-1]
            outputs.append(output)
        launches.append(device.launch_sums(loops, outputs, target))
    return Plan(launches, scratch)
