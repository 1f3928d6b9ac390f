"""CPU kernels for planes (NCHW), or any other strides: a few rows by one vector of columns.

A window of the plane is first staged in the arithmetic's dtype, with its padding, and with its
columns dealt out by stride so that every tap reads whole vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import CACHE_LINE, Target
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simd_filters import pack
from polykern.ops.depthwise.simd_tiles import (
    MOST_TILES_IN_A_SUM,
    add_to,
    correlate,
    multiply_into,
    refusal,
    task_count,
)
from polykern.ops.depthwise.stencils import Link, Placement, Stencil
from polykern.runtime.plans import Decline, Launch, Plan

_BLOCK_PIXELS = 256
_WINDOW_BYTES = 160 << 10
_TOUCHED_BYTES = 20 << 10
_MOST_UNROLLED_TAPS = 3


class Tile(NamedTuple):
    rows: Stencil
    columns: Stencil
    """Of one step: each lane takes a step of its own."""
    lanes: int

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def halo(self) -> int:
        """The staged columns that a row needs beyond its steps."""
        return (self.columns.width - 1) // self.columns.source_step + 1

    @property
    def block_steps(self) -> int:
        """The most column steps in a window."""
        return round_up(_BLOCK_PIXELS // ceil_div(self.columns.source_step, 2), self.lanes)

    def window_shape(self, itemsize: int) -> tuple[int, int, int]:
        """(rows, stride, pitch). An odd number of lines a row avoids cache conflicts."""
        line = CACHE_LINE // itemsize
        pitch = (ceil_div(self.block_steps + self.halo + 2 * self.lanes, line) | 1) * line
        return (
            _WINDOW_BYTES // (pitch * itemsize * self.columns.source_step),
            self.columns.source_step,
            pitch,
        )

    def window_rows(self, steps: Any) -> Any:
        return (steps - self.rows.steps) * self.rows.source_step + self.rows.width


class Work(NamedTuple):
    """A window is a band of row steps by a block of column steps."""

    planes_per_task: Any
    band_steps: Any
    bands: Any
    blocks: Any
    rows: Placement
    columns: Placement


class _Window:
    """The staged part of `copies` planes, one under another. Only its inside is rewritten."""

    def __init__(
        self,
        real: kl.DType,
        band: kl.Value,
        block: kl.Value,
        copies: kl.Index,
        work: Work,
        tile: Tile,
    ) -> None:
        self._tile, self._real = tile, real
        self._staged = kl.local(real, *tile.window_shape(real.itemsize))
        self.first_row, self.first_column = band * work.band_steps, block * tile.block_steps
        self.row_steps = kl.minimum(work.band_steps, work.rows.steps - self.first_row)
        self.column_steps = kl.minimum(tile.block_steps, work.columns.steps - self.first_column)
        self._height = tile.window_rows(work.band_steps)
        self.top = self.first_row * tile.rows.source_step + work.rows.source_start
        self.left = self.first_column * tile.columns.source_step + work.columns.source_start
        for row in kl.loop(self._height * copies):
            for phase in range(tile.columns.source_step):
                for at in kl.loop(0, self.column_steps + (tile.halo + tile.lanes), tile.lanes):
                    self._staged.store(row, phase, at, kl.zeros(real, tile.lanes))

    def stage(self, plane: kl.In, copy: kl.Index = 0) -> None:
        stride, lanes = self._tile.columns.source_step, self._tile.lanes
        first = kl.maximum(self.left, 0)
        stop = kl.minimum(
            self.left + (self.column_steps + self._tile.halo) * stride, plane.shape[1]
        )
        places = [kl.divmod(first - self.left + phase, stride) for phase in range(stride)]
        for row in kl.loop(
            kl.maximum(self.top, 0), kl.minimum(self.top + self._height, plane.shape[0])
        ):
            staged, source = (
                self._staged[copy * self._height + row - self.top],
                plane[row].at(first),
            )
            for span in kl.spans(stop - first, lanes * stride):
                pixels, step = source.load(span).to(self._real), kl.divmod(span.start, stride)[0]
                for phase, (at, line) in enumerate(places):
                    staged.store(line, at + step, pixels[phase::stride])

    def reader(
        self, copy: kl.Index, row_step: kl.Value, step: kl.Value, column: kl.Index
    ) -> Callable[[int], kl.Value]:
        """Reads down a tile's source rows, `column` pixels into each lane's footprint."""
        stride = self._tile.columns.source_step
        at, line = divmod(column, stride) if isinstance(column, int) else kl.divmod(column, stride)
        top = copy * self._height + row_step * self._tile.rows.source_step
        origin = self._staged.at(top, line, step + at)
        return lambda row: origin.load(row, 0, 0, lanes=self._tile.lanes)


def _filter_columns(links: Sequence[Link]) -> Iterator[tuple[kl.Index, kl.Index]]:
    """The (source, tap) of each link. They are evenly spaced, so a long run is a loop."""
    if len(links) <= _MOST_UNROLLED_TAPS:
        yield from ((link.source, link.tap) for link in links)
        return
    first, second = links[:2]
    for index in kl.loop(len(links)):
        yield (
            first.source + index * (second.source - first.source),
            first.tap + index * (second.tap - first.tap),
        )


def _prefetch(corner: kl.Array, row_step: kl.Value, step: kl.Value, tile: Tile, dest: bool) -> None:
    """A tile's share of the same window in a later plane, in address order if rows are dense."""
    down, across = (s.dest_step if dest else s.source_step for s in (tile.rows, tile.columns))
    rows = tile.rows.steps * down
    origin = corner.at(row_step * down, step * (across * rows))
    for offset in range(0, rows * tile.lanes * across, CACHE_LINE // corner.dtype.itemsize):
        origin.prefetch(0, offset)


@kl.kernel
def filter_planes(source: kl.In, packed: kl.In, dest: kl.Out, work: Work, *, tile: Tile) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    rows, columns, lanes = tile.rows, tile.columns, tile.lanes
    (batch, planes, *_), multiplier = dest.shape, packed.shape[2]
    fan_in = multiplier if rows.transposed else 1
    spare = kl.target().registers - rows.dests * columns.dests - 2
    by_phase = [[link for link in columns.links if link.dest == p] for p in range(columns.dests)]

    chunk, band, block = kl.unravel(kl.task_id(), None, work.bands, work.blocks)
    window = _Window(packed.dtype, band, block, fan_in, work, tile)
    top = window.first_row * rows.dest_step + work.rows.dest_start
    left = window.first_column * columns.dest_step + work.columns.dest_start
    first = chunk * work.planes_per_task
    for flat_plane in kl.loop(first, kl.minimum(first + work.planes_per_task, batch * planes)):
        image, plane = kl.divmod(flat_plane, planes)
        channel, first_copy = (plane, 0) if rows.transposed else kl.divmod(plane, multiplier)
        for copy in kl.loop(fan_in):
            window.stage(source[image, channel * fan_in + copy], copy)
        next_source = source[image, (channel + 1) * fan_in].at(window.top, window.left)
        next_dest = dest[image, plane + 1].at(top, left)
        for row_step in kl.loop(0, window.row_steps, rows.steps):
            for step in kl.loop(0, window.column_steps, lanes):
                _prefetch(next_source, row_step, step, tile, dest=False)
                _prefetch(next_dest, row_step, step, tile, dest=True)
                bias = kl.splat(packed.load(channel, tile.taps, first_copy), lanes)
                sums = [[kl.var(bias) for _ in range(rows.dests)] for _ in by_phase]
                for copy in kl.loop(fan_in):
                    for phase_sums, links in zip(sums, by_phase, strict=True):
                        for column, tap in _filter_columns(links):
                            pixels = window.reader(copy, row_step, step, column)
                            taps = _tap_reader(packed[channel].at(tap, first_copy + copy), tile)
                            multiply_into(phase_sums, rows.links, pixels, taps, spare)
                results = [
                    kl.interleave([phase[row].get() for phase in sums]).to(dest.dtype)
                    for row in range(rows.dests)
                ]
                corner = top + row_step * rows.dest_step, left + step * columns.dest_step
                _store_rows(dest[image, plane], *corner, results)


def _tap_reader(column: kl.In, tile: Tile) -> Callable[[int], kl.Value]:
    """Reads down one column of a packed filter."""
    return lambda row: kl.splat(column.load(row * tile.columns.taps, 0), tile.lanes)


def _store_rows(plane: kl.Out, top: kl.Value, left: kl.Value, results: Sequence[kl.Value]) -> None:
    """Write the part of a tile that lies inside the plane."""
    (height, width), lanes, origin = plane.shape, results[0].lanes, plane.at(top, left)
    all_rows = (top >= 0) & (top + len(results) <= height)
    with kl.when(all_rows & (left >= 0) & (left + lanes <= width)):
        for row, result in enumerate(results):
            origin.store(row, 0, result)
    with kl.otherwise():
        held = kl.local(plane.dtype, (len(results) + 1) * lanes)
        for row, result in enumerate([*results, results[0]]):  # the spare row is read past
            held.store(row * lanes, result)
        skipped = kl.maximum(-left, 0)
        span = kl.Span(skipped, lanes, kl.minimum(width - left, lanes) - skipped)
        for at in kl.loop(kl.maximum(-top, 0), kl.minimum(height - top, len(results))):
            origin.store(at, span, held.load(at * lanes + skipped, lanes=lanes))


@kl.kernel
def correlate_planes(x: kl.In, dy: kl.In, partials: kl.Out, work: Work, *, tile: Tile) -> None:
    """Partial sums of the weight and bias gradients: a task takes one feature of some images."""
    real, lanes, features = partials.dtype, tile.lanes, dy.shape[1]
    chunk, feature = kl.divmod(kl.task_id(), features)
    channel = kl.divmod(feature, kl.divmod(features, x.shape[1])[0])[0]
    sums, totals = kl.local(real, tile.taps + 1, lanes), kl.local(kl.f64, tile.taps + 1)
    for tap in kl.loop(tile.taps + 1):
        totals.store(tap, 0.0)

    def add_tiles(image: kl.Value, row_step: kl.Value, tile: Tile) -> None:
        rows = tile.rows
        spare = kl.target().registers - rows.steps - 3
        corner = window.first_row, window.first_column
        origin, next_dy = (dy[image + ahead, feature].at(*corner) for ahead in (0, 1))
        next_x = x[image + 1, channel].at(window.top, window.left)
        for step in kl.loop(0, window.column_steps, lanes):
            _prefetch(next_x, row_step, step, tile, dest=False)
            _prefetch(next_dy, row_step, step, tile, dest=True)
            count = kl.minimum(window.column_steps - step, lanes)
            # Lanes past the row's end are dropped, not taken as zero: x there may be infinite.
            present = kl.iota(kl.i32, lanes) < count.to(kl.i32)
            span, first_row = kl.Span(step, lanes, count), origin.at(row_step)
            gradients = [first_row.load(row, span).to(real) for row in range(rows.steps)]
            add_to(sums, tile.taps, sum(gradients[1:], gradients[0]))
            for column, tap in _filter_columns(tile.columns.links):
                pixels = window.reader(0, row_step, step, column)
                for tap_row, total in correlate(gradients, rows.links, pixels, spare):
                    add_to(sums.at(tap), tap_row * tile.columns.taps, kl.where(present, total, 0.0))

    first = chunk * work.planes_per_task
    for place in kl.loop(work.bands * work.blocks):
        window = _Window(real, *kl.divmod(place, work.blocks), 1, work, tile)
        tiled = window.row_steps - kl.divmod(window.row_steps, tile.rows.steps)[1]
        for tap in kl.loop(tile.taps + 1):
            sums.store(tap, 0, kl.zeros(real, lanes))
        for image in kl.loop(first, kl.minimum(first + work.planes_per_task, x.shape[0])):
            window.stage(x[image, channel])
            for row_step in kl.loop(0, tiled, tile.rows.steps):
                add_tiles(image, row_step, tile)
            for row_step in kl.loop(tiled, window.row_steps):
                add_tiles(image, row_step, tile._replace(rows=tile.rows._replace(steps=1)))
        for tap in kl.loop(tile.taps + 1):
            totals.store(tap, totals.load(tap) + kl.sum(sums.load(tap, 0, lanes=lanes)).to(kl.f64))
    for tap in kl.loop(tile.taps + 1):
        partials.store(chunk, tap, feature, totals.load(tap).to(real))


def _layout(
    conv: Convolution, target: Target, transposed: bool, most_sums: int
) -> tuple[Tile, Work] | Decline:
    if (declined := refusal(conv)) is not None:
        return declined
    down, across = conv.axes
    columns = Stencil.of(across, 1, transposed)
    row_steps = Stencil.of(down, 1, transposed).place(down).steps
    placed = columns.place(across)
    lanes, sums = target.lanes(conv.real), most_sums
    if target.registers < 32 or row_steps < 14:
        sums = min(sums, 8)
    if lanes > 8 >= placed.steps:
        lanes, sums = 8, min(sums, 8)
    per_step = columns.dests * (down.stride if transposed else 1)
    steps = sums // 8 * 7 if per_step == 1 else max(sums // per_step, 1)
    tile = Tile(Stencil.of(down, steps, transposed), columns, lanes)

    capacity = tile.window_shape(conv.real.itemsize)[0] // (conv.multiplier if transposed else 1)
    while tile.rows.width > capacity and steps > 1:
        steps -= 1
        tile = tile._replace(rows=tile.rows._replace(steps=steps))
    if (
        tile.rows.width > capacity
        or (conv.taps + 1) * (lanes * conv.real.itemsize + 8)
        > target.local_bytes - _WINDOW_BYTES - 4096
    ):
        return Decline("a tile's window overflows a task's local memory")
    row_bytes = (
        (min(placed.steps, tile.block_steps) + tile.halo + lanes)
        * columns.source_step
        * conv.real.itemsize
    )
    # Bands fit the first cache, unless their overlap would then be most of them.
    rows = min(max(_TOUCHED_BYTES // row_bytes, 3 * tile.rows.width), capacity)
    most_steps = ((rows - tile.rows.width) // (tile.rows.source_step * steps) + 1) * steps
    band_steps = round_up(ceil_div(row_steps, ceil_div(row_steps, most_steps)), steps)
    bands, blocks = ceil_div(row_steps, band_steps), ceil_div(placed.steps, tile.block_steps)
    return tile, Work(1, band_steps, bands, blocks, tile.rows.place(down), placed)


def _plan_filter(conv: Convolution, target: Target, transposed: bool) -> Plan | Decline:
    layout = _layout(conv, target, transposed, 16)
    if isinstance(layout, Decline):
        return layout
    tile, work = layout
    source, dest = conv.source_and_dest(transposed)
    planes, windows = conv.batch * dest.shape[1], work.bands * work.blocks
    per_task = ceil_div(planes, ceil_div(task_count(conv), windows))
    packed, packing = pack(conv, 1)
    kernel = filter_planes(
        source,
        packed.pin(sizes=[2], strides=[0, 1]),
        dest,
        work._replace(planes_per_task=per_task),
        tile=tile,
    )
    return Plan([packing, Launch(kernel, ceil_div(planes, per_task) * windows)], [packed])


@forward.planner("simd")
def plane_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, transposed=False)


@grad_input.planner("simd")
def plane_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, transposed=True)


@grad_weight.planner("simd")
def plane_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    layout = _layout(conv, target, False, 8)
    if isinstance(layout, Decline):
        return layout
    tile, work = layout
    features = conv.channels * conv.multiplier
    tiles = (
        work.band_steps
        // tile.rows.steps
        * ceil_div(min(work.columns.steps, tile.block_steps), tile.lanes)
    )
    chunks = max(
        ceil_div(task_count(conv), features), ceil_div(conv.batch * tiles, MOST_TILES_IN_A_SUM)
    )
    per_task = ceil_div(conv.batch, min(chunks, most_chunks(conv)))
    partials = partial_sums(conv, ceil_div(conv.batch, per_task))
    kernel = correlate_planes(
        conv.image,
        conv.merged_features,
        partials,
        work._replace(planes_per_task=per_task),
        tile=tile,
    )
    return plan_with_total(conv, target, partials, Launch(kernel, partials.shape[0] * features))
