"""Choosing tiles for large filters without tensor cores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from polykern.core.targets import Target
from polykern.core.views import ALIGNMENT, View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.boxes import Walked
from polykern.ops.depthwise.gpu.large_filters.kernels import (
    PlaneTile,
    large_filters_convolve,
    large_filters_grad_weight,
)
from polykern.ops.depthwise.gpu.tiling_plans import Pass
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 128
# The sliding kernels are as fast while a filter fits their registers: up to 11x11 in float32.
_SLIDING_BYTES = 11 * 11 * 4
_STRIP_BYTES = 64
_CHANNELS_AND_ROWS = (4, 16), (2, 32), (1, 32)
_MOST_RESIDENT = 4


def _tiles(work: Pass) -> Iterator[tuple[PlaneTile, Walked[View, int], Walked[View, int]]]:
    """Best first. Fewer channels to a tile take less shared memory, but read shorter pieces."""
    conv, (_, _, _, width) = work.conv, work.dest.shape
    strip, lanes = _STRIP_BYTES // conv.real.itemsize, ALIGNMENT // conv.real.itemsize
    skew = 0 if has_adjacent_channels(work.source) else -work.left % lanes
    narrow_or_not = (True, False) if width <= strip else (False,)
    for narrow, (channels, rows) in itertools.product(narrow_or_not, _CHANNELS_AND_ROWS):
        strips = _THREADS // (channels * rows)
        images, strips = (strips, 1) if narrow else (1, strips)
        source, source_walk = Walked.of(work.source, lanes, channels)
        dest, dest_walk = Walked.of(work.dest, lanes, channels)
        shape = images, channels, rows, strips, strip
        yield (
            PlaneTile(conv.rounding, *work.taps, skew, *shape, source_walk, dest_walk),
            source,
            dest,
        )


def large_filters(conv: Convolution, target: Target) -> Plan | Decline:
    if target.threads < _THREADS:
        return Decline(f"needs blocks of {_THREADS} threads")
    if conv.taps * conv.real.itemsize <= _SLIDING_BYTES:
        return Decline(f"takes more than {_SLIDING_BYTES // conv.real.itemsize} taps")
    work = Pass.of(conv, conv.transposed)
    if isinstance(work, Decline):
        return work
    for tile, source, dest in _tiles(work):
        if conv.for_weights:
            elements = max(tile.source_box.size + tile.dest_box.size, tile.terms(_THREADS).size)
        else:
            elements = tile.source_box.size + math.prod(tile.filter_shape)
        resident = target.resident_blocks(shared_bytes=elements * conv.real.itemsize)
        if not resident or tile.channels * tile.height > _THREADS:
            continue
        grid = work.grid(tile.dest_box, tile.skew, tile.lanes)
        if conv.for_weights:
            kernel = functools.partial(large_filters_grad_weight, source, dest, tile=tile)
            return work.plan_sums(grid, kernel, _THREADS, min(resident, _MOST_RESIDENT), target)
        launch = large_filters_convolve(
            source, work.filters, work.operand, dest, grid, conv.after, tile=tile
        )
        return Plan([Launch(launch, grid.tiles * grid.channel_blocks.value, _THREADS)])
    return Decline("a tile does not fit in shared memory")
