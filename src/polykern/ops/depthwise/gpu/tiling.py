"""What the kernels for large filters share. A block buffers a tile of the call in shared memory."""

# mypy refuses a generic NamedTuple's `self` when it is narrowed to the kernel's side.
# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.lang.records import ArrayT, IntT
from polykern.ops.depthwise.gpu.boxes import Box, SharedBox, Window, await_fetches, clear
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.fusion import Reader, load_parameter, rounded

_LOADS_IN_FLIGHT = 8
# With 32-bit indices there are fewer tiles than this allows, and a count's factor is an index too.
_DIVIDEND_BITS = 29


class Count(NamedTuple, Generic[IntT]):
    """A run-time count, with what turns a division by it into a product and a shift."""

    value: IntT
    factor: IntT
    shift: IntT

    @staticmethod
    def of(count: int) -> Count[int]:
        shift = _DIVIDEND_BITS + (count - 1).bit_length()
        return Count(count, ceil_div(1 << shift, count), shift)

    def divide(self: Count, index: kl.Value) -> tuple[kl.Value, kl.Value]:
        if index.dtype is kl.i64:
            return kl.divmod(index, self.value)
        product = index.bitcast(kl.u32).to(kl.u64) * self.factor.bitcast(kl.u32).to(kl.u64)
        quotient = (product >> (self.shift & 63).to(kl.u64)).to(kl.i32)
        return quotient, index - quotient * self.value


class TileGrid(NamedTuple, Generic[IntT]):
    """The run-time half of a tiling. Tiles are numbered by image, row and then column."""

    channel_blocks: Count[IntT]
    down: Count[IntT]
    across: Count[IntT]
    tiles: IntT
    columns: IntT
    """Those of the destination that a tile covers, which may be fewer than its box has."""
    top: IntT
    """The padding above the source."""
    left: IntT
    """The padding to its left."""
    skew: IntT
    """The further columns that a source's box holds on its left, so as to begin aligned."""
    wanders: IntT | bool = False
    """Whether a block of the weight gradient has tiles at several places in their images."""

    def windows(
        self: TileGrid, source: Box, dest: Box, channel: kl.Value, tile: kl.Value
    ) -> tuple[Window, Window]:
        """Those of a tile's source and of its destination."""
        rest, across = self.across.divide(tile)
        images, down = self.down.divide(rest)
        image, row, column = images * dest.images, down * dest.rows, across * self.columns
        wider = self.columns + (source.columns - dest.columns)
        return (
            Window(image, channel, row - self.top, column - self.left - self.skew, wider),
            Window(image, channel, row, column, self.columns),
        )

    def own_windows(self: TileGrid, source: Box, dest: Box) -> tuple[Window, Window]:
        """Where each block has one tile."""
        tile, channel_block = self.channel_blocks.divide(kl.task_id())
        return self.windows(source, dest, channel_block * dest.channels, tile)


