"""Choosing tiles for the tensor-core kernels.

The rules are fitted to the layers of `polykern bench` on Hopper GPUs. Where channels are adjacent,
two costs compete: wider groups waste more of each product on zeros, and a block with few channels
asks the second-level cache for short pieces, of which it serves only so many a cycle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import WARP, Target
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.mma import Bands, mma_correlation, mma_filter
from polykern.ops.depthwise.mma_tiles import OCTET, SLOTS, Share, Tile
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.staged_plans import Pass, blocks_that_fit
from polykern.ops.depthwise.staging import Walked
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_FEWEST_TAPS = 25
_FEWEST_TAPS_IN_A_LINE = 13
_FEWEST_SEQUENCES = 4
_SMALL_SIDE = 8
_MOST_COLUMNS_IN_A_PIECE = 4
_SCHEDULERS, _REGISTERS_OF_A_LANE = 4, 512
_MOST_WARPS = 16


class Shape(NamedTuple):
    """The free choices of a tile."""

    group: int
    groups: int
    across: int
    rows: int
    bands: int
    sums: int
    """The most products whose sums a warp holds, for the weight gradient."""
    spare: int
    """Registers for addresses."""


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if "matrices" not in target.features:
        return Decline(f"{target.name} has no tensor cores that polykern uses")
    dtype = conv.rounding
    if not dtype.is_half or {conv.image.dtype, conv.features.dtype} != {dtype} or conv.upstream:
        return Decline("takes arrays of one 16-bit float")
    is_line = max(axis.taps for axis in conv.axes) == conv.taps
    if conv.taps < (_FEWEST_TAPS_IN_A_LINE if is_line else _FEWEST_TAPS):
        return Decline(f"takes {_FEWEST_TAPS} taps or more, or {_FEWEST_TAPS_IN_A_LINE} in a line")
    if len(conv.axes) == 1 and conv.batch < _FEWEST_SEQUENCES:
        return Decline(f"takes {_FEWEST_SEQUENCES} sequences or more")
    return None


def _shapes(work: Pass, for_weights: bool) -> Iterator[Shape]:
    """Best first, and then ever smaller."""
    (_, channels, height, width), (tall, wide) = work.dest.shape, work.taps
    planar, small = not has_adjacent_channels(work.conv.image), max(tall, wide) <= _SMALL_SIDE
    group = 1 if planar else 4 if small else 2
    rows, side = (7, 8) if height <= 7 and width <= 8 else (14, 16 if width <= 16 else 32)
    while side < width and wide > _SMALL_SIDE and side < (64 if tall > 1 else 128):
        side *= 2
    across = min(side * group // OCTET, SLOTS)
    bands = 1 if tall <= (_SMALL_SIDE if planar else 16) or height <= rows else 2
    if tall > 16 and height > 3 * rows and planar and not for_weights:
        bands = 4
    groups = (
        (1 if for_weights or bands > 1 else 2)
        if planar
        else 4
        if for_weights and small
        else 8 // bands
    )
    # Narrower blocks are slower, so they must save a good part of the channels.
    while groups > 1 and round_up(channels, groups * group // 2) < 0.8 * round_up(
        channels, groups * group
    ):
        groups //= 2
    shape = Shape(
        group, groups, across, rows, bands, 16 if planar or small else 32, 40 if for_weights else 28
    )
    yield shape
    while shape.groups > 1 or shape.bands > 1:
        shape = (
            shape._replace(groups=shape.groups // 2)
            if shape.groups > 1
            else shape._replace(bands=1)
        )
        yield shape


def _resident(nbytes: int, warps: int, registers: int, target: Target) -> int:
    warps_that_fit = _SCHEDULERS * (_REGISTERS_OF_A_LANE // round_up(registers, 8))
    if warps > _MOST_WARPS or registers > target.registers:
        return 0
    return min(
        blocks_that_fit(nbytes, target), min(warps_that_fit, 32) // warps, 16 if warps > 1 else 20
    )


def _plan_of(work: Pass, shape: Shape, for_weights: bool, target: Target) -> Plan | None:
    conv, (height, width), pixels = work.conv, work.taps, OCTET // shape.group

    def reach(piece: int) -> int:
        return ceil_div(pixels + width - 1 + -work.left % piece, pixels)

    # Planes are read in aligned pieces: the widest that cost no more products than pairs do.
    unit = min(pixels, _MOST_COLUMNS_IN_A_PIECE)
    piece = min(unit, 2) if reach(unit) > reach(min(unit, 2)) else unit
    piece = 1 if has_adjacent_channels(work.source) else piece
    channels = shape.group * shape.groups
    source, source_walk = Walked.of(work.source, piece, shape.group)
    dest, dest_walk = Walked.of(work.dest, unit, shape.group if for_weights else channels)
    tile = Tile(conv.rounding, height, width, reach(piece), *shape[:5], source_walk, dest_walk, 0)
    grid = work.grid(tile.dest_box, -work.left % piece, unit)
    if for_weights:
        rows, pairs = ceil_div(height, ceil_div(height, shape.sums)), ceil_div(tile.reach, 2)
        share = Share(rows, ceil_div(pairs, ceil_div(pairs, shape.sums // rows)))
        warps, elements = math.prod(share.counts(tile)) * tile.groups, share.elements(tile)
        registers = 4 * (share.height * share.pairs + min(share.height, tile.rows)) + 2 * tile.rows
    else:
        warps, elements = (
            tile.groups * tile.bands,
            tile.source_box.size + Bands.size(tile),
        )
        registers = 4 * tile.rows + 2 * height
    resident = _resident(2 * elements, warps, registers + shape.spare, target)
    if not resident:
        return None
    tile = tile._replace(resident=resident)
    if for_weights:
        kernel = functools.partial(mma_correlation, source, dest, tile=tile, share=share)
        return work.plan_sums(grid, kernel, warps * WARP, resident, target)
    launch = mma_filter(source, work.filters, dest, grid, tile=tile, activation=conv.activation)
    return Plan([Launch(launch, grid.tiles * grid.channel_blocks.value, warps * WARP)])


def _plan(conv: Convolution, target: Target, role: str) -> Plan | Decline:
    work = _refusal(conv, target) or Pass.of(conv, role == "grad_input")
    if isinstance(work, Decline):
        return work
    for_weights = role == "grad_weight"
    tried = [_plan_of(work, shape, for_weights, target) for shape in _shapes(work, for_weights)]
    plans = [plan for plan in tried if plan is not None]
    if not plans:
        return Decline("no tile fits in shared memory and registers")
    return replace(plans[0], alternatives=lambda: plans[1:])


@forward.planner("simt")
def matrix_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan(conv, target, "forward")


@grad_input.planner("simt")
def matrix_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan(conv, target, "grad_input")


@grad_weight.planner("simt")
def matrix_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan(conv, target, "grad_weight")
