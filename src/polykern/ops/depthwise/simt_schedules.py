"""A pass as the GPU kernels see it, the free choices of running it, and what follows from both."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from polykern.core.integers import ceil_div, round_up
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.partials import most_chunks
from polykern.ops.depthwise.simt_planes import Planes
from polykern.ops.depthwise.simt_strips import Arrays, Layout, Tile, Work
from polykern.ops.depthwise.stencils import Stencil, has_adjacent_channels


class Job(NamedTuple):
    """One pass, or both gradients, with two or three spatial axes."""

    filtering: Convolution | None
    """The forward pass, or if `transposed` the input gradient."""
    correlation: Convolution | None
    """The weight gradient."""
    transposed: bool

    @classmethod
    def of(
        cls, filtering: Convolution | None, correlation: Convolution | None, transposed: bool
    ) -> Job:
        job = cls(filtering, correlation, transposed)
        if len(job.conv.axes) > 1:
            return job
        lift = _batch_as_rows if job.planar else lambda conv: conv.with_unit_axis(1)
        return cls(filtering and lift(filtering), correlation and lift(correlation), transposed)

    @property
    def conv(self) -> Convolution:
        return self.correlation or self.filtering  # type: ignore[return-value]

    @property
    def planar(self) -> bool:
        return not has_adjacent_channels(self.conv.image)

    @property
    def arrays(self) -> Arrays:
        source, other = self.conv.source_and_dest(self.transposed)
        dest = self.filtering and self.filtering.source_and_dest(self.transposed)[1]
        return Arrays(source, other if self.correlation else self.conv.merged_upstream, dest)


def _batch_as_rows(conv: Convolution) -> Convolution:
    """A channel's sequences as the rows of one image, so that a thread reuses its filter."""

    def swapped(array: View) -> View:
        return array.permute(-2, *range(1, array.ndim - 2), 0, -1)

    lifted = conv.with_unit_axis(0)
    return replace(
        lifted,
        image=swapped(lifted.image),
        features=swapped(lifted.features),
        upstream=lifted.upstream and swapped(lifted.upstream),
        axes=(Axis(conv.batch, 1, 1, 1, 0, 0, 0), *conv.axes),
    )


class Schedule(NamedTuple):
    """`Tile` describes the choices that pass straight to it."""

    channels: int
    """Of one thread."""
    columns: int
    """The steps across a strip."""
    ahead: int
    far: int = 0
    unrolled: int = 0
    resident: int = 0
    """How many blocks a processor's registers must hold, if the assembler may not choose."""
    threads: int = 128
    groups: int = 1
    """A block's threads across channels."""
    band: int = 0
    """The steps down a strip."""
    turns: int = 1
    """How many items each thread takes, one after another."""
    images: int = 0
    """How many a block stages in shared memory at a time, if it does."""
    bands: int = 0
    """Of each staged plane, if it is not staged whole."""


# With fewer unfinished rows than this, a branch costs more than the work that it skips.
_DEPTH_WORTH_BRANCHING = 4
_PRODUCTS_WORTH_BRANCHING = 32


