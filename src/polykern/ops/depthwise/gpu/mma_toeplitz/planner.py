"""Choosing tiles for the tensor-core kernels.

The rules are fitted to the layers of `polykern bench` on Hopper GPUs. Where channels are adjacent,
two costs compete: wider groups waste more of each product on zeros, and a block with few channels
asks the L2 cache for short pieces, of which it serves only so many a cycle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from polykern.core.dtypes import f32
from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.boxes import Walked
from polykern.ops.depthwise.gpu.mma_toeplitz.kernels import (
    Bands,
    mma_toeplitz_convolve,
    mma_toeplitz_grad_weight,
)
from polykern.ops.depthwise.gpu.mma_toeplitz.tiles import OCTET, SLOTS, OctetTile, Share
from polykern.ops.depthwise.gpu.tiling import TileGrid
from polykern.ops.depthwise.gpu.tiling_plans import Pass, is_tiny, tensor_core_refusal
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_FEWEST_TAPS = 25
_FEWEST_SEQUENCES = 4
_SMALL_FILTER, _TALL_FILTER = 8, 16
_MOST_COLUMNS_IN_A_PIECE = 4
_MOST_WARPS, _MOST_RESIDENT_WARPS, _MOST_RESIDENT = 16, 32, 16


class Shape(NamedTuple):
    """The free choices of a `OctetTile`, and of a `Share`."""

    group: int
    groups: int
    across: int
    rows: int
    bands: int
    sums: int
    """The most products whose sums a warp holds, for the weight gradient."""


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if declined := tensor_core_refusal(conv, target):
        return declined
    dtype, adjacent = conv.rounding, has_adjacent_channels(conv.image)
    # Under autocast x and dx may be float32, and are rounded in passing, as PyTorch rounds them.
    # But an activation's gradient reads x as it is, and adjacent channels slide forward faster.
    may_round = conv.taps > _FEWEST_TAPS and not (adjacent and conv.role == "forward")
    if conv.image.dtype not in ((dtype, f32) if may_round and not conv.after else (dtype,)):
        return Decline(f"takes x in {dtype}")
    # At 5x5 the sliding kernels are faster on tiny planes, and at filtering adjacent channels.
    slides = not conv.for_weights if adjacent else is_tiny(conv.image)
    fewest = _FEWEST_TAPS + slides
    if conv.taps < fewest:
        return Decline(f"takes {fewest} taps or more")
    if len(conv.axes) == 1 and conv.batch < _FEWEST_SEQUENCES:
        return Decline(f"takes {_FEWEST_SEQUENCES} sequences or more")
    return None


def _across_and_rows(work: Pass, group: int, for_weights: bool) -> tuple[int, int]:
    """Few idle slots and little margin. Each choice is a kernel, so small filters have few."""
    (batch, _, _, width), wide, pixels = work.dest.shape, work.taps[1], OCTET // group
    if is_tiny(work.dest):
        return 8 // pixels, 7
    # Planes are written fastest in whole rows.
    pays = wide > _SMALL_FILTER or width >= 128 or (group == 1 and not for_weights)
    widths = [16, 32] + [64] * pays + [128] * (width >= 128)

    def cost(across: int) -> float:
        tiles = ceil_div(batch, SLOTS // across) * ceil_div(width, across * pixels)
        return tiles * (2 + wide / (across * pixels))

    return min((min(columns // pixels, SLOTS) for columns in widths), key=cost), 14


def _best_shape(work: Pass, for_weights: bool) -> Shape:
    (_, channels, height, _), tall = work.dest.shape, work.taps[0]
    planar, small = not has_adjacent_channels(work.conv.image), max(work.taps) <= _SMALL_FILTER
    group = 1 if planar else 4 if small else 2
    across, rows = _across_and_rows(work, group, for_weights)
    if planar and small and for_weights:
        # Tiny planes are buffered an element at a time, so two warps share one for more threads.
        return Shape(group, 1, across, rows, 1, 4 if across == 1 else 16)
    if planar and small:
        groups, bands = (1, 2) if across >= 4 else (2, 1)
        return Shape(group, groups, across, rows, bands, 0)
    if planar:
        bands = 2 if tall > _SMALL_FILTER and height > rows else 1
        bands *= 2 if tall > _TALL_FILTER and height > 3 * rows and not for_weights else 1
        groups = 1 if for_weights or bands > 1 else 2
        return Shape(group, groups, across, rows, bands, 32 if tall > _TALL_FILTER else 16)
    bands = 2 if tall > _TALL_FILTER and height > rows else 1
    groups, needed = 4 if for_weights and small else 8 // bands, ceil_div(channels, group)
    # Narrower blocks are slower, so they must spare a good part of the work.
    while groups > 1 and round_up(needed, groups // 2) < 0.8 * round_up(needed, groups):
        groups //= 2
    return Shape(group, groups, across, rows, bands, 16 if small else 32)


def _shapes(work: Pass, for_weights: bool) -> Iterator[Shape]:
    """The best, and then ever smaller ones."""
    shape = _best_shape(work, for_weights)
    yield shape
    for choice in ("groups", "bands"):
        while getattr(shape, choice) > 1:
            shape = shape._replace(**{choice: getattr(shape, choice) // 2})
            yield shape


def _resident(elements: int, warps: int, registers: int, target: Target) -> int:
    """How many blocks an SM holds, if a thread has so many registers."""
    if warps > _MOST_WARPS or registers > target.registers:
        return 0
    fitting = target.resident_blocks(warps * WARP, registers, 2 * elements)
    return min(fitting, _MOST_RESIDENT_WARPS // warps, _MOST_RESIDENT)


def _tiling(
    work: Pass, shape: Shape, for_weights: bool
) -> tuple[Walked[View, int], Walked[View, int], TileGrid[int], OctetTile]:
    (height, width), pixels = work.taps, OCTET // shape.group

    def reach(piece: int) -> int:
        return ceil_div(pixels + width - 1 + -work.left % piece, pixels)

    # Planes are read in aligned pieces: the widest that cost no more products than pairs do.
    unit = min(pixels, _MOST_COLUMNS_IN_A_PIECE)
    piece = min(unit, 2) if reach(unit) > reach(min(unit, 2)) else unit
    piece = 1 if has_adjacent_channels(work.source) else piece
    source, source_walk = Walked.of(work.source, piece, shape.group)
    # cp.async cannot split a piece among groups, but a thread can join them.
    dest, dest_walk = Walked.of(work.dest, unit, shape.group * (1 if for_weights else shape.groups))
    tile = OctetTile(
        work.conv.rounding, height, width, reach(piece), *shape[:5], source_walk, dest_walk
    )
    return source, dest, work.grid(tile.dest_box, -work.left % piece, unit), tile


def _filter_plan(work: Pass, shape: Shape, target: Target) -> Plan | None:
    source, dest, grid, tile = _tiling(work, shape, for_weights=False)
    warps, elements = tile.groups * tile.bands, tile.source_box.size + Bands.size(tile)
    # Addresses would like 28 more registers, but make do with 10 if that admits a second block.
    ample, tight = (
        _resident(elements, warps, 4 * tile.rows + 2 * tile.height + spare, target)
        for spare in (28, 10)
    )
    if not tight:
        return None
    kernel = mma_toeplitz_convolve(
        source,
        work.filters,
        dest,
        grid,
        work.conv.after,
        tile=tile,
        resident=max(ample, min(tight, 2)),
    )
    return Plan([Launch(kernel, grid.tiles * grid.channel_blocks.value, warps * WARP)])


def _weight_plan(work: Pass, shape: Shape, target: Target) -> Plan | None:
    x, dy, grid, tile = _tiling(work, shape, for_weights=True)
    height, pairs = _even_share(tile.height, shape.sums), ceil_div(tile.reach, 2)
    share = Share(height, _even_share(pairs, shape.sums // height))
    warps = math.prod(share.counts(tile)) * tile.groups
    # The sums, the chains on their way to them, dy and addresses.
    registers = 4 * height * share.pairs + 4 * min(height, tile.rows) + 2 * tile.rows + 36
    resident = _resident(share.elements(tile), warps, registers, target)
    if not resident:
        return None
    kernel = functools.partial(
        mma_toeplitz_grad_weight, x, dy, tile=tile, share=share, resident=resident
    )
    return work.plan_sums(grid, kernel, warps * WARP, resident, target)


def _even_share(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))


def mma_toeplitz(conv: Convolution, target: Target) -> Plan | Decline:
    for_weights = conv.for_weights
    work = _refusal(conv, target) or Pass.of(conv, conv.transposed)
    if isinstance(work, Decline):
        return work
    plan_of = _weight_plan if for_weights else _filter_plan
    plans = [plan for shape in _shapes(work, for_weights) if (plan := plan_of(work, shape, target))]
    if not plans:
        return Decline("no tile fits in shared memory and registers")
    return replace(plans[0], alternatives=lambda: plans[1:])
