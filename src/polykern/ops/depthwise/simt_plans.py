"""Choosing tiles and blocks for the GPU kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern.core.integers import ceil_div, clamp, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simt import slide_correlation, slide_filter
from polykern.ops.depthwise.simt_strips import Layout, Tile, Work
from polykern.ops.depthwise.stencils import Stencil, has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_MOST_REGISTERS = 215
_MOST_TAPS = 200
_MOST_STRIDE = 4
_MOST_REACH = 1 << 16
_MOST_TERMS = 4096


class Shape(NamedTuple):
    """The free choices of a schedule."""

    channels: int
    steps: int
    ahead: int
    threads: int
    piece: int = 1


def _shapes(conv: Convolution, planar: bool, role: str) -> list[Shape]:
    """Best first."""
    columns = conv.axes[1]
    if planar:
        piece = _widest_piece(conv)
        steps = max(piece // columns.stride, 1)
        return [Shape(1, steps, 1, 128, piece), Shape(1, 1, 1, 128)]
    widest = math.gcd(8 // conv.features.dtype.itemsize or 1, conv.channels)
    return [
        Shape(math.gcd(channels, widest), steps, 1, 128)
        for channels in ((4, 2, 1) if conv.taps <= 9 else (2, 1))
        for steps in (4, 2)
    ]


def _widest_piece(conv: Convolution) -> int:
    """How many columns of x one aligned access can take, with y's narrower by the stride."""
    columns = conv.axes[1]
    for piece in (4, 2):
        narrower = max(piece // columns.stride, 1)
        fits = columns.before == columns.usual_before and columns.stride in (1, 2)
        fits = fits and math.gcd(conv.image.alignment(), columns.size) % piece == 0
        if fits and math.gcd(conv.merged_features.alignment(), columns.out) % narrower == 0:
            return piece
    return 1


def _groups(count: int, lane_bytes: int, threads: int) -> int:
    """Threads across channels: few idle ones, and runs of memory long enough to fill sectors."""

    def efficiency(groups: int) -> float:
        size = threads // groups * groups
        run = groups * lane_bytes
        contiguous = 1.0 if groups == count else run / (round_up(run, 32) + 8)
        return contiguous * count / round_up(count, groups) * size / round_up(size, WARP)

    return max(range(1, min(count, WARP) + 1), key=efficiency)


def _tile(conv: Convolution, shape: Shape, planar: bool, transposed: bool) -> Tile:
    down, across = conv.axes
    pitch = down.dilation if down.stride == 1 else 1
    rows = Stencil.of(down._replace(dilation=down.dilation // pitch), 1, transposed)
    columns = Stencil.of(across, shape.steps, transposed)
    image = Layout(planar, shape.channels, shape.piece)
    features = Layout(planar, shape.channels * conv.multiplier, max(shape.piece // across.stride, 1))
    source, dest = (features, image) if transposed else (image, features)
    source = source._replace(skew=columns.place(across).source_start % source.piece)
    lane_bytes = shape.channels * conv.features.dtype.itemsize
    groups = 1 if planar else _groups(conv.channels // shape.channels, lane_bytes, shape.threads)
    return Tile(rows, columns, source, dest, conv.multiplier, groups, pitch, shape.ahead)


def _registers(conv: Convolution, tile: Tile) -> int:
    """An estimate of the 32-bit registers that hold data."""
    rows, columns = tile.rows, tile.columns
    fetched = rows.source_step * len(columns.sources) * tile.source.lanes
    unfinished = tile.depth * rows.dest_step * columns.dests * tile.lanes
    in_flight = fetched * tile.ahead // (2 if tile.source.lanes > 1 else 1)
    return ((conv.taps + 1) * tile.lanes + unfinished + fetched + in_flight) * conv.real.itemsize // 4


def _choose(conv: Convolution, role: str) -> tuple[Tile, int] | Decline:
    """A tile, and the threads of a block."""
    if conv.is_empty:
        return Decline("an array is empty")
    if conv.taps > _MOST_TAPS or any(axis.stride > _MOST_STRIDE for axis in conv.axes):
        return Decline(f"takes up to {_MOST_TAPS} taps and strides up to {_MOST_STRIDE}")
    if any(max(axis.span, axis.before, axis.after) > _MOST_REACH for axis in conv.axes):
        return Decline(f"takes filters and padding that span up to {_MOST_REACH} pixels")
    planar = not has_adjacent_channels(conv.image)
    for shape in _shapes(conv, planar, role):
        tile = _tile(conv, shape, planar, role == "grad_input")
        if _registers(conv, tile) <= _MOST_REGISTERS:
            return tile, shape.threads // tile.groups * tile.groups
    return Decline("the filter and its unfinished rows do not fit in a thread's registers")


def _arranged(array: View, layout: Layout) -> View:
    if layout.planar:
        return array.aligned(layout.piece)
    array = array.permute(0, 2, 3, 1)
    # The step between columns is the layer's channel count, and makes offsets immediate.
    pinned = [2] if array.is_dense(3) else []
    return array.aligned(layout.lanes).pin(strides=pinned)


def _band_steps(steps: int, columns_of_threads: int, tile: Tile, target: Target) -> int:
    """Cut the rows into bands until the GPU is full, but keep bands long beside their overlap."""
    wanted = ceil_div(target.processors * 2048, columns_of_threads)
    return ceil_div(steps, clamp(wanted, 1, steps // (2 * tile.depth + 1)))


def _work(conv: Convolution, tile: Tile, target: Target) -> Work:
    axes: tuple[Axis, ...] = conv.axes
    rows = Stencil.of(axes[0], 1, tile.rows.transposed).place(axes[0])
    rows = rows._replace(steps=ceil_div(rows.steps, tile.pitch))
    columns = tile.columns.place(axes[1])
    strips = ceil_div(columns.steps, tile.columns.steps)
    groups = conv.channels * conv.multiplier // tile.lanes
    whole_strips = conv.batch * tile.pitch * strips
    band_steps = _band_steps(rows.steps, whole_strips * groups, tile, target)
    bands = ceil_div(rows.steps, band_steps)
    items = whole_strips * bands
    return Work(items, items, bands, band_steps, strips, ceil_div(groups, tile.groups), rows, columns)


def _plan_filter(conv: Convolution, target: Target, role: str) -> Plan | Decline:
    chosen = _choose(conv, role)
    if isinstance(chosen, Decline):
        return chosen
    tile, threads = chosen
    source, dest = conv.image, conv.merged_features
    if tile.rows.transposed:
        source, dest = dest, source
    source, dest = _arranged(source, tile.source), _arranged(dest, tile.dest)
    work = _work(conv, tile, target)
    blocks = ceil_div(work.items, threads // tile.groups) * work.channel_blocks
    kernel = slide_filter(source, conv.weight, conv.bias, dest, work, tile=tile)
    return Plan([Launch(kernel, blocks, threads)])


@forward.planner("simt")
def sliding_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, "forward")


@grad_input.planner("simt")
def sliding_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, "grad_input")


def _turns(work: Work, tile: Tile, threads: int, target: Target) -> int:
    """Items for each worker. Adding up a block's sums costs about as much as a few rows."""
    return max(1, work.items * work.channel_blocks * tile.groups // (target.processors * 1024))


@grad_weight.planner("simt")
def sliding_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    chosen = _choose(conv, "grad_weight")
    if isinstance(chosen, Decline):
        return chosen
    tile, threads = chosen
    work, workers = _work(conv, tile, target), threads // tile.groups
    turns = clamp(_turns(work, tile, threads, target), 1, _MOST_TERMS // (work.band_steps * tile.columns.steps))
    chunks = min(ceil_div(work.items, workers * turns), most_chunks(conv))
    partials = partial_sums(conv, chunks)
    x, dy = _arranged(conv.image, tile.source), _arranged(conv.merged_features, tile.dest)
    kernel = slide_correlation(x, dy, partials, work._replace(workers=chunks * workers), tile=tile)
    return plan_with_total(conv, target, partials, Launch(kernel, chunks * work.channel_blocks, threads))