def tile_of(job: Job, schedule: Schedule) -> Tile:
    conv, transposed, arrays = job.conv, job.transposed, job.arrays
    *deep, down, across = conv.axes
    pitch = down.dilation if down.stride == 1 else 1
    rows = Stencil.of(down._replace(dilation=down.dilation // pitch), 1, transposed)
    columns = Stencil.of(across, schedule.columns, transposed)
    place = columns.place(across)
    strips = ceil_div(place.steps, columns.steps)
    sides = (
        (arrays.source, columns.steps * columns.source_step, -place.source_start, transposed),
        (arrays.dest or arrays.other, columns.dests, -place.dest_start, not transposed),
    )
    exact = place.dest_start == 0 and all(a.shape[-1] == strips * cell for a, cell, *_ in sides)

    def layout(array: View, cell: int, lead: int, is_features: bool) -> Layout:
        piece = 1
        if job.planar:
            widest = flat(array).vector if schedule.images else array.alignment()
            piece = math.gcd(cell, array.shape[-1], widest, place.dest_start)
        lanes = schedule.channels * (conv.multiplier if is_features else 1)
        if exact:
            return Layout(job.planar, lanes, piece, cell, lead, range(lead, lead + cell))
        return Layout(job.planar, lanes, piece, piece, lead % piece, range(cell))

    tile = Tile(
        Stencil.of(deep[0], 1, transposed) if deep else None,
        rows,
        columns,
        *(layout(*side) for side in sides),
        conv.multiplier,
        pitch,
        exact,
        exact and strips == 1,
        schedule.ahead,
        schedule.far,
        schedule.unrolled,
        False,
    )
    deep_enough = tile.depth >= _DEPTH_WORTH_BRANCHING or down.taps >= 5
    branches = deep_enough and products(tile) >= _PRODUCTS_WORTH_BRANCHING * tile.depth
    return tile._replace(branches=branches and not tile.unrolled)


def products(tile: Tile) -> int:
    """The multiply-adds of one step of one pass."""
    return tile.taps[0] * tile.rows.taps * len(tile.column_links) * tile.lanes


def work_of(job: Job, schedule: Schedule, tile: Tile) -> Work:
    *deep, down, across = job.conv.axes
    rows, columns = Stencil.of(down, 1, job.transposed).place(down), tile.columns.place(across)
    bands = schedule.bands or ceil_div(rows.steps, schedule.band * tile.pitch)
    strips = ceil_div(columns.steps, schedule.columns)
    return Work(schedule.band, bands, strips, deep[0].before if deep else 0, rows, columns)


class Division(NamedTuple):
    """How the work goes to blocks."""

    parts: int
    """A staged plane's slabs, or else the destination's layers."""
    items: int
    """Of each block of channels: a staging block's turns, or else threads' bands."""
    chunks: int
    """The blocks that share them."""
    channel_blocks: int


def division_of(job: Job, schedule: Schedule, tile: Tile, work: Work) -> Division:
    conv = job.conv
    if schedule.images:
        parts = ceil_div(work.rows.steps, work.bands * schedule.band * tile.pitch)
        items = turns = ceil_div(conv.batch, schedule.images) * parts
    else:
        parts = (conv.axes[0].size if job.transposed else conv.axes[0].out) if tile.layers else 1
        items = conv.batch * parts * work.bands * tile.pitch * work.strips
        turns = ceil_div(items, schedule.threads // schedule.groups)
    chunks = ceil_div(turns, schedule.turns)
    if job.correlation:
        chunks = min(chunks, most_chunks(conv))
    channel_blocks = ceil_div(conv.channels, schedule.channels * schedule.groups)
    return Division(parts, items, chunks, channel_blocks)


def flat(array: View) -> View:
    """Dense images as rows, whose length is a multiple of their alignment."""
    length = math.prod(array.shape[1:])
    return array.restride((array.shape[0], length), (array.strides[0], 1)).aligned(length)


def staged_planes(job: Job, schedule: Schedule, tile: Tile) -> Arrays:
    rows, steps = tile.rows, schedule.bands * schedule.band

    def planes(array: View, layout: Layout, slab_rows: int) -> Planes:
        runs, (height, width) = flat(array), array.shape[2:]
        length = unit = schedule.groups * layout.lanes * height * width
        if schedule.bands:
            length, unit = min(slab_rows * tile.pitch, height) * width, width
        most_skew = runs.vector - math.gcd(unit, runs.vector)
        return Planes(runs, height, width, round_up(most_skew + length, runs.vector))

    source, *others = job.arrays
    return Arrays(
        planes(source, tile.source, (steps - 1) * rows.source_step + rows.width),
        *(array and planes(array, tile.dest, steps * rows.dest_step) for array in others),
    )


def staging_room(job: Job, schedule: Schedule, tile: Tile) -> Arrays:
    """Elements of shared memory: the threads' bands and a little over, whatever the image size."""
    rows, threads = tile.rows, schedule.threads + schedule.threads // 16
    source = threads * schedule.band * rows.source_step * len(tile.source.own) * tile.source.lanes
    dest = threads * schedule.band * rows.dest_step * len(tile.dest.own) * tile.dest.lanes
    return Arrays(source, job.arrays.other and dest, job.arrays.dest and dest)
