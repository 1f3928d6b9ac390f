"""What every resampling kernel shares: finding an image, one weighted sum, and the last steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import DType
from polykern.ops.images import placements as column
from polykern.ops.images.placements import TAP_GROUP
from polykern.ops.images.scaling import Normalizer
from polykern.ops.images.tables import FRACTION_BITS

Pixel = list[kl.Value]
"""A value for each channel of a group."""

TERMS_PER_BLOCK = 256


class Recipe(NamedTuple):
    """What a resampling kernel is compiled for."""

    pixels: DType
    sums: DType
    """int32 for Pillow's 8-bit arithmetic, which rounds to a pixel after each pass."""
    group: int
    """Channels that are resampled together. It divides their number."""
    copies: bool
    """Whether each output is one source pixel."""
    either_order: bool
    """Whether a placement may ask for the vertical pass first."""
    backward: bool
    """Whether a flip mirrors the source rather than the result."""
    ordinary: bool
    """Whether the statistics are far from overflow and underflow."""
    overshoots: bool = True
    """Whether a short window's integer sum may fall outside a pixel's range."""
    whole: bool = False
    """Whether a pass's floating sums are rounded to integers, as Pillow's are for deep pixels."""
    multiplies: bool = False
    """Whether the scale is a factor rather than a divisor."""
    filled: bool = True
    """Whether what lies outside an image is its placement's fill rather than zero."""

    @property
    def exact(self) -> bool:
        return self.sums is kl.i32

    def start(self, count: int, lanes: int = 1) -> list[kl.Variable]:
        half = 1 << FRACTION_BITS - 1
        return [kl.var(kl.constant(half * self.exact, self.sums, lanes)) for _ in range(count)]

    def rounded(self, total: kl.Value, short: bool = False) -> kl.Value:
        """A pass's result, from its sum."""
        if not self.exact:
            return self.as_pixel(total) if self.whole else total
        pixel = total >> FRACTION_BITS
        return pixel if short and not self.overshoots else kl.clamp(pixel, 0, 255)

    def as_pixel(self, value: kl.Value) -> kl.Value:
        """The nearest value that an integer pixel can have."""
        if self.pixels is kl.u8:
            return kl.clamp((value + 0.5).to(kl.i32, saturate=False), 0, 255)
        low, high = map(float, self.pixels.limits)
        return kl.clamp(kl.trunc(value + kl.copysign(0.5, value)), low, high)


class Batch(NamedTuple):
    """Images of one size, as strides into all the elements from their lowest to their highest."""

    elements: Any
    origin: Any
    strides: tuple[Any, Any, Any, Any]
    width: Any


class Inputs(NamedTuple):
    """The arguments of a resampling kernel, besides its result."""

    batch: Batch | None
    placements: Any
    windows: Any
    weights: Any
    outside: Any
    statistics: Any
    height: Any
    width: Any
    reach: Any
    """Never read: a large number here makes a GPU index in 64 bits."""


class Source(NamedTuple):
    """One group of channels of one image. Elements from `lowest` to the last may be read."""

    elements: kl.Array
    lowest: kl.Value
    origin: kl.Value
    row: kl.Value
    pixel: kl.Value
    channel: kl.Value

    def offset(self, y: kl.Index, x: kl.Index) -> kl.Value:
        return self.origin + self.row * y + self.pixel * x

    def read(self, y: kl.Index, x: kl.Index, group: int) -> Pixel:
        at = self.offset(y, x)
        return [self.elements.load(at + self.channel * c) for c in range(group)]


class Taps(NamedTuple):
    """The source pixels [start, stop) of one output, and their weights from `start` on."""

    start: kl.Value
    stop: kl.Value
    weights: kl.Array
    outside: kl.Value | None = None
    """The weight of the fill, if the call pads."""


