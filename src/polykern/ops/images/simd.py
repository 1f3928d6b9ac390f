"""Resampling on a CPU, through a few rows that stay in cache.

Both passes multiply whole vectors by one weight. For the horizontal pass, a strip of source rows is
transposed so that each lane is a row. Its results are transposed back into a ring of lines, which
the vertical pass reads. Where Pillow goes vertically first, that happens as the strip is fetched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, round_up
from polykern.core.targets import Target
from polykern.ops.images.general import is_deep, rectangle
from polykern.ops.images.op import RESAMPLERS
from polykern.ops.images.passes import Inputs, Job, Pixel, Recipe, Taps, either
from polykern.ops.images.resampling import Resampling
from polykern.runtime.plans import Decline, Launch, Plan

_VECTOR_BYTES = 64
"""A cache line, whatever the registers: where they are narrower, each weight serves several."""
_STRIP_VECTORS = 1024
_STRIP_VECTORS_WANTED = 288  # half of a first-level cache
_RING_VECTORS = 1792
_WIDEST_TILE = 256
_WORK_PER_TASK = 1 << 17
_MOST_TASKS_WANTED = 64


class _Strip:
    """Consecutive rows of the source, a stretch of columns at a time, with a row in each lane."""

    def __init__(self, job: Job, lanes: int) -> None:
        self._job, self._lanes = job, lanes
        source, group = job.source, job.recipe.group
        self._rows = kl.local(job.recipe.pixels, lanes, _STRIP_VECTORS + _VECTOR_BYTES)
        self._vectors = kl.local(job.recipe.sums, _STRIP_VECTORS + 16, lanes)
        # Interleaved channels are copied as one run of memory, with any gaps, and planes as one
        # run each. Other strides are gathered into the form of planes.
        spread = source.channel * (group - 1)
        self._interleaved = (abs(spread) < source.pixel) & (source.pixel <= max(group, 4))
        self._in_runs = self._interleaved | (source.pixel == 1)
        self._lowest = kl.where(self._interleaved, kl.minimum(spread, 0), 0)
        self._last_pixel = kl.where(self._interleaved, abs(spread) + 1, 1)
        self._step = kl.where(self._interleaved, source.pixel, 1)
        per_pixel = kl.where(self._interleaved, source.pixel, group)
        self.pixels_wanted = kl.divmod(_STRIP_VECTORS_WANTED, per_pixel)[0]
        self.most_pixels = kl.divmod(_STRIP_VECTORS - 16 * group, per_pixel)[0]
        self._plane = kl.var(kl.zeros(kl.i64))
        self._left = kl.var(kl.zeros(kl.i64))

    def fetch(self, top: kl.Value, last_row: kl.Value, left: kl.Value, right: kl.Value) -> None:
        """Take columns [left, right) of the rows from `top`. Lanes past `last_row` repeat it."""
        job, source, group = self._job, self._job.source, self._job.recipe.group
        length = (right - left - 1) * self._step + self._last_pixel
        plane, runs = length + 15 & -16, kl.where(self._interleaved, 1, group)
        self._plane.set(plane)
        self._left.set(left)
        for run in kl.loop(runs):
            first = source.offset(0, left) + run * source.channel + self._lowest
            elements, rows = source.elements.at(first), self._rows.at(0, run * plane)
            with kl.when(self._in_runs):
                self._copy_runs(elements, rows, length, top, last_row)
            with kl.otherwise():
                for lane in kl.loop(self._lanes):
                    row = kl.minimum(top + lane, last_row)
                    rows.store(lane, plane - 16, kl.zeros(job.recipe.pixels, 16))
                    for x in kl.loop(length):
                        self._copy(
                            elements.at(x * source.pixel), kl.Span(0, 1), row, rows.at(0, x)[lane]
                        )
        self._transpose(plane * runs)

    def _copy_runs(
        self, elements: kl.Array, rows: kl.Array, length: kl.Value, top: kl.Value, last: kl.Value
    ) -> None:
        width = _VECTOR_BYTES // elements.dtype.itemsize
        next_strip = elements.at(self._job.source.row * (top + self._lanes))
        for lane in kl.loop(self._lanes):
            for span in kl.spans(length, max(width, 16)):
                next_strip.prefetch(lane * self._job.source.row + span.start)
                self._copy(elements, span, kl.minimum(top + lane, last), rows[lane])

    def _copy(self, elements: kl.Array, span: kl.Span, row: kl.Value, into: kl.Array) -> None:
        """Part of a row of the source, or of the vertical pass's result if that comes first."""
        job = self._job

        def read(row: kl.Value) -> Pixel:
            return [elements.at(row * job.source.row).load(span)]

        (value,) = either(
            job.vertical_first,
            lambda: [job.resample(job.row_taps(row), read, 1, span.lanes)[0].to(into.dtype)],
            lambda: read(row),
            [kl.var(kl.zeros(into.dtype, span.lanes))],
        )
        into.store(span.start, value)

    def _transpose(self, length: kl.Value) -> None:
        pixels, sums = self._rows.dtype, self._vectors.dtype
        packed = max(4 // pixels.itemsize, 1)  # narrow pixels are moved as whole words
        for at in kl.loop(0, length, 4 * packed):
            pieces = [self._rows.load(lane, at, lanes=4 * packed) for lane in range(self._lanes)]
            if packed > 1:
                pieces = [piece.bitcast(kl.u32) for piece in pieces]
            for word, vector in enumerate(_transposed(pieces)):
                for part in range(packed):
                    value = _unpacked(vector, part, pixels) if packed > 1 else vector
                    self._vectors.at(at).store(word * packed + part, 0, value.to(sums))

    def reader(self) -> Callable[[kl.Value], Pixel]:
        """Gives the channels of a column among those last fetched."""
        channel = kl.where(self._interleaved, self._job.source.channel, self._plane.get())
        origin = -self._left.get() * self._step - self._lowest
        planes = [self._vectors.at(origin + c * channel) for c in range(self._job.recipe.group)]
        return lambda x: [plane.load(x * self._step, 0, lanes=self._lanes) for plane in planes]


def _unpacked(words: kl.Value, part: int, dtype: kl.DType) -> kl.Value:
    if dtype is kl.u8:
        return (words >> 8 * part & 0xFF).bitcast(kl.i32)
    if dtype is kl.bf16:
        return (words & 0xFFFF0000 if part else words << 16).bitcast(kl.f32)
    return (words >> 16 * part).to(kl.u16).bitcast(dtype)


def _transposed(pieces: Sequence[kl.Value]) -> list[kl.Value]:
    """Four vectors with a lane from each of the pieces, which have four lanes.

    Every shuffle stays within four lanes, as the cheap ones do.
    """
    lanes = len(pieces)
    a, b, c, d = (kl.concat(pieces[first::4]) for first in range(4))

    def merge(left: kl.Value, right: kl.Value, pattern: tuple[int, ...]) -> kl.Value:
        order = [at + p % 4 + p // 4 * lanes for at in range(0, lanes, 4) for p in pattern]
        return kl.concat([left, right]).pick(order)

    return [
        merge(merge(a, b, singles), merge(c, d, singles), pairs)
        for singles in ((0, 4, 1, 5), (2, 6, 3, 7))
        for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


class _Tile:
    """Columns [left, right) of some rows of the result, in blocks as wide as a vector.

    A block of a line is `group` vectors: one a channel, or in the result's order if `interleaved`.
    """

    def __init__(self, job: Job, lanes: int, interleaved: bool) -> None:
        self._job, self._lanes, self._interleaved = job, lanes, interleaved
        group, sums = job.recipe.group, job.recipe.sums
        self.strip = _Strip(job, lanes)
        self._block = kl.local(sums, group * lanes, lanes)
        self._ring = kl.local(sums, _RING_VECTORS // group, group, lanes)
        for slot in kl.loop(group * lanes):  # a partial block is transposed whole
            self._block.store(slot, 0, kl.zeros(sums, lanes))

    def fill(
        self,
        out: kl.Array,
        rows: tuple[kl.Value, kl.Value],
        columns: tuple[kl.Value, kl.Value],
        depth: kl.Value,
    ) -> None:
        """`depth`, a power of two, is the number of lines that the ring keeps."""
        job, lanes, (top, bottom) = self._job, self._lanes, rows
        first, last = self.line_taps(top).start, self.line_taps(bottom - 1).stop - 1
        done = kl.var(first)
        finishers = [job.finisher(channels, out.dtype) for channels in self._channels()]
        for y in kl.loop(top, bottom):
            taps = self.line_taps(y)
            done.set(kl.maximum(done.get(), first + (taps.start - first & -lanes)))
            for _ in kl.loop_while(lambda stop=taps.stop: done.get() < stop):  # type: ignore[misc]
                ring = self._ring.at(done.get() - first & depth - 1)
                self._horizontal_pass(done.get(), last, columns, ring, depth)
                done.add(lanes)
            for span in kl.spans(columns[1], lanes, columns[0]):
                ring = self._ring.at((span.start - columns[0]) // lanes * depth)

                def read(line: kl.Value, ring: kl.Array = ring) -> Pixel:
                    slot = ring[line - first & depth - 1]
                    return [slot.load(part, 0, lanes=lanes) for part in range(job.recipe.group)]

                values = self._vertical_pass(taps, read)
                self._store(out[y], span, [f(v) for f, v in zip(finishers, values, strict=True)])

    def line_taps(self, y: kl.Value) -> Taps:
        """The lines that make a row of the result."""
        taps, done = self._job.row_taps(y), self._job.vertical_first
        return Taps(kl.where(done, y, taps.start), kl.where(done, y + 1, taps.stop), taps.weights)

    def _vertical_pass(self, taps: Taps, read: Callable[[kl.Value], Pixel]) -> Pixel:
        job = self._job
        return either(
            job.vertical_first,
            lambda: read(taps.start),
            lambda: job.resample(taps, read, job.recipe.group, self._lanes, short=True),
            job.recipe.start(job.recipe.group, self._lanes),
        )

    def _channels(self) -> list[list[int]]:
        group, lanes = self._job.recipe.group, self._lanes
        if not self._interleaved:
            return [[c] for c in range(group)]
        return [[(part * lanes + lane) % group for lane in range(lanes)] for part in range(group)]

    def _store(self, row: kl.Array, span: kl.Span, values: Pixel) -> None:
        group = len(values)
        for part, value in enumerate(values):
            if self._interleaved:
                skipped = part * span.lanes
                length = None if span.length is None else span.length * group - skipped
                row.store(0, kl.Span(span.start * group + skipped, span.lanes, length), value)
            else:
                row.store(part, span, value)

    def _horizontal_pass(
        self,
        top: kl.Value,
        last_row: kl.Value,
        columns: tuple[kl.Value, kl.Value],
        ring: kl.Array,
        depth: kl.Value,
    ) -> None:
        """The source is read from left to right, so a flipped tile is filled from its right."""
        job, lanes, group, strip = self._job, self._lanes, self._job.recipe.group, self.strip
        left, right = columns
        ends = job.unflipped(left), job.unflipped(right - 1)
        column, end = kl.var(kl.minimum(*ends)), job.column_taps(kl.maximum(*ends)).stop
        fetched, blocks = kl.var(kl.zeros(kl.i64)), (right - left + lanes - 1) // lanes
        for turn in kl.loop(blocks):
            block = kl.where(job.flipped, blocks - 1 - turn, turn)
            width = kl.minimum(right - left - block * lanes, lanes)
            for step in kl.loop(width):
                taps = job.column_taps(column.get())
                column.add(1)
                with kl.when((taps.stop > fetched.get()) & (taps.stop > taps.start)):
                    wanted = kl.maximum(strip.pixels_wanted, 2 * (taps.stop - taps.start))
                    fetched.set(kl.minimum(taps.start + kl.minimum(wanted, strip.most_pixels), end))
                    strip.fetch(top, last_row, taps.start, fetched.get())
                x = kl.where(job.flipped, width - 1 - step, step)
                for c, value in enumerate(job.resample(taps, strip.reader(), group, lanes, True)):
                    self._block.store(
                        x * group + c if self._interleaved else c * lanes + x, 0, value
                    )
            for part in kl.loop(group):
                vectors, lines = self._block.at(part * lanes), ring.at(block * depth, part)
                for line in kl.loop(0, lanes, 4):
                    pieces = [vectors.load(x, line, lanes=4) for x in range(lanes)]
                    for below, vector in enumerate(_transposed(pieces)):
                        lines.at(line).store(below, 0, 0, vector)


def _longest(taps_of: Callable[[kl.Value], Taps], first: kl.Value, stop: kl.Value) -> kl.Value:
    longest = kl.var(kl.zeros(kl.i64))
    for output in kl.loop(first, stop):
        taps = taps_of(output)
        longest.set(kl.maximum(longest.get(), taps.stop - taps.start))
    return longest.get()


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
    sizes, lanes = (inputs.height, inputs.width), _VECTOR_BYTES // recipe.sums.itemsize
    counts = [(size + side - 1) // side for size, side in zip(sizes, tile_shape, strict=True)]
    image, group, *corner = kl.unravel(kl.task_id(), out.shape[0], groups, *counts)
    top, left = (turn * side for turn, side in zip(corner, tile_shape, strict=True))
    bottom, right = map(kl.minimum, (top + tile_shape[0], left + tile_shape[1]), sizes)
    job = Job(inputs, image, group * recipe.group, recipe)
    tile, result = _Tile(job, lanes, interleaved), out[image].at(0, group * recipe.group)

    depth, lines = kl.var(lanes), _longest(tile.line_taps, top, bottom) + (lanes - 1)
    for _ in kl.loop_while(lambda: depth.get() < lines):
        depth.add(depth.get())
    width = _RING_VECTORS // recipe.group // depth.get() * lanes
    widest = _longest(lambda x: job.column_taps(job.unflipped(x)), left, right)
    with kl.when((width > 0) & (widest <= tile.strip.most_pixels)):
        for start in kl.loop(left, right, width):
            tile.fill(result, (top, bottom), (start, kl.minimum(start + width, right)), depth.get())
    with kl.otherwise():  # windows of hundreds of pixels
        step = recipe.group if interleaved else 1
        finishers = [job.finisher([c], out.dtype) for c in range(recipe.group)]
        for y, x in rectangle(top, bottom, left, right):
            for c, value in enumerate(job.compute(y, x)):
                at = (0, x * step + c) if interleaved else (c, x)
                result.store(y, *at, finishers[c](value))


def in_strips(call: Resampling, target: Target) -> Plan | Decline:
    if call.copies:
        return Decline("nearest has no sums to share")
    if is_deep(call):
        return Decline("there are channels enough to fill vectors")
    count, height, width, channels = call.result.shape
    group = channels if channels <= 8 else call.group(4)
    out = call.result.permute(0, 1, 3, 2)
    interleaved = group == channels > 1 and out.strides[2:] == (1, channels)
    if interleaved:
        out = out.restride((count, height, 1, width * channels), (*out.strides[:2], 0, 1))

    tile_width = round_up(ceil_div(width, ceil_div(width, _WIDEST_TILE)), 16)
    columns = count * (channels // group) * ceil_div(width, tile_width)
    work = count * channels * (call.survey.pixels + 2 * height * width)
    # Neighbouring bands repeat some rows of the horizontal pass, so there are few of them.
    bands = ceil_div(clamp(work // _WORK_PER_TASK // 2, 1, _MOST_TASKS_WANTED), columns)
    band = max(ceil_div(height, bands), 16)

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        kernel = resample_strips(
            inputs,
            out,
            channels // group,
            (band, tile_width),
            recipe=recipe,
            interleaved=interleaved,
        )
        return Launch(kernel, columns * ceil_div(height, band))

    return call.plan(target, group, launch)


for _operator in RESAMPLERS:
    _operator.planner("simd")(in_strips)
