"""A pass as the GPU kernels see it, the free choices of running it, and what follows from both."""

from __future__ import annotations

import enum
import math
from dataclasses import replace
from typing import NamedTuple, cast

from polykern.core.integers import are_round, ceil_div, divides, lesser
from polykern.core.targets import WARP
from polykern.core.views import ALIGNMENT, View
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.gpu.planes import Planes
from polykern.ops.depthwise.gpu.sliding.strips import Arrays, Layout, StripTile, Work
from polykern.ops.depthwise.partials import most_chunks
from polykern.ops.depthwise.stencils import Stencil, has_adjacent_channels
from polykern.ops.stages.fusion import KernelStage

_FEWEST_SEQUENCES_AS_ROWS = 4
# With a smaller filter, or fewer products to skip, a branch costs more than it saves.
_ROWS_WORTH_BRANCHING, _PRODUCTS_WORTH_BRANCHING = 4, 32


class Job(NamedTuple):
    """One pass, or both gradients, with two or three spatial axes."""

    filtering: Convolution | None
    """The forward pass, or if `transposed` the input gradient."""
    correlation: Convolution | None
    """The weight gradient."""
    transposed: bool
    rank: int
    """As called. One axis becomes two."""

    @classmethod
    def of(
        cls, filtering: Convolution | None, correlation: Convolution | None, transposed: bool
    ) -> Job:
        conv = cast(Convolution, correlation or filtering)
        if len(conv.axes) == 1:
            filtering, correlation = (
                each and _as_images(each) for each in (filtering, correlation)
            )
        return cls(filtering, correlation, transposed, len(conv.axes))

    @property
    def conv(self) -> Convolution:
        return cast(Convolution, self.correlation or self.filtering)

    @property
    def after(self) -> KernelStage[View]:
        return (self.filtering or self.conv).after

    @property
    def is_usual(self) -> bool:
        """Whether its sizes are like those that models keep to, and so worth a search."""
        return are_round(self.conv.batch, *[axis.size for axis in self.conv.axes])

    @property
    def is_heavy(self) -> bool:
        """Whether a stage adds work to a band's margins or its end, so that bands must be long."""
        return bool(self.conv.before or self.after.reduction)

    @property
    def passes(self) -> int:
        return bool(self.filtering) + bool(self.correlation)

    @property
    def planar(self) -> bool:
        return not has_adjacent_channels(self.conv.image)

    @property
    def folded(self) -> bool:
        """Whether each sequence is cut into rows a warp wide, for lack of other sequences."""
        return self.rank == 1 and self.planar and self.conv.axes[0].size == 1

    @property
    def arrays(self) -> Arrays[View]:
        source, other = self.conv.source_and_dest(self.transposed)
        if self.filtering is None:
            return Arrays(source, other, None, None)
        dest = self.filtering.source_and_dest(self.transposed)[1]
        return Arrays(source, other if self.correlation else None, self.filtering.operand, dest)


