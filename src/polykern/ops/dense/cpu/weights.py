"""The weight gradient: for each tile of weights, a sum over pixels of outer products.

One of x and dy gives vectors and the other scalars. A task sums a group of pixels, a block at a
time, into totals of its own, and a second kernel adds the groups in a fixed order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.dense.cpu.kernels import Tile, Walk, Work, first_feature, panels_of

BLOCK_PIXELS = 128


class Side(NamedTuple):
    """A flat array, with where each pixel starts and where each of a pixel's elements lies."""

    array: Any
    pixels: Walk
    elements: Walk


@kl.kernel
def weight_tiles(vectors: Side, scalars: Side, partials: kl.Out, work: Work, *, tile: Tile) -> None:
    """`partials` is (groups, vectors, scalars rounded up to whole tiles, lanes)."""
    group, stretch = kl.divmod(kl.task_id(), work.stretches)
    top, lanes, count = group * work.rows_per_block, tile.lanes, scalars.elements.count
    bottom = kl.minimum(top + work.rows_per_block, vectors.pixels.count)
    offsets = kl.local(kl.i64, BLOCK_PIXELS, 2)
    for start in kl.loop(top, bottom, BLOCK_PIXELS):
        pixels = kl.minimum(BLOCK_PIXELS, bottom - start)
        for pixel in kl.loop(pixels):
            for at, side in enumerate((vectors, scalars)):
                offsets.store(pixel, at, side.pixels.offset(start + pixel))
        sides = vectors, scalars
        next_blocks = [side.array.at(side.pixels.offset(start + pixels)) for side in sides]
        steps = kl.var(0 * pixels)
        for vector, width in panels_of(work, stretch, tile):
            firsts = (
                first_feature(vector + at, lanes, vectors.elements.count) for at in range(width)
            )
            columns = [vectors.array.at(first) for first in firsts]
            for first in kl.loop(0, count, tile.rows):
                places = (kl.minimum(first + row, count - 1) for row in range(tile.rows))
                rows = [scalars.array.at(scalars.elements.offset(place)) for place in places]
                sums = [[kl.var(kl.zeros(partials.dtype, lanes)) for _ in columns] for _ in rows]
                for pixel in kl.loop(pixels):
                    for block, sweep in zip(next_blocks, work.sweeps, strict=True):
                        block.prefetch((steps.get() + pixel) * sweep)
                    loaded = [
                        column.load(offsets.load(pixel, 0), lanes=lanes) for column in columns
                    ]
                    offset = offsets.load(pixel, 1)
                    for row, own in zip(rows, sums, strict=True):
                        value = kl.splat(row.load(offset), lanes)
                        for other, total in zip(loaded, own, strict=True):
                            total.set(kl.fma(value, other, total.get()))
                steps.add(pixels)
                for at in range(width):
                    totals = partials[group, vector + at].at(first)
                    for number, own in enumerate(sums):
                        so_far = totals.load(number, 0, lanes=lanes, mask=start > top)
                        totals.store(number, 0, so_far + own[at].get())


@kl.kernel
def add_groups(
    partials: kl.In, dw: kl.Out, elements: Walk, per_task: kl.Value, *, lanes: int
) -> None:
    """`dw` has the axis that the vectors run along, and `elements` walks its others."""
    first = kl.task_id() * per_task
    for element in kl.loop(first, kl.minimum(first + per_task, elements.count)):
        row = dw.restride([1], [1]).at(elements.offset(element)).restride(dw.shape, dw.strides)
        for vector in kl.loop(partials.shape[1]):
            total = kl.var(partials.load(0, vector, element, 0, lanes=lanes))
            for group in kl.loop(1, partials.shape[0]):
                total.add(partials.load(group, vector, element, 0, lanes=lanes))
            row.store(first_feature(vector, lanes, dw.shape[0]), total.get().to(dw.dtype))
