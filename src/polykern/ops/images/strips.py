"""A CPU's horizontal pass, on strips of rows that are transposed so that each lane is a row.

Every multiplication then takes whole vectors and one weight, whatever the window or the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.lang.scheduling import settle
from polykern.ops.images.passes import Job, Pixel, Taps, either

VECTOR_BYTES = 64
"""A cache line, whatever the registers: where they are narrower, each weight serves several."""

_PIECE = 16  # the most elements of a row that are transposed in one step
_VECTORS = 1024
_VECTORS_WANTED = 288  # half of a first-level cache
_WEIGHT_PAIRS = 4096
_LOW_BITS = 12  # at 16, LLVM drops the sign extensions by which it knows pmaddwd


def transposed(
    pieces: Sequence[kl.Value], prepare: Callable[[kl.Value], kl.Value] = lambda four: four
) -> list[kl.Value]:
    """Four vectors with a lane from each of the pieces, which have four lanes once prepared.

    Every shuffle stays within four lanes, as the cheap ones do.
    """
    lanes = len(pieces)
    a, b, c, d = (prepare(kl.concat(pieces[first::4])) for first in range(4))

    def merge(left: kl.Value, right: kl.Value, pattern: tuple[int, ...]) -> kl.Value:
        order = [at + p % 4 + p // 4 * lanes for at in range(0, lanes, 4) for p in pattern]
        return kl.concat([left, right]).pick(order)

    return [
        merge(merge(a, b, singles), merge(c, d, singles), pairs)
        for singles in ((0, 4, 1, 5), (2, 6, 3, 7))
        for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


class Interleaving(NamedTuple):
    """How a vector's worth of pixels lies in `group` vectors: one a channel, or interleaved."""

    group: int
    lanes: int
    interleaved: bool

    @property
    def channels(self) -> list[list[int]]:
        """For each vector, the channel of each lane, or of them all."""
        group, lanes, interleaved = self
        if not interleaved:
            return [[c] for c in range(group)]
        return [[(part * lanes + lane) % group for lane in range(lanes)] for part in range(group)]

    def arranged(self, planes: Pixel) -> Pixel:
        if not self.interleaved:
            return planes
        whole = kl.interleave(planes)
        return [whole[at : at + self.lanes] for at in range(0, whole.lanes, self.lanes)]

    def store(self, row: kl.Array, span: kl.Span, values: Pixel) -> None:
        """`row` is (C, W), or (1, W * C) if the channels are interleaved."""
        for part, value in enumerate(values):
            if self.interleaved:
                skipped = part * span.lanes
                length = None if span.length is None else span.length * self.group - skipped
                row.store(0, kl.Span(span.start * self.group + skipped, span.lanes, length), value)
            else:
                row.store(part, span, value)


