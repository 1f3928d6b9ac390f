"""Choosing tiles and blocks for the GPU kernels.

The rules are fitted to the layers of `polykern bench depthwise` on Hopper GPUs, where they come
close to the best tile and band for each layer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern.core.integers import ceil_div, clamp, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simt import slide_correlation, slide_filter
from polykern.ops.depthwise.simt_strips import Layout, Tile, Work
from polykern.ops.depthwise.stencils import Stencil, channels_last, has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 128
# Of a thread's 255; the rest hold addresses, of which the weight gradient has more.
_MOST_REGISTERS = {False: 215, True: 200}
_MOST_TAPS = 200
_MOST_TERMS = 4096
_LONGEST_BAND = 64


class Shape(NamedTuple):
    """The free choices of a schedule."""

    channels: int
    steps: int
    ahead: int
    piece: int = 1


def _planar_shapes(conv: Convolution, for_weights: bool) -> list[Shape]:
    """A strip much wider than a piece would scatter each store over many sectors."""
    piece, stride = _widest_piece(conv), min(conv.axes[1].stride, 2)
    if piece == 1:
        shapes = []
    elif conv.taps <= 9:
        shapes = [Shape(1, piece // stride, 4 if stride == 1 else 3, piece)]
    else:
        pieces = 2 if piece == 4 or for_weights or conv.taps > 25 else 1
        shapes = [Shape(1, pieces * piece // stride, 2, piece), Shape(1, piece // stride, 1, piece)]
    return shapes + [Shape(1, 2, 1)] * (conv.taps > 9) + [Shape(1, 1, 1)]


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
    if columns.stride > 1 and conv.taps <= 9:
        shapes = [Shape(4, 2, 3), Shape(2, 2, 1)]
    elif columns.stride > 1:
        shapes = [Shape(2, 7, 1) if for_weights and sevens else Shape(2, 4, 2), Shape(2, 2, 1)]
    elif conv.taps <= 9:
        best = Shape(2, 7, 3) if sevens else Shape(4, 4, 2) if for_weights else Shape(2, 4, 3)
        shapes = [best, Shape(2, 4, 1)]
    elif conv.taps <= 25:
        shapes = [Shape(2, 7 if sevens else 4, 2)]
    else:
        shapes = [Shape(1, 7 if sevens else 8, 2 if for_weights else 1)]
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


def _registers(conv: Convolution, tile: Tile, for_weights: bool) -> int:
    """An estimate of the 32-bit registers that hold data."""

    def while_loading(pixels: int, layout: Layout, array: View) -> int:
        together = layout.piece if layout.planar else layout.lanes
        return pixels * layout.lanes * max(array.dtype.itemsize, 4 // together) // 4

    rows, columns = tile.rows, tile.columns
    pixels = rows.source_step * len(columns.sources)
    in_flight = while_loading(pixels, tile.source, conv.features if rows.transposed else conv.image)
    in_flight += while_loading(columns.dests, tile.dest, conv.features) * for_weights
    unfinished = tile.depth * rows.dest_step * columns.dests
    computing = (conv.taps + 1 + unfinished) * tile.lanes + pixels * tile.source.lanes
    return computing * conv.real.itemsize // 4 + in_flight * tile.ahead


def _choose(conv: Convolution, role: str) -> tuple[Tile, int] | Decline:
    """A tile, and the threads of a block."""
    if declined := beyond_tuning(conv, ranks=(2,), activations=False):
        return declined
    if conv.taps > _MOST_TAPS:
        return Decline(f"takes up to {_MOST_TAPS} taps")
    planar = not has_adjacent_channels(conv.image)
    for_weights = role == "grad_weight"
    for shape in (_planar_shapes if planar else _channel_shapes)(conv, for_weights):
        for ahead in range(shape.ahead, 0, -1):
            tile = _tile(conv, shape._replace(ahead=ahead), planar, role == "grad_input")
            if _registers(conv, tile, for_weights) <= _MOST_REGISTERS[for_weights]:
                return tile, _THREADS // tile.groups * tile.groups
    return Decline("the filter and its unfinished rows do not fit in a thread's registers")


def _arranged(array: View, layout: Layout) -> View:
    if layout.planar:
        return array.aligned(layout.piece)
    return channels_last(array).aligned(layout.lanes)


def _band_steps(steps: int, threads_a_band: int, shortest: int, target: Target) -> int:
    """Bands fill the GPU several times over, and get very short only if it would stand idle."""
    counts = [
        min(ceil_div(target.processors * threads, threads_a_band), steps // rows)
        for threads, rows in ((4096, shortest), (256, 4))
    ]
    return ceil_div(steps, max(*counts, ceil_div(steps, _LONGEST_BAND)))


def _work(conv: Convolution, tile: Tile, shortest_band: int, target: Target) -> Work:
    axes = conv.axes
    rows = Stencil.of(axes[0], 1, tile.rows.transposed).place(axes[0])
    rows = rows._replace(steps=ceil_div(rows.steps, tile.pitch))
    columns = tile.columns.place(axes[1])
    strips = ceil_div(columns.steps, tile.columns.steps)
    groups = conv.channels * conv.multiplier // tile.lanes
    whole_strips = conv.batch * tile.pitch * strips
    band_steps = _band_steps(rows.steps, whole_strips * groups, shortest_band, target)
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
    source, dest = conv.source_and_dest(tile.rows.transposed)
    source, dest = _arranged(source, tile.source), _arranged(dest, tile.dest)
    # Small filters wait for memory, and short bands keep a block's accesses close together.
    shortest_band = 14 // tile.rows.dest_step if conv.taps <= 9 or tile.rows.dest_step > 1 else 28
    work = _work(conv, tile, shortest_band, target)
    blocks = ceil_div(work.items, threads // tile.groups) * work.channel_blocks
    kernel = slide_filter(source, conv.weight, conv.bias, dest, work, tile=tile, like=conv.rounding)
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
    work, workers = _work(conv, tile, 28, target), threads // tile.groups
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
