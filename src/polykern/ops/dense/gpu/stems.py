"""The forward pass of a stem: a small 2-D filter over an image of up to four channels.

Gathering each patch from global memory costs more instructions than the layer's traffic can hide.
So a block copies its piece of the image to shared memory once, rounded, with four channels to a
pixel. A pixel is then one thread's part of a row of `mma`, and a tap is an offset:

    thread 4 g + t has pixels g and g + 8 of a row of 16, and taps t, t + 4 and so on
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, lesser, typical
from polykern.core.targets import WARP, Target
from polykern.lang.scheduling import Lookahead, keep_loads_ahead, keep_resident
from polykern.ops.dense.gpu.feeds import Place
from polykern.ops.dense.gpu.operands import LANES, Staged, Window
from polykern.ops.dense.gpu.results import STEP, Biases, Grid, Results, Walk, rows_of
from polykern.ops.stages.stage import Total

THREADS = 256
_WARPS, _WIDTH, _CHANNELS = THREADS // WARP, 16, 4
_MOST_PIXELS = 8 * THREADS  # of the image, which pass through registers
_MOST_STRIPS, _MOST_TAPS, _MOST_FRAGMENTS = 4, 49, 28
_RESIDENT, _MOST_UNROLLED_STEPS = 2, 7


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    dtype: kl.DType
    window: Window
    strips: int
    rows: int
    """Of the result, for each warp."""

    @property
    def size(self) -> tuple[int, int]:
        return self.rows * _WARPS, _WIDTH

    @property
    def piece(self) -> list[int]:
        """The size of what it reads."""
        window = self.window
        axes = zip(self.size, window.shape[1:], window.strides, window.dilations, strict=True)
        return [(n - 1) * stride + (taps - 1) * gap + 1 for n, taps, stride, gap in axes]


def suits(window: Window, features: int) -> bool:
    (channels, *taps), strips = window.shape, ceil_div(features, STEP)
    return (
        len(taps) == 2
        and channels <= _CHANNELS
        and math.prod(taps) <= _MOST_TAPS
        and strips <= _MOST_STRIPS
        and strips * ceil_div(math.prod(taps), 4) <= _MOST_FRAGMENTS
        and math.prod(Tile(kl.f16, window, strips, 1).piece) <= _MOST_PIXELS
    )


def tiled(
    window: Window,
    shape: Sequence[int],
    dtype: kl.DType,
    after: Staged,
    totals: Sequence[Total],
    target: Target,
) -> tuple[Tile, Grid, int] | None:
    """For a result of this shape, if the layer suits the kernel. Also gives a block's threads."""
    images, features, *size = shape
    if not suits(window, features) or after.streams:
        return None
    room, tile = _RESIDENT * target.processors, Tile(dtype, window, ceil_div(features, STEP), 2)
    fills = typical(images * size[0] * size[1]) >= room * math.prod(tile.size)
    if not fills or math.prod(tile.piece) > _MOST_PIXELS:
        tile = tile._replace(rows=1)
    count = images * ceil_div(size[0], tile.size[0]) * ceil_div(size[1], _WIDTH)
    return tile, Grid(size[0] * size[1], 1, None, count, lesser(count, room), 1), THREADS


