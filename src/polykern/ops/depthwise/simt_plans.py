"""Choosing tiles and blocks for the GPU kernels.

The rules are fitted to the layers of `polykern bench depthwise` on Hopper GPUs, where they come
within 5% of the best tile and band for each layer, on average.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern.core.integers import ceil_div, clamp, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simt import slide_correlation, slide_filter
from polykern.ops.depthwise.simt_strips import Layout, Tile, Work
from polykern.ops.depthwise.stencils import Stencil, channels_last, has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 128
_MOST_REGISTERS = 215
_MOST_TAPS = 200
_MOST_STRIDE = 4
_MOST_REACH = 1 << 16
_MOST_TERMS = 4096
# (threads wanted on a processor, shortest band): long bands, unless the GPU would stand idle.
_BANDS = ((1024, 28), (256, 4))
_LONGEST_BAND = 64


class Shape(NamedTuple):
    """The free choices of a schedule."""

    channels: int
    steps: int
    ahead: int
    piece: int = 1


def _planar_shapes(conv: Convolution) -> list[Shape]:
    piece, stride = _widest_piece(conv), conv.axes[1].stride
    steps = max(piece // stride, 1)
    wider = 4 if piece > 1 and conv.taps > 25 else 2
    shapes = [Shape(1, max(steps, wider), ahead, piece) for ahead in (2, 1)]
    return [*shapes, Shape(1, 2, 1), Shape(1, 1, 1)]


def _widest_piece(conv: Convolution) -> int:
    """How many columns of x one aligned access can take, with y's narrower by the stride.

    There are only three answers, so that all image sizes share three kernels.
    """
    columns = conv.axes[1]
    for piece in (4, 2):
        narrower = max(piece // columns.stride, 1)
        fits = columns.before == columns.usual_before and columns.stride in (1, 2)
        fits = fits and math.gcd(conv.image.alignment(), columns.size) % piece == 0
        if fits and math.gcd(conv.merged_features.alignment(), columns.out) % narrower == 0:
            return piece
    return 1


def _channel_shapes(conv: Convolution, for_weights: bool) -> list[Shape]:
    """Small filters want many loads in flight, and large ones few registers for each channel."""
    columns = conv.axes[1]
    sevens = round_up(columns.out, 7) <= round_up(columns.out, 4)
    if columns.stride > 1:
        shapes = [Shape(2, 4, 1), Shape(2, 2, 1)]
    elif conv.taps <= 9:
        shapes = [Shape(4, 4, 2)] * for_weights + [Shape(2, 4, 3), Shape(2, 4, 1)]
    elif conv.taps <= 25:
        shapes = [Shape(2, 7, 1) if sevens else Shape(2, 4, 2)]
    else:
        shapes = [Shape(1, 7 if sevens else 8, 1)] * (not for_weights)
    shapes += [Shape(1, 4, 1), Shape(1, 2, 1), Shape(1, 1, 1)]
    widest = math.gcd(8 // conv.features.dtype.itemsize, conv.channels)
    return [shape._replace(channels=math.gcd(shape.channels, widest)) for shape in shapes]


def _groups(count: int, lane_bytes: int) -> int:
    """Threads across channels: few idle ones, and runs of memory long enough to fill sectors."""

    def efficiency(groups: int) -> float:
        size = _THREADS // groups * groups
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
    features = Layout(
        planar, shape.channels * conv.multiplier, max(shape.piece // across.stride, 1)
    )
    source, dest = (features, image) if transposed else (image, features)
    source = source._replace(skew=columns.place(across).source_start % source.piece)
    lane_bytes = shape.channels * conv.features.dtype.itemsize
    groups = 1 if planar else _groups(conv.channels // shape.channels, lane_bytes)
    return Tile(rows, columns, source, dest, conv.multiplier, groups, pitch, shape.ahead)


def _registers(conv: Convolution, tile: Tile) -> int:
    """An estimate of the 32-bit registers that hold data."""
    rows, columns = tile.rows, tile.columns
    fetched = rows.source_step * len(columns.sources) * tile.source.lanes
    unfinished = tile.depth * rows.dest_step * columns.dests * tile.lanes
    in_flight = fetched * tile.ahead // (2 if tile.source.lanes > 1 else 1)
    return (
        ((conv.taps + 1) * tile.lanes + unfinished + fetched + in_flight) * conv.real.itemsize // 4
    )


def _choose(conv: Convolution, role: str) -> tuple[Tile, int] | Decline:
    """A tile, and the threads of a block."""
    if conv.is_empty:
        return Decline("an array is empty")
    if conv.taps > _MOST_TAPS or any(axis.stride > _MOST_STRIDE for axis in conv.axes):
        return Decline(f"takes up to {_MOST_TAPS} taps and strides up to {_MOST_STRIDE}")
    if any(max(axis.span, axis.before, axis.after) > _MOST_REACH for axis in conv.axes):
        return Decline(f"takes filters and padding that span up to {_MOST_REACH} pixels")
    planar = not has_adjacent_channels(conv.image)
    for shape in _planar_shapes(conv) if planar else _channel_shapes(conv, role == "grad_weight"):
        tile = _tile(conv, shape, planar, role == "grad_input")
        if _registers(conv, tile) <= _MOST_REGISTERS:
            return tile, _THREADS // tile.groups * tile.groups
    return Decline("the filter and its unfinished rows do not fit in a thread's registers")


def _arranged(array: View, layout: Layout) -> View:
    if layout.planar:
        return array.aligned(layout.piece)
    return channels_last(array).aligned(layout.lanes)


def _band_steps(steps: int, threads_a_band: int, target: Target) -> int:
    counts = [
        min(ceil_div(target.processors * wanted, threads_a_band), steps // shortest)
        for wanted, shortest in _BANDS
    ]
    return ceil_div(steps, max(*counts, ceil_div(steps, _LONGEST_BAND)))


def _work(conv: Convolution, tile: Tile, target: Target) -> Work:
    axes = conv.axes
    rows = Stencil.of(axes[0], 1, tile.rows.transposed).place(axes[0])
    rows = rows._replace(steps=ceil_div(rows.steps, tile.pitch))
    columns = tile.columns.place(axes[1])
    strips = ceil_div(columns.steps, tile.columns.steps)
    groups = conv.channels * conv.multiplier // tile.lanes
    whole_strips = conv.batch * tile.pitch * strips
    band_steps = _band_steps(rows.steps, whole_strips * groups, target)
    bands = ceil_div(rows.steps, band_steps)
    items = whole_strips * bands
    return Work(
        items, items, bands, band_steps, strips, ceil_div(groups, tile.groups), rows, columns
    )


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


@grad_weight.planner("simt")
def sliding_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    chosen = _choose(conv, "grad_weight")
    if isinstance(chosen, Decline):
        return chosen
    tile, threads = chosen
    work, workers = _work(conv, tile, target), threads // tile.groups
    # Adding up a block's sums costs as much as a few rows, so a worker takes several items.
    turns = ceil_div(work.items * work.channel_blocks * tile.groups, target.processors * 2048)
    turns = clamp(turns, 1, _MOST_TERMS // (work.band_steps * tile.columns.steps))
    chunks = min(ceil_div(work.items, workers * turns), most_chunks(conv))
    partials = partial_sums(conv, chunks)
    x, dy = _arranged(conv.image, tile.source), _arranged(conv.merged_features, tile.dest)
    kernel = slide_correlation(x, dy, partials, work._replace(workers=chunks * workers), tile=tile)
    return plan_with_total(
        conv, target, partials, Launch(kernel, chunks * work.channel_blocks, threads)
    )
