"""The planners of the GPU kernels for dilated planes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import MAX_BLOCKS, Target
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.dilated.kernels import (
    Comb,
    CombGrid,
    dilated_convolve,
    dilated_grad_weight,
)
from polykern.ops.depthwise.gpu.filters import Parameters
from polykern.ops.depthwise.gpu.planes import Planes, is_dense
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.partials import Sums, most_chunks
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 256
_MOST_TAPS = 49
# The bytes for each array. A 16-bit plane of 97x97 fits, and sm_90 holds four or five blocks.
_ROOM = 19 * 1024
_MOST_CHANNELS = 32
# On an H200 strips win by up to 1.5 times from nine rows to a comb, and lose from six down.
_ROWS_WORTH_SLIDING = 8
_GRIDS_TO_TIME = 4
_WAVES_OF_SUMS = 3
# A float32 sum of more would drift.
_MOST_TERMS = 4096
# Of starting each, in steps down a comb. tools/fit_depthwise_costs.py fits them.
COSTS = {"comb": 1.0, "block": 8.0}


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if refusal := beyond_tuning(conv, ranks=(2,)):
        return refusal
    if "copies" not in target.features:
        return Decline(f"{target.name} has no cp.async")
    down, arrays = conv.axes[0], conv.source_and_dest(False)
    if down.dilation == 1 or down.taps == 1 or conv.taps > _MOST_TAPS:
        return Decline(f"takes up to {_MOST_TAPS} taps, in several dilated rows")
    if conv.multiplier > 1 or any(axis.stride > 1 for axis in conv.axes):
        return Decline("takes no stride or multiplier")
    if down.before % down.dilation or max(down.before, down.after) >= down.span:
        return Decline("takes padding of whole dilations, within the filter's span")
    if not all(map(is_dense, arrays)):
        return Decline("takes dense planes")
    is_aligned = all(a.alignment() >= min(4, target.lanes(a.dtype)) for a in arrays)
    if is_aligned and down.size >= _ROWS_WORTH_SLIDING * down.dilation:
        return Decline("sliding strips are faster down long combs of aligned rows")
    return None


def _grids(conv: Convolution, transposed: bool, target: Target) -> list[CombGrid[int]]:
    """Those whose planes fit and keep a third of the threads busy, the most promising first."""
    arrays, down = conv.source_and_dest(transposed), conv.axes[0]
    rows = max(down.size, down.out)
    combs, length = min(down.dilation, rows) * arrays[1].shape[3], ceil_div(rows, down.dilation)
    top, left = (a.span - 1 - a.before if transposed else a.before for a in conv.axes)

    def grid_of(channels: int) -> CombGrid[int]:
        members, blocks = _THREADS // channels, ceil_div(conv.channels, channels)
        return CombGrid(channels, members, combs, top, left, conv.batch, blocks, conv.channels)

    def suits(grid: CombGrid[int]) -> bool:
        fits = all(Planes.of(a, grid.channels).slot * a.dtype.itemsize <= _ROOM for a in arrays)
        is_busy = 3 * grid.channels * min(combs, grid.members) >= _THREADS
        return fits and is_busy and grid.chunks * grid.channel_blocks <= MAX_BLOCKS

    def cost(grid: CombGrid[int]) -> Any:
        steps = ceil_div(combs, grid.members) * (length + COSTS["comb"]) + COSTS["block"]
        return steps * max(grid.chunks * grid.channel_blocks, 2 * target.processors)

    grids = map(grid_of, range(1, min(conv.channels, _MOST_CHANNELS) + 1))
    return sorted(filter(suits, grids), key=cost)[:_GRIDS_TO_TIME]


def _comb(conv: Convolution) -> Comb:
    down, across = conv.axes
    return Comb(conv.rounding, down.taps, across.taps, down.dilation, across.dilation, _ROOM)


def _plan_filter(conv: Convolution, grid: CombGrid[int], target: Target) -> Plan:
    flipped = conv.transposed
    source, dest = (Planes.of(array, grid.channels) for array in conv.source_and_dest(flipped))
    kernel = dilated_convolve(
        source, Parameters.of(conv), dest, grid, conv.after, comb=_comb(conv), flipped=flipped
    )
    return Plan([Launch(kernel, grid.chunks * grid.channel_blocks, _THREADS)])


def _plan_sums(conv: Convolution, grid: CombGrid[int], target: Target) -> Plan:
    x, dy = (Planes.of(array, grid.channels) for array in conv.source_and_dest(False))
    most_turns = max(_MOST_TERMS * grid.members // (dy.height * dy.width), 1)
    at_once = (
        target.resident_blocks(shared_bytes=3 * _ROOM) * target.processors
    )  # the third is for the sums
    wanted = ceil_div(_WAVES_OF_SUMS * at_once, grid.channel_blocks)
    turns = clamp(conv.batch // max(wanted, 1), 1, most_turns)
    grid = grid._replace(chunks=min(ceil_div(conv.batch, turns), most_chunks(conv)))
    sums = Sums.of(conv, grid.chunks)
    kernel = dilated_grad_weight(
        x, dy, sums, grid, comb=_comb(conv), with_bias=conv.bias is not None
    )
    return sums.plan(conv, target, Launch(kernel, grid.chunks * grid.channel_blocks, _THREADS))


def dilated(conv: Convolution, target: Target) -> Plan | Decline:
    if refusal := _refusal(conv, target):
        return refusal
    grids, plan = (
        _grids(conv, conv.transposed, target),
        _plan_sums if conv.for_weights else _plan_filter,
    )
    if not grids:
        return Decline("a plane does not fit in shared memory, or has too few combs")
    return replace(
        plan(conv, grids[0], target),
        alternatives=lambda: [plan(conv, grid, target) for grid in grids[1:]],
    )