def sections(job: Job, most_taps: int) -> list[Job]:
    """A weight gradient as those of parts of the filter, cut across its outermost axis."""
    conv = job.conv
    at, axis = next((pair for pair in enumerate(conv.axes) if pair[1].taps > 1), (0, conv.axes[0]))
    longest = max(most_taps // (conv.taps // axis.taps * conv.multiplier), 1)
    length = ceil_div(axis.taps, ceil_div(axis.taps, longest))

    def section(start: int) -> Job:
        stop = min(start + length, axis.taps)
        part = axis._replace(
            taps=stop - start,
            before=axis.before - start * axis.dilation,
            usual_before=axis.usual_before - start * axis.dilation,
            after=axis.after - (axis.taps - stop) * axis.dilation,
        )
        axes = (*conv.axes[:at], part, *conv.axes[at + 1 :])
        weight, bias = conv.weight.slice(2 + at, start, stop), None if start else conv.bias
        return job._replace(correlation=replace(conv, axes=axes, weight=weight, bias=bias))

    return [section(start) for start in range(0, axis.taps, length)]


def _as_images(conv: Convolution) -> Convolution:
    """Sequences, with rows to slide down, so that a thread reuses its filter."""
    if has_adjacent_channels(conv.image):
        return conv.with_unit_axis(1)
    lifted = conv.with_unit_axis(0)
    if conv.batch < _FEWEST_SEQUENCES_AS_ROWS:
        return lifted

    def swapped(array: View) -> View:
        return array.permute(-2, *range(1, array.ndim - 2), 0, -1)

    return replace(
        lifted,
        image=swapped(lifted.image),
        features=swapped(lifted.features),
        operand=lifted.operand and swapped(lifted.operand),
        axes=(Axis(conv.batch, 1, 1, 1, 0, 0, 0), *conv.axes),
    )


class Fit(enum.IntEnum):
    """How a row must relate to a strip. The more is known, the fewer masks and products remain."""

    ANY = 0
    DIVIDED = 1
    WHOLE = 2


class Schedule(NamedTuple):
    """`StripTile` describes the choices that pass straight to it."""

    channels: int
    """Of one thread."""
    columns: int
    """The steps across a strip."""
    ahead: int = 1
    far: int = 2
    unrolled: int = 0
    shared_taps: bool = False
    fit: Fit = Fit.ANY
    piece: int = 1
    """The columns of x in one access to a plane. Those of y are fewer by the stride."""
    resident: int = 0
    """How many blocks an SM's registers must hold, if the assembler may not choose."""
    threads: int = 128
    groups: int = 1
    """A block's threads across channels."""
    band: int = 0
    """The steps down a strip."""
    turns: int = 1
    """How many items each thread takes, one after another."""
    variants: tuple[Schedule, ...] = ()
    """If planes are buffered in shared memory, all the shapes that share the kernel."""
    images: int = 1
    """How many are buffered at a time."""


def suits(job: Job, schedule: Schedule) -> bool:
    """Whether the rows are as the schedule needs them."""
    across = job.conv.axes[-1]
    if schedule.fit and (
        job.folded or not divides(schedule.columns, across.out) or not across.keeps_size
    ):
        return False
    if schedule.fit == Fit.WHOLE and across.out != schedule.columns:
        return False
    if (schedule.fit or schedule.piece > 1) and across.before != across.usual_before:
        return False
    return all(
        piece == 1
        or (
            divides(piece, array.shape[-1])
            and array.alignment() % math.gcd(piece, ALIGNMENT // array.dtype.itemsize) == 0
        )
        for array, piece in zip(
            job.conv.source_and_dest(False), _pieces(job, schedule), strict=True
        )
    )


def _pieces(job: Job, schedule: Schedule) -> tuple[int, int]:
    """Of x and of y."""
    return schedule.piece, max(schedule.piece // job.conv.axes[-1].stride, 1)


def tile_of(job: Job, schedule: Schedule) -> StripTile:
    conv, transposed = job.conv, job.transposed
    *deep, down, across = conv.axes
    pitch = down.dilation if down.stride == 1 else 1
    rows = Stencil.of(down._replace(dilation=down.dilation // pitch), 1, transposed)
    columns = Stencil.of(across, schedule.columns, transposed)

    def layout(is_features: bool, cell: int, lead: int) -> Layout:
        piece = _pieces(job, schedule)[is_features]
        lanes = schedule.channels * (conv.multiplier if is_features else 1)
        if schedule.fit:
            return Layout(job.planar, lanes, piece, cell, lead, range(lead, lead + cell), 0)
        fold = WARP * cell * job.folded
        return Layout(job.planar, lanes, piece, piece, lead % piece, range(cell), fold)

    usual = across._replace(before=across.usual_before)
    lead = -columns.place(usual).source_start
    tile = StripTile(
        Stencil.of(deep[0], 1, transposed) if deep else None,
        rows,
        columns,
        layout(transposed, columns.steps * columns.source_step, lead),
        layout(not transposed, columns.dests, 0),
        conv.multiplier,
        pitch,
        schedule.fit >= Fit.DIVIDED,
        schedule.fit == Fit.WHOLE,
        schedule.ahead,
        schedule.far,
        schedule.unrolled,
        schedule.shared_taps,
        branches=False,
    )
    branches = (
        down.taps >= _ROWS_WORTH_BRANCHING
        and tile.products >= _PRODUCTS_WORTH_BRANCHING * tile.depth
    )
    return tile._replace(branches=branches and not tile.unrolled)


def stage_instructions(job: Job, tile: StripTile) -> int:
    """Those of one step. The stage before the loads runs again on a strip's margins."""
    loaded = tile.taps[0] * tile.rows.source_step * len(tile.source_columns) * tile.source.lanes
    stored = tile.rows.dest_step * tile.columns.dests * tile.dest.lanes
    return job.conv.before.cost * (stored if job.transposed else loaded) + job.after.cost * stored


def work_of(job: Job, schedule: Schedule, tile: StripTile) -> Work[int]:
    *deep, down, across = job.conv.axes
    rows, columns = Stencil.of(down, 1, job.transposed).place(down), tile.columns.place(across)
    strips = ceil_div(columns.steps, schedule.columns)
    if job.folded:
        rows, strips = rows._replace(steps=ceil_div(strips, WARP)), WARP
    bands = ceil_div(rows.steps, schedule.band * tile.pitch)
    return Work(schedule.band, bands, strips, deep[0].before if deep else 0, rows, columns)


class Division(NamedTuple):
    """How the work goes to blocks."""

    layers: int
    """Of the destination."""
    items: int
    """Threads' bands, for each block of channels."""
    blockfuls: int
    """Of those items."""
    turns: int
    """The blockfuls that one block takes."""
    chunks: int
    """The blocks that share them."""
    channel_blocks: int


def division_of(job: Job, schedule: Schedule, tile: StripTile) -> Division:
    conv, work = job.conv, work_of(job, schedule, tile)
    layers = (conv.axes[0].size if job.transposed else conv.axes[0].out) if tile.layers else 1
    items = conv.batch * layers * work.bands * tile.pitch * work.strips
    if schedule.variants:
        blockfuls = ceil_div(conv.batch, schedule.images)
    else:
        blockfuls = ceil_div(items, schedule.threads // schedule.groups)
    chunks = ceil_div(blockfuls, schedule.turns)
    if job.correlation:
        chunks = lesser(chunks, most_chunks(conv))
    channel_blocks = ceil_div(conv.channels, schedule.channels * schedule.groups)
    return Division(layers, items, blockfuls, ceil_div(blockfuls, chunks), chunks, channel_blocks)


def buffered_planes(job: Job, schedule: Schedule, tile: StripTile) -> Arrays[Planes[View, int]]:
    pairs = zip(job.arrays, tile.layouts, strict=True)
    return Arrays._make(a and Planes.of(a, schedule.groups * layout.lanes) for a, layout in pairs)


def longest_buffered_band(job: Job) -> int:
    return ceil_div(7, job.conv.axes[0].stride)


def buffering_room(job: Job, schedule: Schedule) -> Arrays[int]:
    """Elements of shared memory: the threads' bands and a little over, whatever the image size."""
    tile = tile_of(job, max(schedule.variants, key=lambda shape: shape.columns))
    steps = (schedule.threads + schedule.threads // 16) * longest_buffered_band(job)
    source = steps * tile.rows.source_step * len(tile.source.own) * tile.source.lanes
    dest = steps * tile.rows.dest_step * len(tile.dest.own) * tile.dest.lanes
    return Arrays(source, *(dest if array else None for array in job.arrays[1:]))
