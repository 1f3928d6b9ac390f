"""The planners of the sliding GPU kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise import simt, simt_planes
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.op import Gradients, backward, forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import partial_sums, plan_with_total
from polykern.ops.depthwise.simt_filters import Parameters, Sums
from polykern.ops.depthwise.simt_rules import schedules
from polykern.ops.depthwise.simt_schedules import (
    Job,
    Schedule,
    division_of,
    staged_planes,
    staging_room,
    tile_of,
    work_of,
)
from polykern.ops.depthwise.simt_strips import Arrays, Layout
from polykern.runtime.plans import Choice, Decline, Launch, Plan

_MOST_TAPS = 200
# Beyond this the arithmetic takes longer than reading dy twice.
_MOST_FUSED_TAPS = 9


@forward.planner("simt")
def sliding_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _choose(Job.of(conv, None, transposed=False), target)


@grad_input.planner("simt")
def sliding_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _choose(Job.of(conv, None, transposed=True), target)


@grad_weight.planner("simt")
def sliding_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    return _choose(Job.of(None, conv, transposed=False), target)


@backward.planner("simt")
def sliding_gradients(call: Gradients, target: Target) -> Plan | Decline:
    """One kernel for all the gradients, which reads dy once."""
    conv = call.for_weight
    if conv is None or call.for_input is None or call.recomputation is not None:
        return Decline("takes dx and dw together, after any activation")
    if conv.taps > _MOST_FUSED_TAPS or conv.multiplier > 1 or len(conv.axes) > 2:
        return Decline(f"takes up to {_MOST_FUSED_TAPS} taps in two axes, and multiplier 1")
    if any((axis.stride, axis.dilation, axis.out) != (1, 1, axis.size) for axis in conv.axes):
        return Decline("takes stride 1, dilation 1, and padding that keeps the size")
    plan = _choose(Job.of(call.for_input, conv, transposed=True), target)
    if isinstance(plan, Decline):
        return plan

    def as_two_passes(plan: Plan) -> Plan:
        """Reports go by pass, whether or not the passes share a kernel."""
        passes = grad_weight, grad_input
        return replace(
            plan, parts=[Choice(op.name, target, "sliding_gradients", plan) for op in passes]
        )

    others = plan.alternatives or list
    return replace(as_two_passes(plan), alternatives=lambda: map(as_two_passes, others()))


def _choose(job: Job, target: Target) -> Plan | Decline:
    if declined := beyond_tuning(job.conv):
        return declined
    if job.conv.taps > _MOST_TAPS:
        return Decline(f"takes up to {_MOST_TAPS} taps")
    offers = schedules(job, target)
    best = next(offers, None)
    if best is None:
        return Decline("no strip both suits the rows and fits in a thread's registers")
    plan = plan_of(job, best, target)

    def alternatives() -> list[Plan]:
        others = dict.fromkeys(schedules(job, target))
        return [plan_of(job, other, target) for other in others if other != best]

    return Plan(plan.launches, plan.scratch, alternatives=alternatives)


def plan_of(job: Job, schedule: Schedule, target: Target) -> Plan:
    conv, tile = job.conv, tile_of(job, schedule)
    work = work_of(job, schedule, tile)
    parts, items, chunks, channel_blocks = division_of(job, schedule, tile, work)
    grid: tuple[Any, ...]
    if schedule.images:
        kernels = simt_planes.stage_filter, simt_planes.stage_correlation
        arrays = staged_planes(job, schedule, tile)
        teams = math.gcd(schedule.threads // WARP, schedule.images)
        sizes = schedule.groups, schedule.images, parts, items, chunks, channel_blocks
        grid = simt_planes.Grid(*sizes, conv.channels, teams)
        vectors = Arrays(*(planes and planes.array.vector for planes in arrays))
        block: tuple[Any, ...] = simt_planes.Room(staging_room(job, schedule, tile), vectors)
    else:
        kernels = simt.slide_filter, simt.slide_correlation
        source, *others = job.arrays
        arrays = Arrays(
            _arranged(source, tile.source), *(a and _arranged(a, tile.dest) for a in others)
        )
        grid = simt.Grid(
            items, chunks * (schedule.threads // schedule.groups), parts, channel_blocks
        )
        block = simt.Block(schedule.groups, schedule.resident)

    def launch(kernel: Callable[..., Any], *more: Any, **constants: Any) -> Launch:
        parameters = job.filtering and _parameters(job.filtering)
        bind = functools.partial(kernel, tile=tile, block=block, like=conv.rounding, **constants)
        bound = bind(arrays, parameters, *more, grid, work)
        return Launch(bound, chunks * channel_blocks, schedule.threads)

    if job.correlation is None:
        return Plan([launch(kernels[0], activation=conv.activation)])
    if chunks == 1:
        return Plan([launch(kernels[1], Sums(None, _parameters(conv)), with_bias=bool(conv.bias))])
    partials = partial_sums(conv, chunks)
    first = launch(kernels[1], Sums(partials, None), with_bias=bool(conv.bias))
    return plan_with_total(conv, target, partials, first)


def _parameters(conv: Convolution) -> Parameters:
    fixed = range(1, conv.weight.ndim)
    return Parameters(conv.weight.pin(sizes=fixed, strides=fixed), conv.bias)


def _arranged(array: View, layout: Layout) -> View:
    """(batch, *layers, *image). A layer fixes the step between channels-last columns: pin it."""
    layers = range(2, array.ndim - 2)
    if layout.planar:
        return array.permute(0, *layers, 1, -2, -1).aligned(layout.piece)
    moved = array.permute(0, *layers, -2, -1, 1)
    return (moved.pin(strides=[-2]) if moved.is_dense(-1) else moved).aligned(layout.lanes)
