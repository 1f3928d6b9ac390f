"""The weight gradient: for each tile of weights, a sum over pixels of outer products.

One of x and dy gives vectors and the other scalars. A task sums a group of pixels, a block at a
time, into totals of its own, and a second kernel adds the groups in a fixed order.
For dot products a step takes two pixels, and the scalars come with those already interleaved.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.dense.cpu.tiles import Stretches, Tile, Walk, accumulate, first_feature, repeated

BLOCK_PIXELS = 128


class Side(NamedTuple):
    """A flat array, with where each pixel starts and where each of a pixel's elements lies."""

    array: Any
    pixels: Walk
    elements: Walk


class Work(NamedTuple):
    """A task has a group of pixels and a stretch of panels."""

    pixels_per_group: Any
    stretches: Stretches
    sweeps: tuple[Any, ...]
    """For each side, the elements by which its prefetch moves on at each step."""


@kl.kernel
def weight_tiles(vectors: Side, scalars: Side, partials: kl.Out, work: Work, *, tile: Tile) -> None:
    """`partials` is (groups, vectors, scalars rounded up to whole tiles, lanes)."""
    group, stretch = kl.divmod(kl.task_id(), work.stretches.number)
    top, lanes, count = group * work.pixels_per_group, tile.lanes, scalars.elements.count
    bottom = kl.minimum(top + work.pixels_per_group, vectors.pixels.count)
    offsets = kl.local(kl.i64, 2, BLOCK_PIXELS)
    for start in kl.loop(top, bottom, BLOCK_PIXELS):
        pixels = kl.divmod(kl.minimum(BLOCK_PIXELS, bottom - start), tile.step)[0]
        first_step = kl.divmod(start, tile.step)[0]
        vectors.pixels.tabulate(start, pixels * tile.step, offsets[0])
        scalars.pixels.tabulate(first_step, pixels, offsets[1])
        next_blocks = [
            vectors.array.at(vectors.pixels.offset(start + BLOCK_PIXELS)),
            scalars.array.at(scalars.pixels.offset(first_step + pixels)),
        ]
        steps = kl.var(0 * pixels)
        for vector, width in work.stretches.panels(stretch, tile):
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
                    others = [offsets.load(0, pixel * tile.step + at) for at in range(tile.step)]
                    loaded = [
                        kl.interleave([column.load(other, lanes=lanes) for other in others])
                        for column in columns
                    ]
                    offset = offsets.load(1, pixel)
                    for row, own in zip(rows, sums, strict=True):
                        value = repeated(row.load(offset, lanes=tile.step), lanes)
                        for other, total in zip(loaded, own, strict=True):
                            accumulate(total, value, other)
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
