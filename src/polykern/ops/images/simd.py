"""Resampling on a CPU, through a few rows that stay in cache.

The horizontal pass takes a strip of rows at a time. Its results are transposed back into a ring of
lines, which the vertical pass reads. Where Pillow goes vertically first, the strip does that as it
is fetched, and each line is already a row of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two, greater, lesser, round_up
from polykern.core.targets import Target
from polykern.ops.images.deep import in_deep_lines
from polykern.ops.images.general import DEEP, is_deep
from polykern.ops.images.lines import in_lines
from polykern.ops.images.long_sums import long_sum
from polykern.ops.images.moving import without_weights
from polykern.ops.images.op import RESAMPLERS
from polykern.ops.images.passes import Inputs, Job, Pixel, Recipe, Taps, either
from polykern.ops.images.resampling import Resampling
from polykern.ops.images.strips import VECTOR_BYTES, Interleaving, PairedStrip, Strip, transposed
from polykern.runtime.plans import Decline, Launch, Plan

Range: TypeAlias = tuple[kl.Value, kl.Value]

_RING_VECTORS = 1792
_NARROWEST_TILE, _WIDEST_TILE = 48, 256
_SOURCE_ROWS_PER_BAND = 768
_WORK_PER_TASK = 1 << 18
_MOST_TASKS_WANTED = 64


class _Axis(NamedTuple):
    taps: Callable[[kl.Value], Taps]
    start: kl.Value
    stop: kl.Value
    stride: kl.Value
    """In the source."""
    is_horizontal: bool


class _Tile:
    """Some rows of the result, whose columns go in blocks as wide as a vector.

    A block of a line is `group` vectors: one a channel, or in the result's order if `interleaved`.
    """

    def __init__(self, job: Job, rows: Range, interleaved: bool) -> None:
        group, sums = job.recipe.group, job.recipe.sums
        self._job, self._rows, self._interleaved = job, rows, interleaved
        self._lanes = lanes = VECTOR_BYTES // sums.itemsize
        self._order = Interleaving(group, lanes, interleaved)
        paired = (
            job.recipe.exact
            and group <= (4 if kl.target().registers > 16 else 3)
            and kl.target().name != "neon"
        )
        self._strip = (PairedStrip if paired else Strip)(job, lanes)
        self._fills = [
            kl.vector([job.fill[c] for c in channels])
            for channels in self._order.channels
            if job.pads
        ]
        self._block = kl.local(sums, group * lanes, lanes)
        self._ring = kl.local(sums, _RING_VECTORS // group, group, lanes)
        for slot in kl.loop(group * lanes):  # a partial block is transposed whole
            self._block.store(slot, 0, kl.zeros(sums, lanes))
        depth, needed = kl.var(lanes), _longest(self._line_taps, rows) + (lanes - 1)
        for _ in kl.loop_while(lambda: depth.get() < needed):
            depth.add(depth.get())
        self._depth = depth.get()
        """The lines that the ring keeps: a power of two."""

    def fill(self, out: kl.Array, columns: Range) -> None:
        """Long windows leave room for fewer columns at once, and the longest for none."""
        job, (left, right) = self._job, columns
        widest = _longest(lambda x: job.column_taps(job.unflipped(x)), columns)
        in_ring = self._ring.shape[0] // self._depth * self._lanes
        width = kl.minimum(in_ring, self._strip.most_columns(widest) & -self._lanes)
        in_strips = width > 0
        if job.pads and job.recipe.either_order:
            # As a strip is fetched its lanes have no fixed channels, so cannot take the fill.
            row_taps: Any = job.row_taps
            overhang = _most(lambda y: (row_taps(y).outside != 0).to(kl.i64), self._rows)
            in_strips &= (overhang == 0) | (job.vertical_first ^ True)
        with kl.when(in_strips):
            for start in kl.loop(left, right, width):
                self._fill_panel(out, (start, kl.minimum(start + width, right)), widest)
        with kl.otherwise():
            self._fill_by_pixels(out, columns)

    def _fill_by_pixels(self, out: kl.Array, columns: Range) -> None:
        """For windows of hundreds of pixels, where the result is too small to fill vectors."""
        job, group = self._job, self._job.recipe.group
        finishers = [job.finisher([c], out.dtype) for c in range(group)]
        ends = job.unflipped(columns[0]), job.unflipped(columns[1] - 1)
        across = _Axis(
            job.column_taps, kl.minimum(*ends), kl.maximum(*ends) + 1, job.source.pixel, True
        )
        down = _Axis(job.row_taps, *self._rows, job.source.row, False)

        def store(y: kl.Value, x: kl.Value, pixel: Pixel) -> None:
            for c, value in enumerate(pixel):
                at = (
                    (0, job.unflipped(x) * group + c)
                    if self._interleaved
                    else (c, job.unflipped(x))
                )
                out.store(y, *at, finishers[c](value))

        with kl.when(job.vertical_first):
            for y, x, pixel in self._sweep(down, across):
                store(y, x, pixel)
        with kl.otherwise():
            for x, y, pixel in self._sweep(across, down):
                store(y, x, pixel)

    def _sweep(self, first: _Axis, second: _Axis) -> Iterator[tuple[kl.Value, kl.Value, Pixel]]:
        """For each output of the first pass, the ring keeps its latest lines, a lane each."""
        job, group, ring = self._job, self._job.recipe.group, self._ring
        room = floor_power_of_two(ring.shape[0] * self._lanes)

        def slot(line: kl.Value) -> kl.Array:
            block, lane = kl.divmod(line & room - 1, self._lanes)
            return ring.at(block, 0, lane)[0]

        for outer in kl.loop(first.start, first.stop):
            taps, done = first.taps(outer), kl.var(kl.zeros(kl.i64))

            def kept(line: kl.Value, taps: Taps = taps, done: kl.Variable = done) -> Pixel:
                for new in kl.loop(done.get(), line + 1):
                    origin = job.source.origin + new * second.stride
                    pixel = long_sum(job, taps, origin, first.stride, first.is_horizontal)
                    for c, value in enumerate(pixel):
                        slot(new).store(c, 0, value)
                    done.add(1)
                return [slot(line).load(c, 0) for c in range(group)]

            for inner in kl.loop(second.start, second.stop):
                lines = second.taps(inner)
                done.set(
                    kl.where(kl.within(done.get() - lines.start, room), done.get(), lines.start)
                )
                yield outer, inner, job.resample(lines, kept, group)

    def _fill_panel(self, out: kl.Array, columns: Range, widest: kl.Value) -> None:
        job, lanes, (top, bottom), (left, right) = self._job, self._lanes, self._rows, columns
        ends = job.unflipped(left), job.unflipped(right - 1)
        self._strip.prepare(kl.minimum(*ends), kl.maximum(*ends), widest)
        first, last = self._line_taps(top).start, self._line_taps(bottom - 1).stop - 1
        done = kl.var(first)
        finishers = [job.finisher(channels, out.dtype) for channels in self._order.channels]
        for y in kl.loop(top, bottom):
            taps = self._line_taps(y)
            done.set(kl.maximum(done.get(), first + (taps.start - first & -lanes)))
            for line in kl.loop(done.get(), taps.stop, lanes):
                self._strip.begin(line, last)
                ring = self._ring.at(line - first & self._depth - 1)
                self._horizontal_pass(kl.minimum(*ends), right - left, ring)
                done.add(lanes)
            for span in kl.spans(right, lanes, left):
                ring = self._ring.at((span.start - left) // lanes * self._depth)
                values = self._vertical_pass(taps, ring, first)
                self._order.store(
                    out[y], span, [f(v) for f, v in zip(finishers, values, strict=True)]
                )

    def _line_taps(self, y: kl.Value) -> Taps:
        """The lines that make a row of the result."""
        taps, done = self._job.row_taps(y), self._job.vertical_first
        start, stop = kl.where(done, y, taps.start), kl.where(done, y + 1, taps.stop)
        return taps._replace(start=start, stop=stop)

    def _horizontal_pass(self, first: kl.Value, count: kl.Value, ring: kl.Array) -> None:
        """The source is read from left to right, so a flipped panel is filled from its right."""
        job, lanes, group = self._job, self._lanes, self._job.recipe.group
        column, blocks = kl.var(first), (count + (lanes - 1)) // lanes
        for turn in kl.loop(blocks):
            block = kl.where(job.flipped, blocks - 1 - turn, turn)
            width = kl.minimum(count - block * lanes, lanes)
            for step in kl.loop(width):
                x = kl.where(job.flipped, width - 1 - step, step)
                for c, value in enumerate(self._strip.resample(column.get())):
                    self._block.store(
                        x * group + c if self._interleaved else c * lanes + x, 0, value
                    )
                column.add(1)
            for part in kl.loop(group):
                vectors, lines = self._block.at(part * lanes), ring.at(block * self._depth, part)
                for line in kl.loop(0, lanes, 4):
                    pieces = [vectors.load(x, line, lanes=4) for x in range(lanes)]
                    for below, vector in enumerate(transposed(pieces)):
                        lines.at(line).store(below, 0, 0, vector)

    def _vertical_pass(self, taps: Taps, ring: kl.Array, first: kl.Value) -> Pixel:
        job, group, lanes = self._job, self._job.recipe.group, self._lanes

        def read(line: kl.Value) -> Pixel:
            slot = ring[line - first & self._depth - 1]
            return [slot.load(part, 0, lanes=lanes) for part in range(group)]

        return either(
            job.vertical_first,
            lambda: read(taps.start),
            lambda: job.resample(taps, read, group, lanes, short=True, fills=self._fills),
            job.recipe.start(group, lanes),
        )


def _longest(taps_of: Callable[[kl.Value], Taps], outputs: Range) -> kl.Value:
    return _most(lambda output: (taps := taps_of(output)).stop - taps.start, outputs)


def _most(measure: Callable[[kl.Value], kl.Value], outputs: Range) -> kl.Value:
    most = kl.var(kl.zeros(kl.i64))
    for output in kl.loop(*outputs):
        most.set(kl.maximum(most.get(), measure(output)))
    return most.get()


@kl.kernel
def resample_strips(
    inputs: Inputs,
    out: kl.Out,
    groups: kl.Value,
    tile_shape: tuple[kl.Value, kl.Value],
    *,
    recipe: Recipe,
    interleaved: bool,
) -> None:
    """A task is a tile of a group of channels. `out` is (N, H, C, W), or (N, H, 1, W * C)."""
    sizes = inputs.height, inputs.width
    counts = [(size + side - 1) // side for size, side in zip(sizes, tile_shape, strict=True)]
    image, group, *corner = kl.unravel(kl.task_id(), out.shape[0], groups, *counts)
    rows, columns = (
        (turn * side, kl.minimum(turn * side + side, size))
        for turn, side, size in zip(corner, tile_shape, sizes, strict=True)
    )
    job = Job(inputs, image, group * recipe.group, recipe)
    _Tile(job, rows, interleaved).fill(out[image].at(0, group * recipe.group), columns)


def in_strips(call: Resampling, target: Target) -> Plan | Decline:
    if call.copies:
        return Decline("nearest has no sums to share")
    if is_deep(call):
        return Decline("there are channels enough to fill vectors")
    count, height, width, channels = call.result.shape
    group = channels if channels <= DEEP else call.group(4)
    out, interleaved = call.rows_of_result(group)

    # Tiles repeat less of their neighbours' work side by side than one above the other.
    planes, pixels = count * (channels // group), call.survey.pixels
    work = count * channels * (pixels + 2 * height * width)
    wanted = ceil_div(clamp(work // _WORK_PER_TASK, 1, _MOST_TASKS_WANTED), planes)
    tiles = greater(lesser(wanted, width // _NARROWEST_TILE), ceil_div(width, _WIDEST_TILE))
    source_rows = greater(1 << (pixels * height // width).bit_length() // 2, height)
    bands = clamp(ceil_div(wanted, tiles), 1, source_rows // _SOURCE_ROWS_PER_BAND)
    shape = ceil_div(height, bands), round_up(ceil_div(width, tiles), 16)

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        groups = channels // group
        # Without negative weights, only the rounding of 16,000 of them could add up to a level.
        if recipe.exact and call.request.method in ("bilinear", "area"):
            recipe = recipe._replace(overshoots=False)
        kernel = resample_strips(inputs, out, groups, shape, recipe=recipe, interleaved=interleaved)
        return Launch(kernel, planes * ceil_div(height, shape[0]) * ceil_div(width, shape[1]))

    return call.plan(target, group, launch)


for _operator in RESAMPLERS:
    _operator.planner("simd")(without_weights)
    _operator.planner("simd")(in_lines)
    _operator.planner("simd")(in_deep_lines)
    _operator.planner("simd")(in_strips)