class Strip:
    """Consecutive rows of the source, a stretch of columns at a time.

    Interleaved channels are taken as one run of memory, with any gaps, and planes as one run each.
    Other strides are first gathered into planes.
    """

    pixels_a_vector = 1

    def __init__(self, job: Job, lanes: int) -> None:
        self._job, self._lanes = job, lanes
        source, group = job.source, job.recipe.group
        self._copies = kl.local(job.recipe.pixels, lanes, _VECTORS + VECTOR_BYTES)
        self._vectors = kl.local(job.recipe.sums, _VECTORS, lanes)
        spread = source.channel * (group - 1)
        self._interleaved = (abs(spread) < source.pixel) & (source.pixel <= max(group, 4))
        self._in_runs = self._interleaved | (source.pixel == 1)
        self._lowest = kl.where(self._interleaved, kl.minimum(spread, 0), 0)
        self._last_pixel = kl.where(self._interleaved, abs(spread) + 1, 1)
        self._step = kl.where(self._interleaved, source.pixel, 1)
        per_pixel = kl.where(self._interleaved, source.pixel, group)
        self._wanted = kl.divmod(_VECTORS_WANTED * self.pixels_a_vector, per_pixel)[0] & -4
        self._room = kl.divmod(_VECTORS - _PIECE * group, per_pixel)[0] & -4
        self._right, self._origin, self._channel = (kl.var(kl.zeros(kl.i64)) for _ in range(3))

    def most_columns(self, widest: kl.Value) -> kl.Value:
        """How many columns of the result one `prepare` may cover, given their widest window."""
        return kl.where(widest < self._room, 1 << 30, 0)

    def prepare(self, first: kl.Value, last: kl.Value, widest: kl.Value) -> None:
        """Get ready for columns `first` to `last` of the result, before any flip."""
        self._end = self._job.column_taps(last).stop

    def begin(self, top: kl.Value, last_row: kl.Value) -> None:
        """Move to the rows from `top`. Lanes past `last_row` repeat it."""
        self._top, self._last_row = top, last_row
        self._right.set(0)

    def resample(self, column: kl.Value) -> Pixel:
        """A column of the pass's result. Ask for them from left to right."""
        taps = self._job.column_taps(column)
        with kl.when(taps.stop > self._right.get()), kl.when(taps.stop > taps.start):
            left = taps.start & -self.pixels_a_vector
            wanted = kl.minimum(kl.maximum(self._wanted, 4 * (taps.stop - left)), self._room)
            self._fetch(left, kl.minimum(left + wanted, self._end))
        origin, channel = self._origin.get(), self._channel.get()
        planes = [self._vectors.at(origin + c * channel) for c in range(self._job.recipe.group)]
        return self._sum(column, taps, planes)

    def _sum(self, column: kl.Value, taps: Taps, planes: Sequence[kl.Array]) -> Pixel:
        def read(x: kl.Value) -> Pixel:
            return [plane.load(x * self._step, 0, lanes=self._lanes) for plane in planes]

        return self._job.resample(taps, read, len(planes), self._lanes, short=True)

    def _fetch(self, left: kl.Value, right: kl.Value) -> None:
        """Transpose columns [left, right)."""
        job, source, top = self._job, self._job.source, self._top
        length = (right - left - 1) * self._step + self._last_pixel
        plane = (length + (_PIECE - 1) & -_PIECE) // self.pixels_a_vector
        self._right.set(right)
        self._origin.set(-(left // self.pixels_a_vector) * self._step - self._lowest)
        self._channel.set(kl.where(self._interleaved, source.channel, plane))
        rows = [kl.minimum(top + lane, self._last_row) * source.row for lane in range(self._lanes)]
        for run in kl.loop(kl.where(self._interleaved, 1, job.recipe.group)):
            first = source.offset(0, left) + run * source.channel + self._lowest
            elements, vectors = source.elements.at(first), self._vectors.at(run * plane)
            # The last step overhangs the stretch, which is harmless unless memory ends there.
            reach = first + kl.maximum(rows[0], rows[-1]) + length + _PIECE
            inside = reach <= source.elements.shape[0]
            with kl.when(self._in_runs & inside & (job.vertical_first ^ True)):
                self._transpose([elements.at(row) for row in rows], length, vectors)
            with kl.otherwise():
                for lane in kl.loop(self._lanes):
                    row = kl.minimum(top + lane, self._last_row)
                    self._copy_row(elements, row, length, self._copies[lane])
                self._transpose([self._copies[i] for i in range(self._lanes)], length, vectors)

    def _copy_row(
        self, elements: kl.Array, row: kl.Value, length: kl.Value, into: kl.Array
    ) -> None:
        """A row of the source, or of the vertical pass's result if that comes first."""
        job = self._job

        def copy(part: kl.Array, span: kl.Span, to: kl.Index) -> None:
            def read(row: kl.Value) -> Pixel:
                return [part.at(row * job.source.row).load(span)]

            def resampled() -> Pixel:
                return job.resample(job.row_taps(row), read, 1, span.lanes, fills=[])

            (value,) = either(
                job.vertical_first,
                lambda: [resampled()[0].to(into.dtype)],
                lambda: read(row),
                [kl.var(kl.zeros(into.dtype, span.lanes))],
            )
            into.store(to, value)

        into.store(length, kl.zeros(into.dtype, _PIECE))
        with kl.when(self._in_runs):
            for span in kl.spans(length, max(VECTOR_BYTES // into.dtype.itemsize, _PIECE)):
                copy(elements, span, span.start)
        with kl.otherwise():
            for x in kl.loop(length):
                copy(elements.at(x * job.source.pixel), kl.Span(0, 1), x)

    def _transpose(self, rows: Sequence[kl.Array], length: kl.Value, into: kl.Array) -> None:
        pixels = self._copies.dtype
        packed = max(4 // pixels.itemsize, 1)  # narrow pixels are moved as whole words
        for at in _steps(length, 4 * packed):
            pieces = [row.load(at, lanes=4 * packed) for row in rows]
            words = transposed(pieces, lambda four: four.bitcast(kl.u32) if packed > 1 else four)
            for word, vector in enumerate(words):
                for part in range(packed):
                    value = _unpacked(vector, part, pixels) if packed > 1 else vector
                    into.at(at).store(word * packed + part, 0, value.to(into.dtype))


def _steps(length: kl.Value, step: int) -> Iterator[kl.Value]:
    for at in kl.loop(0, length, step):
        # This changes nothing, but keeps LLVM from stepping a pointer in memory for every row.
        yield at & 0x7FFF


def _unpacked(words: kl.Value, part: int, dtype: kl.DType) -> kl.Value:
    if dtype is kl.u8:
        return (words >> 8 * part & 0xFF).bitcast(kl.i32)
    if dtype is kl.bf16:
        return (words & 0xFFFF0000 if part else words << 16).bitcast(kl.f32)
    return (words >> 16 * part).to(kl.u16).bitcast(dtype)


class PairedStrip(Strip):
    """A strip for Pillow's integers, whose lanes hold two neighbouring pixels in 16 bits each.

    That halves the memory traffic and suits x86's pmaddwd. A weight has 23 bits, so its high and
    low parts have a sum each.
    """

    pixels_a_vector = 2

    def __init__(self, job: Job, lanes: int) -> None:
        super().__init__(job, lanes)
        self._weights = kl.local(kl.i32, _WEIGHT_PAIRS, 2)

    def most_columns(self, widest: kl.Value) -> kl.Value:
        return kl.minimum(super().most_columns(widest), _WEIGHT_PAIRS // (widest // 2 + 1))

    def prepare(self, first: kl.Value, last: kl.Value, widest: kl.Value) -> None:
        super().prepare(first, last, widest)
        self._first, self._pitch = first, widest // 2 + 1
        for column in kl.loop(first, last + 1):
            taps = self._job.column_taps(column)
            halves = self._halves(column, taps)
            for pair in kl.loop(taps.start // 2, (taps.stop + 1) // 2):
                places = [2 * pair + side - taps.start for side in (0, 1)]
                count = taps.stop - taps.start
                both = kl.vector(
                    [taps.weights.load(at, mask=kl.within(at, count)) for at in places]
                )
                for half, bits in enumerate((both & (1 << _LOW_BITS) - 1, both >> _LOW_BITS)):
                    halves.store(pair, half, bits.to(kl.i16).bitcast(kl.i32))

    def _halves(self, column: kl.Value, taps: Taps) -> kl.Array:
        return self._weights.at((column - self._first) * self._pitch - taps.start // 2)

    def _sum(self, column: kl.Value, taps: Taps, planes: Sequence[kl.Array]) -> Pixel:
        """A register at a time, in a settled order: on AVX2 three channels take every register."""
        recipe, halves = self._job.recipe, self._halves(column, taps)
        lanes = max(kl.target().lanes(kl.i32), 8)
        parts = [plane.at(0, lane) for plane in planes for lane in range(0, self._lanes, lanes)]
        each, job = len(parts) // len(planes), self._job
        lows = job.start(taps, len(parts), lanes, [fill for fill in job.fill for _ in range(each)])
        highs = [kl.var(kl.zeros(kl.i32, lanes)) for _ in parts]
        last_pair = kl.where(job.pads and taps.stop == taps.start, 0, (taps.stop + 1) // 2)
        source, row = job.source, self._top + self._lanes + (column & self._lanes - 1)
        next_strip = source.elements.at(source.offset(row, taps.start))
        for pair in kl.loop(taps.start // 2, last_pair):
            if lanes == self._lanes:  # with time to spare, the columns take turns to prefetch a row
                next_strip.prefetch((pair - taps.start // 2) * VECTOR_BYTES)
            weights = [kl.splat(halves.load(pair, half), lanes) for half in (0, 1)]
            for part, *totals in zip(parts, lows, highs, strict=True):
                pixels = part.load(pair * self._step, 0, lanes=lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.set(settle(total.get() + _dot_pairs(pixels, weight)))
        sums = [
            low.get() + (high.get() << _LOW_BITS) for low, high in zip(lows, highs, strict=True)
        ]
        return [
            recipe.rounded(kl.concat(sums[at : at + each]), True)
            for at in range(0, len(sums), each)
        ]

    def _transpose(self, rows: Sequence[kl.Array], length: kl.Value, into: kl.Array) -> None:
        """Each word first gathers one channel of four pixels, so shuffles depend on the step."""
        for step in {1, *range(self._job.recipe.group, 5)}:
            words = [(quad, channel) for quad in range(4 // step) for channel in range(step)]
            order = [
                (4 * quad + x) * step + channel for quad, channel in words for x in (0, 2, 1, 3)
            ]
            order = [at + byte for at in range(0, 4 * self._lanes, 16) for byte in (order * 2)[:16]]

            def gathered(pieces: kl.Value, order: list[int] = order) -> kl.Value:
                return pieces.pick(order).bitcast(kl.u32)

            with kl.when(self._step == step):
                for at in _steps(length, 4 * len(words)):
                    vectors = transposed([row.load(at, lanes=16) for row in rows], gathered)
                    for (quad, channel), vector in zip(words, vectors, strict=False):
                        halves = vector.bitcast(kl.u16)
                        for side, pair in enumerate((halves & 0xFF, halves >> 8)):
                            slot = (2 * quad + side) * step + channel
                            into.at(at // 2).store(slot, 0, pair.bitcast(kl.i32))


def _dot_pairs(left: kl.Value, right: kl.Value) -> kl.Value:
    """For each 32-bit lane, the sum of the products of its 16-bit halves."""
    products = left.bitcast(kl.i16).to(kl.i32) * right.bitcast(kl.i16).to(kl.i32)
    return products[0::2] + products[1::2]