@kl.kernel
def dense_stem_simt(
    x: Staged,
    weight: kl.In,
    bias: kl.In | None,
    after: Staged,
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    grid: Grid,
    *,
    tile: Tile,
    totals: tuple[Total, ...],
) -> None:
    """The images of the stage's arrays are apart. `grid.runs` counts the blocks' tiles."""
    keep_resident(_RESIDENT)
    keep_loads_ahead()
    window, (height, width), walk = tile.window, x.size, Walk(grid, _WIDTH, by_image=False)
    counts = [kl.divmod(n + (own - 1), own)[0] for n, own in zip(x.size, tile.size, strict=True)]

    def corner(number: kl.Value) -> list[kl.Value]:
        image, down, across = kl.unravel(number, None, *counts)
        return [image, down * tile.size[0], across * _WIDTH]

    coming = Lookahead(_pixels(x.operands[0], corner(kl.task_id()), True, tile))
    fragments = _weight_fragments(weight, tile)
    biases = Biases(bias, 0, tile.strips * STEP, tile.dtype)
    results = Results(after, stored, partials, totals, walk, tile.strips, weight.shape[0])
    piece = kl.local(tile.dtype, *tile.piece, _CHANNELS, aligned=_CHANNELS)
    taps = []
    for first in range(0, math.prod(window.shape[1:]), 4):
        down, across = kl.divmod(first + walk.t, window.shape[2])
        row = walk.warp_row * window.strides[0] + down * window.dilations[0]
        column = walk.g * window.strides[1] + across * window.dilations[1]
        taps.append((piece.at(row, column, 0), down < window.shape[1]))
    # Unrolled, the rows would share a large filter's fragments, which then overflow the registers.
    rows: Any = range if len(taps) <= _MOST_UNROLLED_STEPS else kl.loop

    for number in kl.loop(kl.task_id(), grid.runs, grid.row_blocks):
        for (row, column, exists), channels in zip(_places(tile), coming.get(), strict=True):
            padding = [kl.zeros(channels[0].dtype)] * (_CHANNELS - len(channels))
            piece.store(row, column, 0, kl.vector(channels + padding).to(tile.dtype), mask=exists)
        later = number + grid.row_blocks
        coming.swap(_pixels(x.operands[0], corner(later), later < grid.runs, tile))
        kl.barrier()
        image, top, left = corner(number)
        for lower in rows(0, tile.size[0], _WARPS):
            row, factors = top + lower + walk.warp_row, []
            for tap, exists in taps:
                places = [(lower * window.strides[0], at * window.strides[1], 0) for at in (0, 8)]
                pair = [
                    tap.load(*at, lanes=_CHANNELS, mask=exists).bitcast(kl.u32) for at in places
                ]
                factors.append(kl.interleave(pair).bitcast(tile.dtype))
            end = kl.where(row < height, (row + 1) * width, 0)
            here = Place(image, row * width + left + walk.g, end)
            for strip in range(tile.strips):
                sums = _multiply(factors, fragments[strip], biases.totals(strip, 1, walk))
                results.store(
                    here, strip, results.evaluate(here, strip, rows_of(sums, 0), [{}] * 2)
                )
        kl.barrier()
    results.end()


def _places(tile: Tile) -> list[tuple[kl.Value, kl.Value, kl.Value]]:
    """The rows and columns of a piece that this thread copies, and whether each exists."""
    numbers = [kl.thread_id() + at for at in range(0, math.prod(tile.piece), THREADS)]
    return [(*kl.divmod(at, tile.piece[1]), at < math.prod(tile.piece)) for at in numbers]


def _pixels(
    x: kl.In, corner: Sequence[kl.Value], exists: kl.Condition, tile: Tile
) -> list[list[kl.Value]]:
    """The channels of this thread's pixels, for the tile at an image, row and column."""
    window, found = tile.window, []
    axes = zip(corner[1:], window.strides, window.padding, strict=True)
    top, left = (at * stride - padding for at, stride, padding in axes)
    for row, column, is_own in _places(tile):
        inside = kl.within(top + row, x.shape[2]) & kl.within(left + column, x.shape[3])
        offset = (top + row) * x.strides[2] + (left + column) * x.strides[3]
        pixel = x[corner[0]].restride([1, 1], [1, x.strides[1]])[offset]
        mask = inside & is_own & exists
        found.append([pixel.load(at, mask=mask) for at in range(window.shape[0])])
    return found


def _weight_fragments(weight: kl.In, tile: Tile) -> kl.Array:
    """As (strip, four taps, half of the strip, thread, lane), with the columns as in `products`."""
    channels, *taps = tile.window.shape
    shape = tile.strips, ceil_div(math.prod(taps), 4), 2, WARP
    fragments = kl.local(tile.dtype, *shape, LANES, aligned=LANES)
    for item in kl.loop(kl.thread_id(), math.prod(shape), THREADS):
        strip, step, half, g, t = kl.unravel(item, *shape[:3], 8, 4)
        (down, across), lanes = kl.divmod(4 * step + t, taps[1]), []
        for part, channel in (divmod(lane, _CHANNELS) for lane in range(LANES)):
            column = strip * STEP + g // 2 * LANES + 4 * half + 2 * part + g % 2
            exists = (column < weight.shape[0]) & (down < taps[0]) & (channel < channels)
            lanes.append(weight.load(column, channel, down, across, mask=exists))
        fragments.store(strip, step, half, 4 * g + t, 0, kl.vector(lanes).to(tile.dtype))
    return fragments


def _multiply(factors: Sequence[kl.Value], fragments: kl.Array, start: kl.Value) -> kl.Value:
    sums = [start[4 * part :][:4] for part in range(4)]
    for step, left in enumerate(factors):
        for half in range(2):
            right = fragments.load(step, half, kl.thread_id() % WARP, 0, lanes=LANES)
            for part, columns in enumerate((right[:4], right[4:]), 2 * half):
                sums[part] = kl.mma(left, columns, sums[part])
    return kl.concat(sums)
