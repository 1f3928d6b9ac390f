"""The planners of the sliding GPU kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from polykern.core.targets import MAX_BLOCKS, WARP, Target
from polykern.core.views import View
from polykern.lang.kernels import NARROW_INDEX_LIMIT, BoundKernel
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.filters import Parameters
from polykern.ops.depthwise.gpu.sliding import buffered, direct
from polykern.ops.depthwise.gpu.sliding.rules import schedules
from polykern.ops.depthwise.gpu.sliding.schedules import (
    Division,
    Job,
    Schedule,
    buffered_planes,
    buffering_room,
    division_of,
    sections,
    tile_of,
    work_of,
)
from polykern.ops.depthwise.gpu.sliding.strips import Arrays, Layout, StripTile
from polykern.ops.depthwise.limits import MOST_SLIDING_TAPS, beyond_tuning
from polykern.ops.depthwise.op import Gradients, grad_input, grad_weight
from polykern.ops.depthwise.partials import Sums
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.ops.stages.chaining import Split, Takes
from polykern.ops.stages.partial_sums import stage_sums
from polykern.runtime.plans import Choice, Decline, Launch, Plan

Binder = Callable[..., BoundKernel]
"""A kernel that still needs its filter, or the place for its sums."""

_TAPS_OF_A_SECTION, _MOST_SECTIONS = 49, 16
# Beyond this the arithmetic takes longer than reading dy twice.
_MOST_FUSED_TAPS = 9
_NO_STRIP = Decline("no strip both suits the rows and fits in a thread's registers")


def sliding(conv: Convolution, target: Target) -> Plan | Decline:
    filtering, correlation = (None, conv) if conv.for_weights else (conv, None)
    return _choose(Job.of(filtering, correlation, conv.transposed), target)


def sliding_gradients(call: Gradients, target: Target) -> Plan | Decline:
    """One kernel for all the gradients, which reads dy once."""
    conv = call.for_weight
    if conv is None or call.for_input is None or call.recomputation is not None:
        return Decline("takes dx and dw together, after any activation")
    if conv.taps > _MOST_FUSED_TAPS or conv.multiplier > 1 or len(conv.axes) > 2:
        return Decline(f"takes up to {_MOST_FUSED_TAPS} taps in two axes, and multiplier 1")
    # At stride 2 one kernel pays only if both gradients would read x, as they do with stages.
    may_stride = call.for_input.stages[1] and has_adjacent_channels(conv.image)
    stride = min(conv.axes[-1].stride, 2) if may_stride and len(conv.axes) == 2 else 1
    if not all((a.stride, a.dilation) == (stride, 1) and a.keeps_size for a in conv.axes):
        return Decline("takes stride 1, dilation 1, and padding that keeps the size")
    # Memory order decides how sequences become images, and a broadcast x has another than dx.
    orders = {has_adjacent_channels(each.image) for each in (conv, call.for_input)}
    if len(conv.axes) == 1 and len(orders) > 1:
        return Decline("takes sequences whose channels are adjacent in both x and dx, or neither")
    takes = Takes.BEFORE | Takes.AFTER | Takes.OPERAND | Takes.SUMS
    splits = [Split(each, takes, target) for each in (call.for_input, conv)]
    if any(split.first or split.last for split in splits):
        return Decline("takes only the stages that need no pass of their own")
    plan = _choose(Job.of(splits[0].conv, splits[1].conv, transposed=True), target)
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
    if job.conv.taps > MOST_SLIDING_TAPS:
        return Decline(f"takes up to {MOST_SLIDING_TAPS} taps")
    if job.planar and job.after.reduction:
        return Decline("takes a stage's sums only where channels are adjacent")
    # A strip's corner may lie in the padding, which the choice of 32-bit indices does not count.
    across = job.conv.axes[-1]
    overhang = max(across.before, across.span - 1, across.stride - 1)
    if any(overhang * abs(a.strides[-1]) >= NARROW_INDEX_LIMIT for a in job.arrays if a):
        return Decline("the filter or the padding of a row spans 2^30 elements of memory")
    best = next(schedules(job, target), None)
    if best is None:
        return _NO_STRIP if job.filtering else _in_sections(job, target)
    plan = plan_of(job, best, target)
    # Each of a dilation's interleaved images has its threads, even if it has no rows.
    if plan.launches[0].tasks > MAX_BLOCKS:
        return Decline(f"needs more than {MAX_BLOCKS} blocks")

    def alternatives() -> list[Plan]:
        others = dict.fromkeys(schedules(job, target))
        return [plan_of(job, other, target) for other in others if other != best]

    return Plan(plan.launches, plan.scratch, alternatives=alternatives)


def _in_sections(job: Job, target: Target) -> Plan | Decline:
    """A weight gradient with too many sums for the registers. The sections share their scratch."""
    parts = sections(job, _TAPS_OF_A_SECTION)
    if len(parts) > _MOST_SECTIONS:
        return _NO_STRIP
    plans = []
    for part in parts:
        best = next(schedules(part, target), None)
        if best is None:
            return _NO_STRIP
        plans.append(plan_of(part, best, target))
    largest = max(plans, key=lambda plan: plan.scratch_bytes)
    return Plan([launch for plan in plans for launch in plan.launches], largest.scratch)


def plan_of(job: Job, schedule: Schedule, target: Target) -> Plan:
    conv, tile = job.conv, tile_of(job, schedule)
    division = division_of(job, schedule, tile)
    bind = (_buffered if schedule.variants else _in_place)(job, schedule, tile, division)
    blocks = division.chunks * division.channel_blocks
    chunks = division.items // conv.batch if job.after.per_image else division.chunks
    after, last = stage_sums(job.filtering or conv, target, chunks)
    if job.correlation is None:
        kernel = bind(Parameters.of(conv), conv.before, after, rounding=conv.rounding)
        first = Plan([Launch(kernel, blocks, schedule.threads)])
    else:
        more = [Parameters.of(job.filtering), after] if job.filtering else []
        sums, with_bias = Sums.of(conv, division.chunks), conv.bias is not None
        kernel = bind(sums, conv.before, *more, rounding=conv.rounding, with_bias=with_bias)
        first = sums.plan(conv, target, Launch(kernel, blocks, schedule.threads))
    return Plan([*first.launches, *last.launches], [*first.scratch, *last.scratch])


def _in_place(job: Job, schedule: Schedule, tile: StripTile, division: Division) -> Binder:
    pairs = zip(job.arrays, tile.layouts, strict=True)
    arrays = Arrays._make(array and _arranged(array, layout) for array, layout in pairs)
    workers = division.chunks * (schedule.threads // schedule.groups)
    grid = direct.StripGrid(division.items, workers, division.layers, division.channel_blocks)
    kernel = direct.sliding_grad_weight if job.correlation else direct.sliding_convolve
    block = direct.Block(schedule.groups, schedule.resident)
    return functools.partial(
        kernel, arrays, grid, work_of(job, schedule, tile), tile=tile, block=block
    )


def _buffered(job: Job, schedule: Schedule, tile: StripTile, division: Division) -> Binder:
    tiles = tuple(tile_of(job, shape) for shape in schedule.variants)
    grid = buffered.PlaneGrid(
        schedule.groups,
        schedule.images,
        division.chunks,
        division.channel_blocks,
        job.conv.channels,
        math.gcd(schedule.threads // WARP, schedule.images),
        tiles.index(tile),
    )
    kernel = (
        buffered.sliding_buffered_grad_weight
        if job.correlation
        else buffered.sliding_buffered_convolve
    )
    block = buffered.Block(tiles, buffering_room(job, schedule), schedule.resident)
    arrays, work = buffered_planes(job, schedule, tile), work_of(job, schedule, tile)
    return functools.partial(kernel, arrays, grid, work, block=block)


def _arranged(array: View, layout: Layout) -> View:
    """(batch, *layers, *image). A layer fixes the step between channels-last columns: pin it."""
    layers = range(2, array.ndim - 2)
    if layout.planar:
        return array.permute(0, *layers, 1, -2, -1).aligned(layout.piece)
    moved = array.permute(0, *layers, -2, -1, 1)
    return (moved.pin(strides=[-2]) if moved.is_dense(-1) else moved).aligned(layout.lanes)