class Job:
    """One group of channels of one image, as a kernel sees it."""

    def __init__(self, inputs: Inputs, image: kl.Value, channel: kl.Value, recipe: Recipe) -> None:
        self.recipe, self._inputs, self._index = recipe, inputs, image.dtype
        self._placement, self._windows = inputs.placements[image], inputs.windows[image]
        self.flipped: kl.Condition = self._placement.load(column.FLIP) != 0
        self.vertical_first: kl.Condition = recipe.either_order and (
            self._placement.load(column.VERTICAL_FIRST) != 0
        )
        batch = inputs.batch
        if batch is None:
            source = self._listed_source()
        else:
            moved = 0 if recipe.backward else self._placement.load(column.SOURCE).to(self._index)
            origin = batch.origin + (image + moved) * batch.strides[0]
            source = Source(batch.elements, kl.zeros(self._index), origin, *batch.strides[1:])
            if recipe.backward:
                source = source._replace(
                    origin=source.offset(0, kl.where(self.flipped, batch.width - 1, 0)),
                    pixel=kl.where(self.flipped, -source.pixel, source.pixel),
                )
                self.flipped = False
        self.source = source._replace(origin=source.origin + channel * source.channel)
        self._channel = channel
        self.pads = inputs.outside is not None
        self._outside = inputs.outside[image] if self.pads else None
        self.fill = [self._fill(channel + c) for c in range(recipe.group * self.pads)]

    def _fill(self, channel: kl.Value) -> kl.Value:
        recipe = self.recipe
        dtype = recipe.pixels if recipe.copies else recipe.sums
        if not recipe.filled:
            return kl.zeros(dtype)
        bits: kl.Value = self._placement.load(column.FILL + channel)
        return bits.bitcast(kl.f64).to(dtype)

    def _listed_source(self) -> Source:
        shape, strides = (
            [self._placement.load(at + axis).to(self._index) for axis in range(3)]
            for at in (column.SHAPE, column.STRIDES)
        )
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        below: Any = sum(kl.minimum(reach, 0) for reach in reaches)
        above: Any = sum(kl.maximum(reach, 0) for reach in reaches)
        pixels = self.recipe.pixels
        address = self._placement.load(column.ADDRESS) + below.to(kl.i64) * pixels.itemsize
        # Bytes are counted from the start of a word, so that a GPU can read four at once.
        word = 4 if pixels.itemsize == 1 else 1
        lead = address & word - 1
        lowest = lead.to(self._index)
        elements = kl.array_at(address - lead, pixels, [lowest + above - below + 1], [1], word)
        return Source(elements, lowest, lowest - below, *strides)

    def row_taps(self, y: kl.Index) -> Taps:
        start, stop, first = (self._windows.load(y, part) for part in range(3))
        if kl.target().model == "simt":
            entry = self._windows.load(y, 0, lanes=4)
            start, stop, first = entry[0], entry[1], entry[2]
        weights = self._inputs.weights.at(first.to(self._index) * TAP_GROUP)
        outside = self._outside and self._outside.load(y)
        return Taps(start.to(self._index), stop.to(self._index), weights, outside)

    def column_taps(self, x: kl.Index) -> Taps:
        """`x` counts the columns before any flip."""
        return self.row_taps(self._inputs.height + x)

    def unflipped(self, x: kl.Value) -> kl.Value:
        return kl.where(self.flipped, self._inputs.width - 1 - x, x)

    def start(
        self, taps: Taps, count: int, lanes: int = 1, fills: Pixel | None = None
    ) -> list[kl.Variable]:
        """Sums that have the fill's share. By default they go through the channels in turn."""
        totals, fills = self.recipe.start(count, lanes), self.fill if fills is None else fills
        if taps.outside is not None and fills:
            for total, fill in zip(totals, itertools.cycle(fills)):
                total.add(fill * taps.outside)
        return totals

    def add_taps(
        self,
        totals: Sequence[kl.Variable],
        taps: Taps,
        read: Callable[[kl.Value], Pixel],
        between: tuple[kl.Value, kl.Value] | None = None,
    ) -> None:
        """Add `read(pixel)` times its weight, for all the taps or those `between` two pixels."""
        recipe = self.recipe
        for pixel in kl.loop(*(between or (taps.start, taps.stop))):
            weight = taps.weights.load(pixel - taps.start)
            # A zero weight must not turn an infinite pixel into NaN.
            with kl.when(not recipe.pixels.is_float or weight != 0):
                for total, value in zip(totals, read(pixel), strict=True):
                    term = value.to(recipe.sums)
                    total.set(
                        total.get() + term * weight
                        if recipe.exact or recipe.whole
                        else kl.fma(term, weight, total.get())
                    )

    def add_blocks(
        self,
        totals: Sequence[kl.Variable],
        taps: Taps,
        read: Callable[[kl.Value], Pixel],
        start: kl.Value,
    ) -> None:
        """`add_taps` from a pixel on, in blocks where that is more exact."""
        if self.recipe.exact or self.recipe.whole:
            self.add_taps(totals, taps, read, (start, taps.stop))
            return
        for first in kl.loop(start, taps.stop, TERMS_PER_BLOCK):
            block = self.recipe.start(len(totals), totals[0].get().lanes)
            last = kl.minimum(first + TERMS_PER_BLOCK, taps.stop)
            self.add_taps(block, taps, read, (first, last))
            for total, part in zip(totals, block, strict=True):
                total.add(part.get())

    def resample(
        self,
        taps: Taps,
        read: Callable[[kl.Value], Pixel],
        count: int,
        lanes: int = 1,
        short: bool = False,
        fills: Pixel | None = None,
    ) -> Pixel:
        """One output of one pass. Floats are added in blocks, unless the window is `short`."""
        totals = self.start(taps, count, lanes, fills)
        if short:
            self.add_taps(totals, taps, read)
        else:
            self.add_blocks(totals, taps, read, taps.start)
        return [self.recipe.rounded(total.get(), short) for total in totals]

    def compute(
        self,
        y: kl.Value,
        x: kl.Value,
        read: Callable[[kl.Value, kl.Value], Pixel] | None = None,
        lanes: int = 1,
    ) -> Pixel:
        """One pixel of the result by itself, from `read(row, column)` or else from the source."""
        count = 1 if read else self.recipe.group
        fetch = read or (lambda row, at: self.source.read(row, at, count))
        rows, columns = self.row_taps(y), self.column_taps(self.unflipped(x))
        if self.recipe.copies:
            return either(
                self.pads and (rows.start == rows.stop) | (columns.start == columns.stop),
                lambda: self.fill,
                lambda: fetch(rows.start, columns.start),
                [kl.var(fill) for fill in self.fill],
            )

        def along_row(row: kl.Value) -> Pixel:
            return self.resample(columns, lambda at: fetch(row, at), count, lanes)

        def down_column(at: kl.Value) -> Pixel:
            return self.resample(rows, lambda row: fetch(row, at), count, lanes)

        return either(
            self.vertical_first,
            lambda: self.resample(columns, down_column, count, lanes),
            lambda: self.resample(rows, along_row, count, lanes),
            self.recipe.start(count, lanes),
        )

    def finisher(self, channels: Sequence[int], dtype: DType) -> Callable[[kl.Value], kl.Value]:
        """What turns the second pass's values into the result's, given each lane's channel."""
        recipe, table = self.recipe, self._inputs.statistics
        if table is not None:
            bounded = recipe.pixels is kl.u8 and recipe.ordinary
            lanes = [self._channel + c for c in channels]
            normalize = Normalizer.read(table, lanes, recipe.multiplies, bounded)

        def finish(value: kl.Value) -> kl.Value:
            if not recipe.pixels.is_float and value.dtype.is_float and not recipe.whole:
                value = recipe.as_pixel(value)
            return (value if table is None else normalize(value)).to(dtype)

        return finish


def either(
    condition: kl.Condition,
    chosen: Callable[[], Pixel],
    otherwise: Callable[[], Pixel],
    holders: Sequence[kl.Variable],
) -> Pixel:
    """The values of one branch. Only the second is traced if the condition is plainly False."""
    if condition is False:
        return otherwise()

    def hold(values: Pixel) -> None:
        for holder, value in zip(holders, values, strict=True):
            holder.set(value)

    with kl.when(condition):
        hold(chosen())
    with kl.otherwise():
        hold(otherwise())
    return [holder.get() for holder in holders]