class Filters(NamedTuple, Generic[ArrayT]):
    """A weight of (channels, rows, columns) whose filters' layout is pinned, and perhaps a bias."""

    weight: ArrayT
    bias: ArrayT | None

    def copy_to(self: Filters, table: kl.Array, first: kl.Value, rounding: kl.DType) -> None:
        """Round the filters from channel `first` on into (channels, rows, columns, copies).

        A thread keeps to one place in the filter for several channels, which saves on indexing.
        """
        channels, height, width, copies = table.shape
        teams = clamp(kl.thread_count() // (height * width), 1, channels)
        for index in kl.loop(kl.thread_id(), teams * height * width, kl.thread_count()):
            place = team, row, column = kl.unravel(index, teams, height, width)
            taps, entries = self.weight.at(first + team, row, column), table.at(*place)
            left = kl.minimum(self.weight.shape[0] - first, channels) - team
            for start in range(0, channels, teams * _LOADS_IN_FLIGHT):
                batch = range(start, channels, teams)[:_LOADS_IN_FLIGHT]
                loaded = [taps.load(channel, 0, 0, mask=left > channel) for channel in batch]
                for channel, tap in zip(batch, loaded, strict=True):
                    entry = kl.splat(tap.to(rounding).to(table.dtype), copies)
                    entries.store(channel, 0, 0, 0, entry, mask=left > channel)

    def start(self: Filters, channel: kl.Value, rounding: kl.DType) -> kl.Value:
        """What a channel's sums start from."""
        return load_parameter(
            self.bias, rounding, channel, mask=self.bias is None or channel < self.bias.shape[0]
        )


def inner_product(
    left: kl.In,
    right: kl.In,
    row: kl.Value,
    column: kl.Value,
    rounding: kl.DType,
    read: Reader | None = None,
) -> kl.Value:
    """The plain sum of products of two planes, with `left` laid on `right` at a row and column."""
    real = kl.compute_dtype(rounding)
    total = kl.var(kl.zeros(real))
    for down in kl.loop(kl.maximum(-row, 0), kl.minimum(left.shape[0], right.shape[0] - row)):
        subtotal = kl.var(kl.zeros(real))
        stop = kl.minimum(left.shape[1], right.shape[1] - column)
        for across in kl.loop(kl.maximum(-column, 0), stop):
            pair = [left.load(down, across), right.load(row + down, column + across)]
            pair[1] = read(pair[1].to(real)) if read else pair[1]
            subtotal.set(
                kl.fma(rounded(pair[0], rounding), rounded(pair[1], rounding), subtotal.get())
            )
        total.add(subtotal.get())
    return total.get()


class Terms(NamedTuple):
    """The few terms of each tap's sum, and then of the bias's, that a block's threads end with."""

    each: int
    height: int
    width: int
    channels: int

    @property
    def taps(self) -> int:
        return self.height * self.width

    @property
    def size(self) -> int:
        return self.each * (self.taps + 1) * self.channels


class Correlation:
    """A block's share of the weight gradient: every so many tiles of a few channels."""

    def __init__(
        self, x: SharedBox, dy: SharedBox, sums: Sums, grid: TileGrid, terms: Terms
    ) -> None:
        """dy's box follows x's in shared memory, and at the end the terms take their place."""
        self._x, self._dy, self._sums, self._grid, self._terms = x, dy, sums, grid, terms
        self._chunks = sums.partials.shape[0]
        self._chunk, channel_block = grid.channel_blocks.divide(kl.task_id())
        self._channel = channel_block * terms.channels
        self._lanes = lanes = sums.partials.dtype.itemsize // x.shared.dtype.itemsize
        shape = terms.each, terms.taps + 1, terms.channels, lanes
        strides = shape[1] * shape[2] * lanes, shape[2] * lanes, lanes, 1
        self._shared_terms = x.shared.restride(shape, strides, lanes)

    def tiles(self) -> Iterator[tuple[Window, Window]]:
        """Fetch each tile in turn, and give the windows of x and dy."""
        x, dy, grid = self._x, self._dy, self._grid
        for tile, source, dest in self._windows():
            # A tile at the same place in other images finds its padding already there.
            lacks_images = dest.image + x.box.images > x.array.shape[0]
            with kl.when((tile == self._chunk) | grid.wanders | lacks_images):
                clear(x.shared, x.box.size + dy.box.size)
            x.fetch(source)
            dy.fetch(dest)
            await_fetches()
            yield source, dest
            kl.barrier()

    def _windows(self) -> Iterator[tuple[kl.Value, Window, Window]]:
        for tile in kl.loop(self._chunk, self._grid.tiles, self._chunks):
            yield tile, *self._grid.windows(self._x.box, self._dy.box, self._channel, tile)

    def put(
        self, term: kl.Value, tap: kl.Index, channel: kl.Value, value: kl.Value, mask: kl.Condition
    ) -> None:
        held = value.bitcast(self._shared_terms.dtype)
        self._shared_terms.store(term, tap, channel, 0, held, mask=mask)

    def finish(self) -> None:
        """Add up the terms. The padding of dy makes a NaN of an infinite x, so redo any NaN."""
        terms, partials = self._terms, self._sums.partials
        kl.barrier()
        for index in kl.loop(kl.thread_id(), (terms.taps + 1) * terms.channels, kl.thread_count()):
            tap, member = kl.divmod(index, terms.channels)
            channel = self._channel + member
            own = self._shared_terms.at(0, tap, member)
            found = [own.load(term, 0, 0, 0, lanes=self._lanes) for term in range(terms.each)]
            total = kl.var(kl.sum(kl.vector([term.bitcast(partials.dtype) for term in found])))
            with kl.when(
                kl.isnan(total.get()) & (tap < terms.taps) & (channel < partials.shape[2])
            ):
                total.set(self._plain_sum(channel, *kl.divmod(tap, terms.width)))
            self._sums.store(self._chunk, tap, channel, total.get())

    def _plain_sum(self, channel: kl.Value, row: kl.Value, column: kl.Value) -> kl.Value:
        x, dy, box = self._x.array, self._dy.array, self._dy.box
        total = kl.var(kl.zeros(self._sums.partials.dtype))
        for _, source, dest in self._windows():
            rows = kl.minimum(box.rows, dy.shape[2] - dest.row)
            shape = rows, kl.minimum(dest.columns, dy.shape[3] - dest.column)
            at = source.row + row, dest.column - self._grid.left + column
            for image in kl.loop(dest.image, kl.minimum(dest.image + box.images, dy.shape[0])):
                part = dy.at(image, channel, dest.row, dest.column).restride(shape, dy.strides[2:])
                total.add(inner_product(part, x[image, channel], *at, self._x.shared.dtype))
        return total.get()
